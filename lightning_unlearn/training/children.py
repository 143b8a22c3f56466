"""Child Trainers: equal to the user's, for one retraining or one stage of a shard."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lightning.pytorch.loggers import Logger

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.training.packages import classes, from_package_of
from lightning_unlearn.training.patching import do_nothing, patched
from lightning_unlearn.training.pristine import callback_snapshot, reset_callback, users_callbacks
from lightning_unlearn.training.settings import flags_of, fresh_precision_plugin

_CHECKPOINTS = classes("callbacks.Checkpoint")
_ROUTINE_WARNINGS = (
    "does not have many workers",
    "is smaller than the logging interval",
    "exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "have no `val_dataloader`",
    "GPU available but not used",
)
_LOGGERS = [
    f"{package}{module}"
    for package in (
        "lightning.pytorch",
        "pytorch_lightning",
        "lightning.fabric",
        "lightning_fabric",
    )
    for module in ("", ".utilities.rank_zero")
]


@dataclass
class Sources:
    """Where a fit's loaders come from. With none of these, from the module."""

    train: Any = None
    val: Any = None
    datamodule: Any = None

    @classmethod
    def of(cls, trainer: Any) -> "Sources":
        if (
            trainer.datamodule is not None
            and trainer.fit_loop._data_source.instance is trainer.datamodule
        ):
            return cls(datamodule=trainer.datamodule)
        train, val = (
            trainer.fit_loop._data_source,
            trainer.fit_loop.epoch_loop.val_loop._data_source,
        )
        return cls(*(None if source.is_module() else source.instance for source in (train, val)))


class Children:
    """Builds and runs child Trainers. They borrow the user's callbacks, reset for each.

    Args:
        label: Names a subfolder for checkpoints and a prefix for metrics, so that nothing of the
            user's is overwritten. None trains without checkpoints or logs.
    """

    def __init__(self, parent: Any, label: str | None) -> None:
        self.parent, self.label = parent, label
        self.flags = flags_of(parent)
        self._last_label: str | None = None

    def build(
        self,
        own: list[Any],
        *,
        place: int = 0,
        part: str = "",
        leave_out: tuple[type, ...] = (),
        **flags: Any,
    ) -> Any:
        """``own`` callbacks go at ``place``. Checkpoint callbacks carry on within one ``part``."""
        parent, device = self.parent, self.parent.strategy.root_device
        label = None if self.label is None else "/".join(filter(None, (self.label, part)))
        if label is None:
            leave_out += _CHECKPOINTS + classes(
                "callbacks.LearningRateMonitor", "callbacks.DeviceStatsMonitor"
            )
        callbacks = [c for c in users_callbacks(parent) if not isinstance(c, leave_out)]
        for callback in callbacks:
            if not isinstance(callback, _CHECKPOINTS) or label != self._last_label:
                reset_callback(parent, callback)
                if label and isinstance(callback, classes("callbacks.ModelCheckpoint")):
                    folder = callback._ModelCheckpoint__resolve_ckpt_dir(parent)  # type: ignore[attr-defined]
                    callback.dirpath = os.path.join(folder, label)  # type: ignore[attr-defined]
        self._last_label = label
        with _quiet():
            child = _child_class(from_package_of(parent, "Trainer"))(
                accelerator=parent.accelerator,
                devices=[device.index] if device.type == "cuda" else 1,
                plugins=[fresh_precision_plugin(parent), parent.strategy.checkpoint_io],
                callbacks=[*callbacks[:place], *own, *callbacks[place:]],
                logger=[_Prefixed(logger, label) for logger in parent.loggers if label is not None]
                or False,
                enable_checkpointing=any(isinstance(c, _CHECKPOINTS) for c in callbacks),
                enable_progress_bar=any(
                    isinstance(c, classes("callbacks.ProgressBar")) for c in own
                ),
                enable_model_summary=False,
                enable_autolog_hparams=False,
                **self.flags | flags,
            )
        # The parent already has the callbacks that the module configures.
        child._callback_connector._attach_model_callbacks = do_nothing
        return child

    @contextmanager
    def borrowing_callbacks(self) -> Iterator[None]:
        """For training that is only a check: the user's callbacks end as they are now."""
        callbacks = users_callbacks(self.parent)
        for callback in callbacks:
            callback_snapshot(self.parent, callback)
        before = [dict(vars(callback)) for callback in callbacks]
        try:
            yield
        finally:
            for callback, attributes in zip(callbacks, before, strict=True):
                vars(callback).clear()
                vars(callback).update(attributes)

    def fit(
        self, child: Any, module: Any, sources: Sources, checkpoint: dict[str, Any] | None = None
    ) -> None:
        """Fit, resuming from ``checkpoint`` and never from one that lies about."""
        path = None if checkpoint is None else "the store"
        child._checkpoint_connector._select_ckpt_path = lambda *args, **kwargs: path
        child.strategy.load_checkpoint = lambda *args, **kwargs: checkpoint
        with ExitStack() as stack:
            stack.enter_context(_quiet())
            if datamodule := sources.datamodule:
                # It is set up already, and doing so again could split the data anew.
                stack.enter_context(without_setup(datamodule))
                stack.callback(setattr, datamodule, "trainer", self.parent)
            child.fit(module, sources.train, sources.val, datamodule)


def without_setup(owner: Any) -> Any:
    return patched(owner, prepare_data=do_nothing, setup=do_nothing, teardown=do_nothing)


@cache
def _child_class(base: Any) -> type:
    class ChildTrainer(base):
        schedule_steps: int | None = None
        schedule_was_read = False

        @property
        def estimated_stepping_batches(self) -> Any:
            self.schedule_was_read = True
            return self.schedule_steps or super().estimated_stepping_batches

    return ChildTrainer


@contextmanager
def _quiet() -> Iterator[None]:
    """The parent has said all this once; a hundred stages need not repeat it."""
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"(?s).*({'|'.join(_ROUTINE_WARNINGS)})")
        for logger in loggers:
            logger.setLevel(max(logger.level, logging.WARNING))
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


class _Prefixed(Logger):
    """The user's logger, with each metric under a prefix, and left open for the next child."""

    def __init__(self, logger: Any, prefix: str) -> None:
        super().__init__()
        self._logger, self._prefix = logger, prefix

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._logger, name)

    @property
    def name(self) -> Any:
        return self._logger.name

    @property
    def version(self) -> Any:
        return self._logger.version

    @property
    def save_dir(self) -> Any:
        return self._logger.save_dir

    @property
    def log_dir(self) -> Any:
        return self._logger.log_dir

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        named = {k if k == "epoch" else f"{self._prefix}/{k}": v for k, v in metrics.items()}
        self._logger.log_metrics(named, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The parent's are the same."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._logger.after_save_checkpoint(checkpoint_callback)

    def save(self) -> None:
        self._logger.save()


def require_own_optimizers(trainer: Any, module: Any, parent: Any) -> None:
    """An optimiser that was built once, outside ``configure_optimizers``, cannot be used again."""
    own = {id(parameter) for parameter in module.parameters()}
    for optimizer in trainer.optimizers:
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]}
        if any(optimizer is old for old in parent.optimizers) or (stepped and not stepped & own):
            raise UnlearnError(
                f"configure_optimizers returned a {type(optimizer).__name__} that belongs to an "
                "earlier fit or to another copy of the module. Build the optimiser inside "
                "configure_optimizers; with LightningCLI, use UnlearnCLI."
            )
