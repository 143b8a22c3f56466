"""Recording the weights that a version's shards add up to."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from lightning_unlearn.functional.weights import combine_digests, digests_of
from lightning_unlearn.sisa.ensemble import Aggregate, ShardEnsemble
from lightning_unlearn.sisa.loading import combined
from lightning_unlearn.sisa.restarts import stages_by_shard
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
    previous: ShardEnsemble | None = None,
) -> tuple[nn.Module, str]:
    """The model that the trained shards make, and its weights hash.

    Members of ``previous`` are taken over where their weights are the recorded ones.
    """
    ranks, by_shard = ranks_of(store), stages_by_shard(store, model)
    at_hand, digests = {}, {}
    for shard, member in zip(previous.shards, previous.members, strict=True) if previous else ():
        own = digests_of(member.state_dict())
        if shard in by_shard and combine_digests(own) == by_shard[shard][-1].weights:
            at_hand[shard], digests[shard] = member, own
    whole = ranks.each(
        lambda: combined(store, model, template, start, aggregate, factory, at_hand=at_hand)
    )
    if isinstance(whole, ShardEnsemble):
        return whole, ranks.lead(lambda: sight_ensemble(store, model, whole, start, digests))
    return whole, ranks.lead(lambda: save_weights(store, model, state_of(whole), start))


def sight_ensemble(
    store: Store,
    model: Model,
    ensemble: ShardEnsemble,
    start: Start,
    known: Mapping[int, dict[str, str]] | None = None,
) -> str:
    """Make every member's weights recognisable as this version's, and return the weights hash."""
    states: list[dict[str, Any]] = [member.state_dict() for member in ensemble.members]
    digests = [
        (known or {}).get(shard) or digests_of(state)
        for shard, state in zip(ensemble.shards, states, strict=True)
    ]
    each_start = Start()
    each_start.digests = as_ensemble([start.digests] * len(states))
    return sight(store, model, as_ensemble(states), each_start, as_ensemble(digests), final=True)
