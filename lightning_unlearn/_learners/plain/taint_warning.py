"""A warning when weights that saw erased rows are evaluated."""

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.checkpoints import CheckpointWatch
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.split_fits import record_interrupted
from lightning_unlearn._weights.stored import state_of
from lightning_unlearn._weights.taint import refuse_tainted, sources_of
from lightning_unlearn.errors import UnlearnError, warn


class TaintWarning(Callback):
    """Only a warning: comparing the old model with the new one is a fair use of it."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._store = self._tracker.existing_store(trainer)
        if self._store:
            CheckpointWatch.on(trainer, self._store)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        store = self._store
        has_requests = bool(store and store.records.requests)
        if splits_weights(trainer):
            # Hashing then takes every rank.
            record_interrupted(pl_module)
            has_requests = trainer.strategy.reduce_boolean_decision(has_requests)
        if store and has_requests:
            models = {source.model for source in sources_of(store, state_of(pl_module)).values()}
            try:
                refuse_tainted(store, models, "These weights")
            except UnlearnError as error:
                warn(str(error))

    on_validation_start = on_predict_start = on_test_start
