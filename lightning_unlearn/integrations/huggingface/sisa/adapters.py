"""The shards' adapters, and the one adapter that is merged from them."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    copied,
    put_weights,
    read_file,
    save_weights,
)
from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.integrations.huggingface.sisa.merging import merged
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.ensemble import Aggregate, ShardEnsemble
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import stage_role

KIND = "transformers_sisa"


def adapter_in(model: nn.Module, start: State) -> State:
    """What training may have changed: the trained parameters, and any running statistics."""
    state, buffers = model.state_dict(keep_vars=True), set(map(id, model.buffers()))
    return copied(
        {
            name: value
            for name, value in state.items()
            if getattr(value, "requires_grad", False)
            or (id(value) in buffers and _differs(value, start[name]))
        }
    )


def swap_in(model: nn.Module, state: State) -> State:
    """Put ``state`` in, and return what it replaced. The base is seldom touched or copied."""
    own = model.state_dict()
    replaced = copied({name: own[name] for name in state if _differs(own[name], state[name])})
    put_weights(model, {name: state[name] for name in replaced})
    return replaced


@contextmanager
def starting_from(model: nn.Module, start: State) -> Iterator[None]:
    """For training that puts the adapter back itself. If it fails, it may have changed more."""
    replaced = swap_in(model, start)
    try:
        yield
    except BaseException:
        swap_in(model, start)
        raise
    finally:
        put_weights(model, replaced)


def _differs(value: Any, other: Any) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.dtype != other.dtype or not torch.equal(value.detach().cpu(), other)


def stored_adapters(store: Store, model: Model) -> Iterable[tuple[int, State]]:
    for shard, runs in stages_by_shard(store, model).items():
        yield shard, read_file(store, model, stage_role(runs[-1].id))


@dataclass
class AdapterContents(ShardContents):
    """``template`` is the Trainer's own model. It trains each shard, and then holds the result."""

    _whole: State = field(default_factory=dict)

    def record(self, store: Store, model: Model, previous: Any = None) -> tuple[nn.Module, str]:
        ranks, start = ranks_of(store), self.start
        adapters = (own for _, own in stored_adapters(store, model))
        self._whole = start.state | ranks.lead(
            lambda: merged(self.template, start.state, [*adapters])
        )
        return self.template, ranks.lead(lambda: save_weights(store, model, self._whole, start))

    def answer_with(self, whole: nn.Module) -> nn.Module:
        swap_in(whole, self._whole)
        return whole


def load_ensemble(
    store: str | os.PathLike[str] | Store,
    model: nn.Module,
    name: str = "model",
    *,
    aggregate: Aggregate = "probs",
) -> ShardEnsemble:
    """Load the shards' own adapters as an ensemble, in place of the merged one.

    It costs a forward pass for each shard. No receipt names its weights, and an approximate method
    does not change them.

    Args:
        store: The store, or its folder.
        model: A newly built ``PeftModel``, as for the fit. It gets the recorded start, and the
            members share its base.
        name: The model's name in the store.
        aggregate: How the members' outputs are combined; see ``ShardEnsemble``.

    Returns:
        The ensemble, in evaluation mode.

    Raises:
        UnlearnError: If ``HFSISACallback`` did not finish that model, or the architecture differs.
    """
    opened = Store(store)
    record = opened.lineage.require(name)
    if record.kind != KIND or record.weights is None:
        raise UnlearnError(
            f"{record.label!r} is no finished fit of HFSISACallback, so it has no adapters to "
            "combine. Use load(store, model)."
        )
    if held := len(opened.lineage.held(record, opened.erasures.all(), "exact")):
        warn(f"The shards of {record.label!r} still hold {counted(held, 'erased sample')}.")
    start = Start.of(opened, record).state
    check_architecture(model, start, record.label)
    swap_in(model, start)
    members = {}
    for shard, adapter in stored_adapters(opened, record):
        members[shard] = copy_of(model, sharing=start.keys() - adapter.keys())
        put_weights(members[shard], adapter)
    return ShardEnsemble(members.values(), aggregate, members).eval()
