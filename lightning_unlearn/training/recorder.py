"""The hooks that write one run's batches to the store."""

from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Run, Store
from lightning_unlearn.training.batch_log import BatchLog
from lightning_unlearn.training.packages import Callback
from lightning_unlearn.training.pristine import OwnCallback
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.steering import controls, is_set_up_to_steer

_STEPS_A_WRITE = 2000


class RunRecorder:
    def __init__(self, store: Store, run: Run, log: BatchLog) -> None:
        self.store, self.run, self.log = store, run, log
        self.steps, self._ranks = 0, ranks_of(store)
        self._steered = False
        self._controls: list[Any] = []

    def start(self, trainer: Any) -> None:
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

    def before_validation(self, trainer: Any) -> None:
        self._controls = controls(trainer)

    def after_validation(self, trainer: Any) -> None:
        self._steered |= bool(self._controls) and self._controls != controls(trainer)
        self._controls = []

    def write(self) -> None:
        if any(self._ranks.gather(self._steered)):
            self._ranks.record(_mark_steered, self.store, self.run)
        self.log.write(self.store, self.run)


def _mark_steered(store: Store, run: Run) -> None:
    store.recording.mark_steered(run)


class RecordingCallback(Callback, OwnCallback):
    """Passes Lightning's hooks to ``recorder``, while there is one."""

    recorder: RunRecorder | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.recorder:
            self.recorder.start(trainer)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.recorder:
            self.recorder.log.epoch = trainer.current_epoch

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self.recorder:
            self.recorder.check_step()

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.recorder and not trainer.sanity_checking:
            self.recorder.before_validation(trainer)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.recorder:
            self.recorder.after_validation(trainer)
