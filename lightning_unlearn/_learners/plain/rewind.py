"""Putting back a fit's starting weights and random state, each at the hook where it was taken."""

from collections import deque
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.random_state import BUILT, FIT_START
from lightning_unlearn._lightning.children import require_own_optimizers
from lightning_unlearn._lightning.packages import Callback
from lightning_unlearn._lightning.pre_fit_state import OwnCallback, restore_module
from lightning_unlearn._runtime.randomness import (
    owned_generators,
    restore_global_state,
    restore_states,
    seed_generators,
    seed_globals,
)
from lightning_unlearn._weights.module_state import set_modes
from lightning_unlearn._weights.stored import (
    Start,
    put_weights,
)
from lightning_unlearn.errors import warn
from lightning_unlearn.store.records import Use


class Rewind(Callback, OwnCallback):
    """Restores each thing at the hook where it was recorded.

    Args:
        start: None leaves the module's weights to its own hooks, as in a first fit.
        random: A random state by the hook, or a seed to use instead.
    """

    def __init__(
        self, job: Job, start: Start | None, modes: dict[str, Any], random: dict[str, Any] | int
    ) -> None:
        self._job, self._start, self._modes, self._random = job, start, modes, random
        recorded = random if isinstance(random, dict) else {}
        self._loaders = {use: deque(recorded.get(use, ())) for use in ("train", "validate")}
        self._seeded: set[int] = set()

    def prepare(self, *, keeps_attributes: bool) -> None:
        """Before the fit, since callbacks copy the module in their ``setup``."""
        job = self._job
        if not keeps_attributes:
            restore_module(job.trainer, job.module)
        self._put_start(job.module)
        set_modes(job.module, self._modes)

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if isinstance(self._random, dict):
            restore_global_state(self._random["global"])
        else:
            seed_globals(self._random)

    def before_optimizers(self) -> None:
        if isinstance(self._random, dict) and BUILT in self._random:
            restore_global_state(self._random[BUILT])

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        require_own_optimizers(trainer, pl_module, self._job.trainer)
        self._put_start(pl_module)
        if isinstance(self._random, dict) and FIT_START in self._random:
            restore_global_state(self._random[FIT_START])

    def _put_start(self, module: Any) -> None:
        if self._start is not None:
            put_weights(module, self._start.state)

    def on_loader(self, use: Use, loader: Any) -> None:
        generators = owned_generators(loader)
        if isinstance(self._random, int):
            seed_generators([g for g in generators if id(g) not in self._seeded], self._random)
            self._seeded.update(map(id, generators))
        elif self._loaders[use] and not restore_states(generators, self._loaders[use].popleft()):
            warn(
                "The loader's generators differ from the recorded ones; the bits may not reproduce."
            )
