"""The start of any recorded fit: guarding its starting weights, and describing its set-up."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.spot_check import describe_rows
from lightning_unlearn._lightning.checkpoints import CheckpointWatch
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.settings import (
    describe_environment,
    describe_loaders,
    describe_trainer,
)
from lightning_unlearn._lightning.split_fits import record_interrupted
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._weights.ancestry import (
    ancestry_of,
    describe_suspicion,
    parents_in,
    suspects_in,
)
from lightning_unlearn._weights.inheritance import describe_inheritance
from lightning_unlearn._weights.module_state import describe_module
from lightning_unlearn._weights.split.files import map_files_of
from lightning_unlearn._weights.stored import Start, copied, state_of
from lightning_unlearn._weights.taint import refuse_tainted, sources_of
from lightning_unlearn.errors import warn
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.sightings import Source

UNCHECKED = "unchecked_validation"
OUTSIDE = "outside"
"""In a model's ``recipe``: marks of the values that its code refers to, as its training began."""


class FitStart:
    """Made in ``setup``. Weights can arrive in several hooks, so it looks more than once."""

    def __init__(
        self, store: Store, trainer: Trainer, module: Any, *, sharded: bool = False
    ) -> None:
        self.store = store
        self.watch = CheckpointWatch.on(trainer, store, sharded=sharded)
        self.watch.is_fitting = True
        self._loads_late = splits_weights(trainer)
        if self._loads_late:
            map_files_of(store)
            record_interrupted(module)
            store.journal.refresh()
            self.watch.after_late_load = partial(self.take_start, module)
        # A precision plugin may convert the weights, and then they could not be recognised.
        self._sources: dict[str, Source] = sources_of(store, state_of(module))
        self.start = Start()
        self.recipe: dict[str, Any] = {}

    @property
    def parents(self) -> set[int]:
        loaded = self.watch.loaded_model
        return parents_in(self._sources) | ({loaded} if loaded else set())

    def take_start(self, module: Any, *, is_guarded: bool = True) -> None:
        """In ``on_fit_start``, once the module is built and any checkpoint is loaded.

        A request that carries its own chain on knows where the weights come from, unguarded.
        """
        if self.watch.loaded:
            self._sources = {}
        self.start = Start(copied(state_of(module)))
        self._sources = ancestry_of(self.store, self.start, module, self._sources)
        self.refuse_tainted(self.parents if is_guarded and not self._loads_late else ())
        for suspect in suspects_in(self._sources):
            warn(describe_suspicion(self.store, "The starting weights", suspect))
        self.recipe = {
            "start": self.start.hash,
            "inherited": describe_inheritance(self.start.state, self._sources),
            "module": describe_module(self.store, module),
        }

    def late_parents(self, module: Any) -> set[int]:
        """Those whose weights a hook loaded after the start was taken."""
        late = {s.model for s in sources_of(self.store, state_of(module)).values()} - self.parents
        # Only now is it certain that no checkpoint will replace the start.
        self.refuse_tainted(late | self.parents if self._loads_late else late)
        return late

    def end_watch(self) -> None:
        self.watch.training, self.watch.checkpoint, self.watch.is_fitting = None, None, False
        self.watch.after_late_load = do_nothing
        self.watch.record_files()

    def refuse_tainted(self, models: Iterable[int]) -> None:
        refuse_tainted(self.store, models, "The starting weights")


def describe_set_up(
    trainer: Trainer, fit_data: FitData, erased: Erased, *, sharded: bool
) -> dict[str, Any]:
    return {
        "trainer": describe_trainer(trainer),
        "loaders": describe_loaders(fit_data, sharded=sharded),
        "rows": describe_rows(fit_data.store, fit_data.catalogue, erased),
        "subjects": fit_data.id_columns.subjects is not None,
        UNCHECKED: not fit_data.validation_is_checked,
        "environment": describe_environment(trainer),
    }
