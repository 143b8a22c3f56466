"""The opening of any recorded fit: guarding its starting weights, and describing its set-up."""

from collections.abc import Iterable
from typing import Any

from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.sightings import Source
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.checkpoints import CheckpointWatch
from lightning_unlearn.training.guard import refuse_tainted, sources_of
from lightning_unlearn.training.inheritance import describe_inheritance
from lightning_unlearn.training.settings import (
    describe_environment,
    describe_loaders,
    describe_trainer,
)
from lightning_unlearn.training.spot_check import describe_rows
from lightning_unlearn.training.starting_state import describe_module
from lightning_unlearn.training.stored_weights import Start, copied, state_of

UNCHECKED = "unchecked_validation"


class Opening:
    """Made in ``setup``. Weights can arrive in several hooks, so it looks more than once."""

    def __init__(self, store: Store, trainer: Any, module: Any, *, sharded: bool = False) -> None:
        self.store = store
        self.watch = CheckpointWatch.on(trainer, store, sharded=sharded)
        # A precision plugin may convert the weights, and then they could not be recognised.
        self._sources: dict[str, Source] = sources_of(store, state_of(module))
        self.start = Start()
        self.recipe: dict[str, Any] = {}

    @property
    def parents(self) -> set[int]:
        loaded = self.watch.loaded_model
        return {source.model for source in self._sources.values()} | ({loaded} if loaded else set())

    def take_start(self, module: Any) -> None:
        """In ``on_fit_start``, once the module is built and any checkpoint is loaded."""
        if self.watch.loaded:
            self._sources = {}
        self.start = Start(copied(state_of(module)))
        self._sources |= self.store.sightings.sources(self.start.digests)
        self.refuse_tainted(self.parents)
        self.recipe = {
            "start": self.start.hash,
            "inherited": describe_inheritance(self.start.state, self._sources),
            "module": describe_module(self.store, module),
        }

    def late_parents(self, module: Any) -> set[int]:
        """Those whose weights a hook loaded after the start was taken."""
        late = {s.model for s in sources_of(self.store, state_of(module)).values()} - self.parents
        self.refuse_tainted(late)
        return late

    def refuse_tainted(self, models: Iterable[int]) -> None:
        refuse_tainted(self.store, models, "The starting weights")


def describe_set_up(
    trainer: Any, census: Census, erased: Erased, *, sharded: bool
) -> dict[str, Any]:
    return {
        "trainer": describe_trainer(trainer),
        "loaders": describe_loaders(census, sharded=sharded),
        "rows": describe_rows(census.store, census.catalogue, erased),
        "subjects": census.naming.subjects is not None,
        UNCHECKED: not census.validation_is_checked,
        "environment": describe_environment(trainer),
    }
