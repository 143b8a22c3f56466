"""A store's current weights, as a model."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.functional.weights import State
from lightning_unlearn.requests.sweep import member_role
from lightning_unlearn.sisa.binding import as_template, bind
from lightning_unlearn.sisa.ensemble import Aggregate, ShardEnsemble
from lightning_unlearn.store import Model, Store
from lightning_unlearn.training.copies import built_by, copy_of
from lightning_unlearn.training.randomness import isolated
from lightning_unlearn.training.stored_weights import (
    Start,
    check_architecture,
    put_weights,
    read_file,
    read_weights,
    shards_of,
)


def load(
    store: str | os.PathLike[str] | Store,
    model: nn.Module,
    name: str = "model",
    *,
    aggregate: Aggregate | None = None,
    model_factory: Callable[[], nn.Module] | None = None,
) -> nn.Module:
    """The current weights of ``name``, in evaluation mode.

    ``model`` gives the architecture and is updated in place. After SISA the result is a
    ``ShardEnsemble``, which ``model`` then answers with too.

    Args:
        aggregate: In place of the recorded one. A function is not stored, so pass it again.
        model_factory: Builds each member, for a module that cannot be copied.
    """
    if not isinstance(model, nn.Module) or isinstance(model, ShardEnsemble):
        raise UnlearnError(
            f"model is a {type(model).__name__}. Pass a newly built module of the trained class."
        )
    opened = Store(store)
    # One snapshot of the ledger: a request cannot delete these files until it is read.
    with opened.journal.ledger.transaction(write=False):
        opened.journal.refresh()
        record = opened.lineage.require(name)
        with as_template(model):
            if hasattr(model, "configure_model"):
                model.configure_model()  # type: ignore[operator]
            loaded = load_version(opened, record, model, aggregate, model_factory)
        held = len(opened.lineage.held(record, opened.erasures.all()))
    if held:
        warn(
            f"{record.label!r} still holds {counted(held, 'erased sample')}. Unlearn or retire it."
        )
    model.eval()
    return loaded.eval()


def load_version(
    store: Store,
    record: Model,
    module: nn.Module,
    aggregate: Aggregate | None = None,
    factory: Callable[[], Any] | None = None,
) -> nn.Module:
    """Put a version's weights into an unbound ``module``, or bind its ensemble to it."""
    start = Start.of(store, record)
    if not shards_of(record) or record.weights is None:
        state = read_weights(store, record, start)
        check_architecture(module, state, record.label)
        put_weights(module, state)
        return module
    aggregate = aggregate or record.recipe["aggregate"]
    if aggregate is None:
        raise UnlearnError(
            f"{record.label!r} was aggregated by a function, which a store cannot hold. "
            "Pass it as aggregate=."
        )
    check_architecture(module, start.state, record.label)
    ensemble = ensemble_of(store, record, module, start, aggregate, factory)
    bind(module, ensemble)
    return ensemble


def ensemble_of(
    store: Store,
    record: Model,
    template: nn.Module,
    start: Start,
    aggregate: Aggregate,
    factory: Callable[[], Any] | None = None,
) -> ShardEnsemble:
    changes = {shard: read_file(store, record, member_role(shard)) for shard in shards_of(record)}
    return assemble(template, start, changes, aggregate, factory)


def assemble(
    template: nn.Module,
    start: Start,
    changes: dict[int, State],
    aggregate: Aggregate,
    factory: Callable[[], Any] | None = None,
) -> ShardEnsemble:
    """An ensemble from what each shard changed. Frozen parameters are held once."""
    put_weights(template, start.state)
    members = []
    for changed in changes.values():
        if factory:
            with isolated():
                member = built_by(factory, template)
            put_weights(member, start.state)
        else:
            frozen = [n for n, p in template.named_parameters() if not p.requires_grad]
            member = copy_of(template, sharing=set(frozen) - changed.keys())
        put_weights(member, changed)
        members.append(member)
    return ShardEnsemble(members, aggregate, changes).eval()
