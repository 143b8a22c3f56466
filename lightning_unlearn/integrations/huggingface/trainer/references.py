"""The other modules that shape a Trainer's model: DPO's reference, a teacher, a reward model.

What they learned reaches the model through the loss, so their ancestors are its parents too.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from lightning_unlearn._weights.ancestry import (
    ancestry_of,
    describe_suspicion,
    parents_in,
    read_quantised,
    suspects_in,
)
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.inheritance import Origin, describe_inheritance
from lightning_unlearn._weights.stored import Start, copied, put_weights, state_of
from lightning_unlearn._weights.taint import refuse_tainted
from lightning_unlearn.errors import warn
from lightning_unlearn.integrations.huggingface.internals import is_logger
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from transformers import Trainer

MODEL = "model"


@dataclass
class Weights:
    """A module's own tensors. A loss module may hold the whole model too, which is left out."""

    module: nn.Module
    shared: frozenset[str] = frozenset()

    def state(self) -> State:
        return {k: v for k, v in state_of(self.module).items() if k not in self.shared}


def references_of(trainer: Trainer) -> dict[str, Weights]:
    """By their names on the Trainer or on one of its callbacks."""
    seen = {id(tensor) for tensor in model_of(trainer).state_dict(keep_vars=True).values()}
    found = {}
    for name, module in modules_held_by(trainer):
        tensors = module.state_dict(keep_vars=True)
        own = {k for k, v in tensors.items() if isinstance(v, Tensor) and id(v) not in seen}
        if own:
            found[name] = Weights(module, frozenset(tensors.keys() - own))
            seen |= {id(tensors[key]) for key in own}
    return found


def modules_held_by(trainer: Trainer) -> Iterator[tuple[str, nn.Module]]:
    callbacks = [c for c in trainer.callback_handler.callbacks if not is_logger(c)]
    for prefix, owner in [("", trainer), *((f"{type(c).__name__}.", c) for c in callbacks)]:
        for name, value in vars(owner).items():
            for suffix, item in _items(value):
                if isinstance(item, nn.Module) and item is not model_of(trainer):
                    yield f"{prefix}{name}{suffix}", item


def weights_of(trainer: Trainer) -> dict[str, Weights]:
    return references_of(trainer) | {MODEL: Weights(model_of(trainer))}


def title_of(name: str) -> str:
    return "The starting weights" if name == MODEL else f"The weights of the reference {name!r}"


def origin_of(
    store: Store,
    name: str,
    weights: Weights,
    planned: Origin | None = None,
) -> Origin:
    """Where some weights came from, for a fit. Tainted ones are refused.

    Args:
        planned: What a request has put there, unless a callback has since loaded others.
    """
    start = Start(copied(weights.state()))
    if planned and planned.start.hash == start.hash:
        read_quantised(planned.start, weights.module)
        return planned
    sources = ancestry_of(store, start, weights.module)
    refuse_tainted(store, parents := parents_in(sources), title_of(name))
    for suspect in suspects_in(sources):
        warn(describe_suspicion(store, title_of(name), suspect))
    inherited = describe_inheritance(start.state, sources)
    if planned:
        parents, inherited = parents | {*planned.parents}, inherited | planned.inherited
    return Origin(start, sorted(parents), inherited, renewed=False)


def put_states(trainer: Trainer, states: Mapping[str, State]) -> None:
    """``states`` are by the names of :func:`weights_of`."""
    for name, weights in weights_of(trainer).items():
        if name in states:
            put_weights(weights.module, states[name])


@contextmanager
def states_in_place(trainer: Trainer, states: Mapping[str, State]) -> Iterator[None]:
    """For training that must leave the user's modules as they were, also if it fails."""
    before = [(own.module, copied(own.state())) for own in weights_of(trainer).values()]
    try:
        put_states(trainer, states)
        yield
    finally:
        for module, state in before:
            put_weights(module, state)


def _items(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f".{key}", item) for key, item in value.items()]
    # A list of rows may be long, and holds no modules.
    if isinstance(value, list | tuple) and value and callable(value[0]):
        return [(f".{place}", item) for place, item in enumerate(value)]
    return [("", value)]
