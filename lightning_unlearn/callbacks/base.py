"""What both callbacks share: their store, ``trainer.unlearn``, and the start of each stage."""

from typing import Any

from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.serving import adopt_from_store
from lightning_unlearn.store import Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.store.recording import check_name
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.launching import after_spawned_fits
from lightning_unlearn.training.packages import PACKAGES, Callback, require_supported_strategy
from lightning_unlearn.training.pristine import OwnCallback
from lightning_unlearn.training.settings import note_fit_start
from lightning_unlearn.training.tracking import Tracking, tracking_of


def unlearn(self: Any, ids: Any = (), **options: Any) -> UnlearnResult:
    """Remove samples from the model. See :meth:`lightning_unlearn.UnlearnLoop.run`."""
    return UnlearnLoop(self).run(ids, **options)


def _take_over(trainer: Any, module: Any, train: Any, val: Any, datamodule: Any) -> None:
    """In the process that spawned a fit: leave things as if it had run there."""
    if tracking := tracking_of(trainer, module):
        tracking.sources, tracking.module = (
            Sources(train, val, datamodule).filled_from(Sources()),
            module,
        )
        adopt_from_store(trainer, tracking, module)


class TrackingCallback(Callback, OwnCallback):
    def __init__(self, tracking: Tracking) -> None:
        self.tracking = tracking
        # No hook runs when a Trainer is built, and a request may come before any fit.
        for package in PACKAGES:
            if not hasattr(package.Trainer, "unlearn"):
                package.Trainer.unlearn = unlearn
        after_spawned_fits(_take_over)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        TrackingCallback.__init__(self, self.tracking)

    def begin_fit(self, trainer: Any, module: Any) -> Store:
        require_supported_strategy(trainer)
        tracking_of(trainer)
        check_name(self.tracking.name)
        store = self.tracking.join(trainer, create=True)
        note_fit_start(trainer)
        self.tracking.sources, self.tracking.module = Sources.of(trainer), module
        return store

    def existing_store(self, trainer: Any) -> Store | None:
        """Evaluating needs no store, and must not start one."""
        exists = (self.tracking.path(trainer) / LEDGER_NAME).exists()
        return self.tracking.open(trainer) if exists else None
