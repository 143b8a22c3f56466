"""The random state that a fit started from, as the store keeps it."""

from typing import Any

from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.stored import (
    read_file,
)
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import RANDOM

OTHER_RANKS = "other_ranks"
BUILT = "built"
"""The state once the layers are built, from which ``configure_optimizers`` goes on."""
FIT_START = "fit_start"
"""The state after the module's ``setup``, which may build its layers only the first time."""


def recorded_random(store: Store, model: Model, role: str = RANDOM) -> dict[str, Any]:
    """This rank's random state at the start of a model's fit."""
    first: dict[str, Any] = read_file(store, model, role)
    states = [first, *first[OTHER_RANKS]]
    return states[ranks_of(store).rank % len(states)]
