"""What a callback knows: its store, its model's name, its ids, and the data of its last fit."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Store
from lightning_unlearn.store.store import store_path
from lightning_unlearn.training.census import Naming
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.ranks import open_on_every_rank


@dataclass
class Tracking:
    folder: str | os.PathLike[str] | Store | None = None
    name: str = "model"
    naming: Naming = field(default_factory=Naming)
    sharding: Any = None
    """The ``Sharding`` of a ``SISACallback``."""
    model_factory: Callable[[], Any] | None = None
    sources: Sources = field(default_factory=Sources)
    module: Any = None

    def __post_init__(self) -> None:
        if self.folder is not None:
            self.folder = store_path(self.folder)
        if not isinstance(self.name, str) or not self.name.strip():
            raise UnlearnError(f"name={self.name!r} cannot name a model. Give some text.")

    def __getstate__(self) -> dict[str, Any]:
        # A pickled callback must not carry the data or the weights along.
        return vars(self) | {"sources": Sources(), "module": None}

    def path(self, trainer: Any) -> Path:
        default = os.path.join(trainer.default_root_dir, "unlearn")
        return store_path(default if self.folder is None else self.folder)

    def open(self, trainer: Any, *, create: bool = False) -> Store:
        return Store(self.path(trainer), create=create)

    def join(self, trainer: Any, *, create: bool = False) -> Store:
        """Open the store on all of the Trainer's ranks at once, with one of them as its writer."""
        return open_on_every_rank(trainer, self.path(trainer), create=create)


def tracking_of(trainer: Any, module: Any = None) -> Tracking | None:
    """That of the Trainer's callback, or of one that the module configures."""
    found = _among(trainer.callbacks)
    if not found and hasattr(module, "configure_callbacks"):
        configured = module.configure_callbacks()
        found = _among(configured if isinstance(configured, list | tuple) else [configured])
    if len(found) > 1:
        raise UnlearnError(
            f"This Trainer has {len(found)} of our callbacks. Keep one: SISACallback records all "
            "that LineageCallback does."
        )
    return found[0] if found else None


def _among(callbacks: Any) -> list[Tracking]:
    candidates = (getattr(callback, "tracking", None) for callback in callbacks)
    return [candidate for candidate in candidates if isinstance(candidate, Tracking)]
