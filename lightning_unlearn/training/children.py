"""Child Trainers: equal to the user's, for one retraining or one stage of a shard."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.training.lone_trainers import quickly_built
from lightning_unlearn.training.packages import classes, from_package_of
from lightning_unlearn.training.patching import do_nothing, patched
from lightning_unlearn.training.prefixed_logger import PrefixedLogger
from lightning_unlearn.training.pristine import callback_snapshot, reset_callback, users_callbacks
from lightning_unlearn.training.randomness import deterministic_kernels
from lightning_unlearn.training.ranks import Ranks
from lightning_unlearn.training.settings import flags_of, fresh_precision_plugin

_CHECKPOINTS = classes("callbacks.Checkpoint")
_ROUTINE_WARNINGS = (
    "does not have many workers",
    "is smaller than the logging interval",
    "exists and is not empty",
    "Be aware that when using `ckpt_path`",
    "have no `val_dataloader`",
    "GPU available but not used",
    "LeafSpec",
    "in eval mode at the start of training",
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

    def filled_from(self, last: "Sources") -> "Sources":
        """What a call gives, and for the rest what the last one had."""
        given = self
        if isinstance(given.train, classes("LightningDataModule")):
            given = Sources(None, given.val, given.train)
        if given.datamodule is not None and (given.train is not None or given.val is not None):
            raise UnlearnError("Got both a datamodule and loaders. Pass one or the other.")
        if given.datamodule is not None or (
            given.train is not None and last.datamodule is not None
        ):
            return given
        return Sources(
            last.train if given.train is None else given.train,
            last.val if given.val is None else given.val,
            last.datamodule,
        )


class Children:
    """Builds and runs child Trainers. They borrow the user's callbacks, reset for each.

    Args:
        label: Names a subfolder for checkpoints and a prefix for metrics, so that nothing of the
            user's is overwritten. None trains without checkpoints or logs.
        together: Whether all ranks train each child, data-parallel, as against one rank alone.
    """

    def __init__(self, parent: Any, label: str | None, ranks: Ranks, *, together: bool) -> None:
        self.parent, self.label, self.ranks, self.together = parent, label, ranks, together
        self._folders: dict[int, str] = {}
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
        parent = self.parent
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
                    folder = self._checkpoint_folders()[parent.callbacks.index(callback)]
                    vars(callback)["dirpath"] = os.path.join(folder, label)
        self._last_label = label
        loggers = (
            []
            if label is None
            else [PrefixedLogger(own, label, self.ranks) for own in parent.loggers]
        )
        with quiet():
            child = quickly_built(
                _child_class(from_package_of(parent, "Trainer")),
                accelerator=parent.accelerator,
                plugins=[fresh_precision_plugin(parent), parent.strategy.checkpoint_io],
                callbacks=[*callbacks[:place], *own, *callbacks[place:]],
                logger=loggers or False,
                enable_checkpointing=any(isinstance(c, _CHECKPOINTS) for c in callbacks),
                enable_progress_bar=any(
                    isinstance(c, classes("callbacks.ProgressBar")) for c in own
                ),
                enable_model_summary=False,
                enable_autolog_hparams=False,
                **self.flags | self._placement() | flags,
            )
        # The parent already has the callbacks that the module configures.
        child._callback_connector._attach_model_callbacks = do_nothing
        if self.together:
            # The parent's processes are running and connected.
            vars(child.strategy).update(_launcher=None, setup_distributed=do_nothing)
        return child

    def agree_on_folders(self) -> None:
        """Only the first rank knows the logger's version, which names the checkpoints' folder."""
        self._folders = self.ranks.lead(self._checkpoint_folders)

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
            stack.enter_context(quiet())
            stack.enter_context(deterministic_kernels(child.strategy.root_device))
            if datamodule := sources.datamodule:
                # It is set up already, and doing so again could split the data anew.
                stack.enter_context(without_setup(datamodule))
                stack.callback(setattr, datamodule, "trainer", self.parent)
            child.fit(module, sources.train, sources.val, datamodule)

    def _placement(self) -> dict[str, Any]:
        parent, strategy = self.parent, self.parent.strategy
        is_cuda = strategy.root_device.type == "cuda"
        if not self.together:
            return {"devices": [strategy.root_device.index] if is_cuda else 1}
        # A copy keeps the user's DDP arguments, hooks and cluster; the rest is the child's own.
        twin = copy.copy(strategy)
        for name in ("save_checkpoint", "load_checkpoint", "process_dataloader", "configure_ddp"):
            vars(twin).pop(name, None)
        vars(twin).update(
            _accelerator=None,
            _parallel_devices=None,
            _precision_plugin=None,
            _checkpoint_io=None,
            _lightning_module=None,
            _model=None,
            _optimizers=[],
            _lightning_optimizers=[],
            lr_scheduler_configs=[],
        )
        return {
            "strategy": twin,
            "devices": parent.device_ids if is_cuda else parent.num_devices,
            "num_nodes": parent.num_nodes,
            "sync_batchnorm": strategy._layer_sync is not None,
            "use_distributed_sampler": parent._accelerator_connector.use_distributed_sampler,
        }

    def _checkpoint_folders(self) -> dict[int, str]:
        """Where the user's callbacks would save, by their place in the Trainer."""
        parent = self.parent
        for place, callback in enumerate(parent.callbacks):
            if (
                isinstance(callback, classes("callbacks.ModelCheckpoint"))
                and place not in self._folders
            ):
                given = callback_snapshot(parent, callback).values["dirpath"]
                with patched(callback, dirpath=given):
                    self._folders[place] = callback._ModelCheckpoint__resolve_ckpt_dir(parent)  # type: ignore[attr-defined]
        return self._folders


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
def quiet() -> Iterator[None]:
    """The parent has said all this once; a hundred stages need not repeat it."""
    levels = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", f"(?s).*({'|'.join(_ROUTINE_WARNINGS)})")
        for logger in map(logging.getLogger, _LOGGERS):
            # Setting a level clears every logger's cache, so it is done only where needed.
            if logger.getEffectiveLevel() < logging.WARNING:
                levels[logger] = logger.level
                logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in levels.items():
                logger.setLevel(level)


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
