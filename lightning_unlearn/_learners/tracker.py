"""What a callback knows: its store, its model's name, its ids, and the data of its last fit."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._learners.recipe_inputs import INPUT_ORDER, RecipeInputs
from lightning_unlearn._lightning.packages import callbacks_of, require_supported_strategy
from lightning_unlearn._lightning.result_modes import give_modes_back
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.trainer_flags import note_fit_start
from lightning_unlearn._runtime.ranks import open_on_every_rank
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.store.numbers import pack_batches
from lightning_unlearn.store.record_writer import check_name
from lightning_unlearn.store.records import INPUTS
from lightning_unlearn.store.store import store_path


@dataclass
class Tracker:
    folder: str | os.PathLike[str] | Store | None = None
    name: str = "model"
    id_columns: IdColumns = field(default_factory=IdColumns)
    sharding: Any = None
    """The ``Sharding`` of a ``SISACallback``."""
    model_factory: Callable[[], Any] | None = None
    sources: Sources = field(default_factory=Sources)
    module: Any = None
    has_fitted: bool = False
    recipe: RecipeInputs | None = None

    def __post_init__(self) -> None:
        if self.folder is not None:
            self.folder = store_path(self.folder)
        if not isinstance(self.name, str) or not self.name.strip():
            raise UnlearnError(f"name={self.name!r} cannot name a model. Give some text.")

    def __getstate__(self) -> dict[str, Any]:
        # A pickled callback must not carry the data or the weights along.
        return vars(self) | {"sources": Sources(), "module": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first release pickled them as "naming".
        self.id_columns = vars(self).pop("naming", None) or self.id_columns

    def path(self, trainer: Trainer) -> Path:
        default = os.path.join(trainer.default_root_dir, "unlearn")
        return store_path(default if self.folder is None else self.folder)

    def open(self, trainer: Trainer, *, create: bool = False) -> Store:
        return Store(self.path(trainer), create=create)

    def existing_store(self, trainer: Trainer) -> Store | None:
        """Evaluating needs no store, and must not start one."""
        return self.open(trainer) if (self.path(trainer) / LEDGER_NAME).exists() else None

    def begin_fit(self, trainer: Trainer, module: LightningModule) -> Store:
        """Check the Trainer, open the store, and remember the fit's objects for a request."""
        require_supported_strategy(trainer)
        tracker_of(trainer)
        check_name(self.name)
        store = self.join(trainer, create=True)
        note_fit_start(trainer)
        give_modes_back(module)
        self.sources, self.module, self.has_fitted = Sources.of(trainer), module, True
        return store

    def describe_inputs(self, store: Store, *, ordered: bool = True) -> dict[str, str]:
        """For a new version's ``recipe``. It writes, so call it where the version is begun."""
        if self.recipe is None:
            return {}
        entries = {INPUTS: store.journal.put_set(self.recipe.register(store))}
        if ordered:
            order = pack_batches([self.recipe.in_order(store)])
            entries[INPUT_ORDER] = store.journal.ledger.put(order)
        return entries

    def join(self, trainer: Trainer, *, create: bool = False) -> Store:
        """Open the store on all of the Trainer's ranks at once, with one of them as its writer."""
        return open_on_every_rank(trainer, self.path(trainer), create=create)


def tracker_of(trainer: Trainer, module: Any = None) -> Tracker | None:
    """That of the Trainer's callback, or of one that the module configures."""
    found = _among(callbacks_of(trainer))
    if not found and hasattr(module, "configure_callbacks"):
        configured = module.configure_callbacks()
        found = _among(configured if isinstance(configured, list | tuple) else [configured])
    if len(found) > 1:
        raise UnlearnError(
            f"This Trainer has {len(found)} of our callbacks. Keep one: SISACallback records all "
            "that LineageCallback does."
        )
    return found[0] if found else None


def _among(callbacks: Any) -> list[Tracker]:
    candidates = (getattr(callback, "tracker", None) for callback in callbacks)
    return [candidate for candidate in candidates if isinstance(candidate, Tracker)]
