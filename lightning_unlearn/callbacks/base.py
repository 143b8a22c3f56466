"""What both callbacks share: ``trainer.unlearn``, and handing each hook to a learner."""

from collections.abc import Callable
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch import Trainer

from lightning_unlearn._learners.learner import learner_for
from lightning_unlearn._learners.tracker import Tracker, tracker_of
from lightning_unlearn._lightning.internals import after_spawned_fits
from lightning_unlearn._lightning.packages import PACKAGES, Callback
from lightning_unlearn._lightning.pre_fit_state import OwnCallback
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.trainer_flags import note_fit_end
from lightning_unlearn._trainer_work import adopt_from_store
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.requests import UnlearnResult


def unlearn(self: Trainer, ids: Any = (), **options: Any) -> UnlearnResult:
    """Remove samples from the model. See :meth:`lightning_unlearn.UnlearnLoop.run`."""
    return UnlearnLoop(self).run(ids, **options)


def _take_over(trainer: Trainer, module: Any, train: Any, val: Any, datamodule: Any) -> None:
    """In the process that spawned a fit: leave things as if it had run there."""
    if tracker := tracker_of(trainer, module):
        tracker.sources, tracker.module = (
            Sources(train, val, datamodule).filled_from(Sources()),
            module,
        )
        adopt_from_store(trainer, tracker, module)


def _forwarded(hook: str) -> Callable[..., None]:
    def forward(self: "LearnerCallback", *args: Any, **kwargs: Any) -> None:
        if self._hooks is not None:
            getattr(self._hooks, hook)(*args, **kwargs)

    return forward


class LearnerCallback(Callback, OwnCallback):
    """Adds ``trainer.unlearn``, and passes Lightning's hooks on to the module's learner."""

    _hooks: pl.Callback | None = None

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        # No hook runs when a Trainer is built, and a request may come before any fit.
        for package in PACKAGES:
            if not hasattr(package.Trainer, "unlearn"):
                package.Trainer.unlearn = unlearn
        after_spawned_fits(_take_over)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_hooks": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first release pickled it as "tracking".
        LearnerCallback.__init__(self, vars(self).pop("tracking", None) or self.tracker)

    def setup(self, trainer: Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        learner = learner_for(self.tracker, pl_module)
        learner.check_strategy(trainer)
        hooks = (learner.fit_hooks if stage == "fit" else learner.evaluation_hooks)(self.tracker)
        hooks.setup(trainer, pl_module, stage)
        self._hooks = hooks

    def teardown(self, trainer: Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._hooks is not None:
            self._hooks.teardown(trainer, pl_module, stage)
        self._hooks = None
        note_fit_end(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: pl.LightningModule, exception: BaseException
    ) -> None:
        hooks, self._hooks = self._hooks, None
        try:
            if hooks is not None:
                hooks.on_exception(trainer, pl_module, exception)
        finally:
            note_fit_end(trainer)

    on_fit_start = _forwarded("on_fit_start")
    on_train_start = _forwarded("on_train_start")
    on_train_epoch_start = _forwarded("on_train_epoch_start")
    on_train_batch_end = _forwarded("on_train_batch_end")
    on_validation_start = _forwarded("on_validation_start")
    on_validation_batch_end = _forwarded("on_validation_batch_end")
    on_validation_end = _forwarded("on_validation_end")
    on_test_start = _forwarded("on_test_start")
    on_test_batch_end = _forwarded("on_test_batch_end")
    on_predict_start = _forwarded("on_predict_start")
    on_predict_batch_end = _forwarded("on_predict_batch_end")
