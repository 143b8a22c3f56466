"""Recording an ensemble's weights."""

from typing import Any

from lightning_unlearn.sisa.ensemble import ShardEnsemble
from lightning_unlearn.store import Model, Store
from lightning_unlearn.training.stored_weights import Start, as_ensemble, sight


def sight_ensemble(store: Store, model: Model, ensemble: ShardEnsemble, start: Start) -> str:
    """Make every member's weights recognisable as this version's, and return the weights hash."""
    states: list[dict[str, Any]] = [member.state_dict() for member in ensemble.members]
    each_start = Start()
    each_start.digests = as_ensemble([start.digests] * len(states))
    return sight(store, model, as_ensemble(states), each_start, final=True)
