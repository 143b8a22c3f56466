"""The hooks that write one run's batches to the store."""

from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._lightning.packages import Callback
from lightning_unlearn._lightning.pre_fit_state import OwnCallback
from lightning_unlearn._lightning.validation_control import controls, is_set_up_to_steer
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import RunRecord, Store
from lightning_unlearn.store.numbers import Numbers, union

_STEPS_A_WRITE = 2000


class RunRecorder:
    def __init__(self, store: Store, run: RunRecord, log: BatchLog, reads: OutsideReads) -> None:
        self.store, self.run, self.log, self._reads = store, run, log, reads
        self.steps, self._ranks = 0, ranks_of(store)
        self._steered = False
        self._controls: list[Any] = []

    def start(self, trainer: Trainer) -> None:
        self.log.epoch = trainer.current_epoch
        # An ensemble is made of its members' final weights, whichever checkpoint was best.
        self._steered |= is_set_up_to_steer(trainer, checkpoints_count=self.run.shard is None)

    def check_step(self) -> None:
        self.steps += 1
        if self.steps > self.log.train_batches:
            raise UnlearnError(
                "A batch cannot be attributed: it did not come from the loader's own iterator. A "
                "DataLoader subclass must get its batches from super().__iter__()."
            )
        # Ranks write together, and only their steps are sure to be equal.
        if self.steps % _STEPS_A_WRITE == 0 if self._ranks.together else self.log.is_full:
            self.write()

    def before_validation(self, trainer: Trainer) -> None:
        self._controls = controls(trainer)

    def after_validation(self, trainer: Trainer) -> None:
        self._steered |= bool(self._controls) and self._controls != controls(trainer)
        self._controls = []

    def write(self) -> None:
        steered, reads = zip(*self._ranks.gather((self._steered, self._reads.take())), strict=True)
        self._ranks.record(_record_influences, self.store, self.run, any(steered), union(reads))
        self.log.write(self.store, self.run)


def _record_influences(store: Store, run: RunRecord, steered: bool, read: Numbers) -> None:
    if steered:
        store.recording.mark_steered(run)
    store.recording.add_reads(run, read)


class RecordingCallback(Callback, OwnCallback):
    """Passes Lightning's hooks to ``recorder``, while there is one."""

    recorder: RunRecorder | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recorder:
            self.recorder.start(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recorder:
            self.recorder.log.epoch = trainer.current_epoch

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.recorder:
            self.recorder.check_step()

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recorder and not trainer.sanity_checking:
            self.recorder.before_validation(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.recorder:
            self.recorder.after_validation(trainer)
