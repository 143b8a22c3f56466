"""Child Trainers: equal to the user's, for one retraining or one stage of a shard."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.clock import stopping_at
from lightning_unlearn._lightning.packages import callbacks_of, classes, from_package_of
from lightning_unlearn._lightning.pre_fit_state import (
    callback_snapshot,
    reset_callback,
    users_callbacks,
)
from lightning_unlearn._lightning.prefixed_logger import PrefixedLogger, SilentLogger
from lightning_unlearn._lightning.request_loggers import FOLDER_LOGGERS, usual_loggers
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.trainer_flags import (
    flags_of,
    fresh_precision_plugin,
    fresh_strategy_state,
)
from lightning_unlearn._runtime.file_guard import FileGuard, unused_folder
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn._runtime.randomness import deterministic_kernels
from lightning_unlearn._runtime.ranks import Ranks
from lightning_unlearn.errors import UnlearnError, warn

_CHECKPOINTS = classes("callbacks.Checkpoint")


class Children:
    """Builds and runs child Trainers. They borrow the user's callbacks, reset for each.

    Args:
        label: Names a subfolder for checkpoints and a prefix for metrics, so that nothing of the
            user's is overwritten. None trains without checkpoints or logs. The empty label is for
            the user's own fit; under any other, files that their code changes are put back.
        together: Whether all ranks train each child, data-parallel, as against one rank alone.
        clock_stop: Where a time limit ended the recorded fit. Each child then ends there too.
    """

    def __init__(
        self,
        parent: Trainer,
        label: str | None,
        ranks: Ranks,
        *,
        together: bool,
        clock_stop: dict[str, Any] | None = None,
    ) -> None:
        self.parent, self.label, self.ranks, self.together = parent, label, ranks, together
        self._clock_stop = clock_stop
        self._folders: dict[int, str] = {}
        self.flags = flags_of(parent)
        self._last_label: str | None = None
        self._guard = FileGuard(self._set_aside)
        self._set_aside_in: dict[Path, Path] = {}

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
                    folder = self._checkpoint_folders()[callbacks_of(parent).index(callback)]
                    vars(callback)["dirpath"] = os.path.join(folder, part) if part else folder
        self._last_label = label
        if self.label:
            # Or the Trainer's next fit would go on with what the erased rows left there.
            internals.set_strategy_state(parent.strategy, fresh_strategy_state(parent))
        loggers = [
            SilentLogger(parent.default_root_dir)
            if label is None
            else PrefixedLogger(logger, label, self.ranks)
            for logger in parent.loggers
        ]
        with quiet():
            child: Trainer = internals.quickly_built(
                _child_class(from_package_of(parent, "Trainer")),
                accelerator=internals.accelerator_for_child(parent),
                plugins=[fresh_precision_plugin(parent), parent.strategy.checkpoint_io],
                callbacks=[*callbacks[:place], *own, *callbacks[place:]],
                logger=loggers or False,
                enable_checkpointing=any(isinstance(c, _CHECKPOINTS) for c in callbacks),
                enable_progress_bar=any(
                    isinstance(c, classes("callbacks.ProgressBar")) for c in own
                ),
                enable_model_summary=False,
                **internals.NO_HYPERPARAMETER_LOG,
                **self.flags | self._placement() | flags,
            )
        # The parent already has the callbacks that the module configures.
        internals.skip_module_callbacks(child)
        if self.together:
            internals.join_running_processes(child)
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
        self,
        child: Trainer,
        module: LightningModule,
        sources: Sources,
        checkpoint: dict[str, Any] | None = None,
    ) -> None:
        """Fit, resuming from ``checkpoint`` and never from one that lies about."""
        internals.resume_from(child, checkpoint)
        with ExitStack() as stack:
            if self.label != "":
                self._spare_own_folders()
                stack.enter_context(self._guard.active())
            stack.enter_context(quiet())
            stack.enter_context(stopping_at(child, self._clock_stop))
            stack.enter_context(deterministic_kernels(child.strategy.root_device))
            for callback in (
                callbacks_of(child) if module is not self.parent.lightning_module else ()
            ):
                # Lightning gives each the module's own, which would keep a finished copy alive.
                stack.enter_context(patched(callback, log=do_nothing, log_dict=do_nothing))
            if datamodule := sources.datamodule:
                # It is set up already, and doing so again could split the data anew.
                stack.enter_context(without_setup(datamodule))
                stack.callback(setattr, datamodule, "trainer", self.parent)
            child.fit(module, sources.train, sources.val, datamodule)

    def _spare_own_folders(self) -> None:
        loggers = [] if self.label is None else self.parent.loggers
        logs = [str(logger.log_dir) for logger in loggers if isinstance(logger, FOLDER_LOGGERS)]
        for folder in (*self._folders.values(), *logs):
            self._guard.spare(folder)

    def _set_aside(self, path: Path) -> None:
        """What a request wrote over a file of the user's goes to a new folder beside it."""
        if self.label is None:
            return
        if path.parent not in self._set_aside_in:
            self._set_aside_in[path.parent] = Path(unused_folder(str(path.parent / self.label)))
        folder = self._set_aside_in[path.parent]
        is_first = not (folder / path.name).exists()
        folder.mkdir(exist_ok=True)
        shutil.copy2(path, folder)
        if is_first:
            warn(
                f"Retraining wrote to {path}. That file is left as it was, and the new version is "
                f"in {folder}. If the old one holds weights or erased samples, delete it."
            )

    def _placement(self) -> dict[str, Any]:
        parent, strategy = self.parent, self.parent.strategy
        is_cuda = strategy.root_device.type == "cuda"
        if self.together:
            return internals.data_parallel_flags(parent, fresh_strategy_state(parent)) | {
                "devices": parent.device_ids if is_cuda else parent.num_devices,
                "num_nodes": parent.num_nodes,
            }
        flags: dict[str, Any] = {"devices": [strategy.root_device.index or 0] if is_cuda else 1}
        if internals.has_own_strategy(parent):
            flags["strategy"] = internals.unused_strategy(parent, fresh_strategy_state(parent))
        return flags

    def _checkpoint_folders(self) -> dict[int, str]:
        """Where the user's callbacks save under this label, by their place in the Trainer."""
        parent = self.parent
        for place, callback in enumerate(callbacks_of(parent)):
            if (
                isinstance(callback, classes("callbacks.ModelCheckpoint"))
                and place not in self._folders
            ):
                given = callback_snapshot(parent, callback).values["dirpath"]
                with usual_loggers(parent):
                    folder = internals.checkpoint_folder(parent, callback, given)
                self._folders[place] = (
                    unused_folder(os.path.join(folder, self.label)) if self.label else folder
                )
        return self._folders


def without_setup(owner: Any) -> Any:
    return patched(owner, prepare_data=do_nothing, setup=do_nothing, teardown=do_nothing)


@cache
def _child_class(base: Any) -> type:
    class ChildTrainer(base):
        schedule_steps: int | None = None
        schedule_was_read = False
        shown_max_steps = -1

        def show_max_steps(self, steps: int) -> None:
            """A schedule may take its length from it, though it does not end this Trainer's fit."""
            self.shown_max_steps = steps
            internals.resume_by_epochs(self)

        @property
        def max_steps(self) -> int:
            return max(self.shown_max_steps, int(super().max_steps))

        @property
        def estimated_stepping_batches(self) -> Any:
            self.schedule_was_read = True
            return self.schedule_steps or super().estimated_stepping_batches

    return ChildTrainer


def require_own_optimizers(trainer: Trainer, module: LightningModule, parent: Trainer) -> None:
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
