"""Recording the weights that a version's shards add up to."""

from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_unlearn.sisa.ensemble import Aggregate, ShardEnsemble
from lightning_unlearn.sisa.loading import combined
from lightning_unlearn.store import Model, Store
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.stored_weights import (
    Start,
    as_ensemble,
    save_weights,
    sight,
    state_of,
)


def combine_and_record(
    store: Store,
    model: Model,
    template: nn.Module,
    start: Start,
    aggregate: Aggregate,
    factory: Callable[[], Any] | None,
) -> tuple[nn.Module, str]:
    """The model that the trained shards make, and its weights hash."""
    ranks = ranks_of(store)
    whole = ranks.each(lambda: combined(store, model, template, start, aggregate, factory))
    if isinstance(whole, ShardEnsemble):
        return whole, ranks.lead(lambda: sight_ensemble(store, model, whole, start))
    return whole, ranks.lead(lambda: save_weights(store, model, state_of(whole), start))


def sight_ensemble(store: Store, model: Model, ensemble: ShardEnsemble, start: Start) -> str:
    """Make every member's weights recognisable as this version's, and return the weights hash."""
    states: list[dict[str, Any]] = [member.state_dict() for member in ensemble.members]
    each_start = Start()
    each_start.digests = as_ensemble([start.digests] * len(states))
    return sight(store, model, as_ensemble(states), each_start, final=True)
