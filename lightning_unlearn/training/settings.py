"""The settings and surroundings that decide a run's bits, and how they differ from a record."""

import copy
import platform
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch

from lightning_unlearn._version import __version__
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.loaders import batch_size_of, is_stream, row_sampler
from lightning_unlearn.training.memory import Remembered
from lightning_unlearn.training.packages import classes
from lightning_unlearn.training.pristine import callback_snapshot, users_callbacks
from lightning_unlearn.training.ranks import ranks_of

SHAPING_FLAGS = (
    "max_epochs",
    "min_epochs",
    "max_steps",
    "min_steps",
    "limit_train_batches",
    "overfit_batches",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "reload_dataloaders_every_n_epochs",
)
VALIDATION_FLAGS = ("limit_val_batches", "val_check_interval", "check_val_every_n_epoch")
_OTHER_FLAGS = ("num_sanity_val_steps", "log_every_n_steps", "default_root_dir")

_WATCHERS = classes(
    "callbacks.Checkpoint",
    "callbacks.LearningRateMonitor",
    "callbacks.DeviceStatsMonitor",
    "callbacks.ThroughputMonitor",
    "callbacks.Timer",
)


@dataclass
class _Flags:
    before: dict[str, Any]
    after: dict[str, Any] | None
    """None while the fit runs."""
    precision_plugin: Any


_flags: Remembered[_Flags] = Remembered()


def flags_of(trainer: Any) -> dict[str, Any]:
    """Arguments for an equal Trainer, without the changes that callbacks made during a fit."""
    current, known = _current_flags(trainer), _flags.get(trainer)
    if known is None:
        return current
    if known.after is None:
        return known.before
    return {
        k: known.before[k] if value == known.after[k] else value for k, value in current.items()
    }


def fresh_precision_plugin(trainer: Any) -> Any:
    """A copy from before any fit, since a gradient scaler learns from the batches."""
    known = _flags.get(trainer)
    return copy.deepcopy(known.precision_plugin if known else trainer.precision_plugin)


def note_fit_start(trainer: Any) -> None:
    before = flags_of(trainer)
    _flags.set(trainer, _Flags(before, None, fresh_precision_plugin(trainer)))
    for callback in users_callbacks(trainer):
        callback_snapshot(trainer, callback)


def note_fit_end(trainer: Any) -> None:
    if (known := _flags.get(trainer)) and known.after is None:
        known.after = _current_flags(trainer)


def _current_flags(trainer: Any) -> dict[str, Any]:
    names = (*SHAPING_FLAGS, *VALIDATION_FLAGS, *_OTHER_FLAGS)
    flags = {name: getattr(trainer, name, None) for name in names}
    # A Trainer settles these defaults only when it starts to fit.
    timed = any(isinstance(callback, classes("callbacks.Timer")) for callback in trainer.callbacks)
    if flags["max_epochs"] is None:
        flags["max_epochs"] = -1 if timed or flags["max_steps"] != -1 else 1000
    if flags["min_epochs"] is None:
        flags["min_epochs"] = int(flags["min_steps"] is not None)
    if flags["num_sanity_val_steps"] == float("inf"):
        flags["num_sanity_val_steps"] = -1
    if trainer._val_check_time_interval is not None:
        flags["val_check_interval"] = {"seconds": trainer._val_check_time_interval}
    return flags | {"detect_anomaly": trainer._detect_anomaly}


def describe_trainer(trainer: Any) -> dict[str, Any]:
    flags = flags_of(trainer)
    shaping = {name: flags[name] for name in SHAPING_FLAGS} | {"precision": trainer.precision}
    own = []
    for callback in users_callbacks(trainer):
        if isinstance(callback, _WATCHERS):
            continue
        name = type(callback).__name__
        if type(callback).__module__.partition(".")[0] in ("lightning", "pytorch_lightning"):
            values = callback_snapshot(trainer, callback).values.items()
            shaping[name] = {
                k: v
                for k, v in values
                if k[0] != "_" and isinstance(v, int | float | str | dict) and k != "verbose"
            }
        else:
            own.append(name)
    validation = {name: flags[name] for name in VALIDATION_FLAGS}
    return plain({"shaping": shaping, "validation": validation, "callbacks": own})


def describe_loaders(census: Census, *, sharded: bool) -> dict[str, Any]:
    """SISA orders and seeds the batches itself, so there the sampler and workers do not matter."""
    shaping: dict[str, Any] = {}
    incidental: dict[str, Any] = {}
    if not sharded:
        shaping["processes"] = ranks_of(census.store).size
    for place, loader in enumerate(census.train):
        suffix = f" of loader {place}" if place else ""
        shaping[f"batch_size{suffix}"] = batch_size_of(loader)
        shaping[f"drop_last{suffix}"] = getattr(
            getattr(loader, "batch_sampler", None), "drop_last", None
        )
        if not sharded:
            incidental[f"num_workers{suffix}"] = getattr(loader, "num_workers", None)
            if not is_stream(loader):
                incidental[f"sampler{suffix}"] = type(row_sampler(loader)).__name__
    return plain({"shaping": shaping, "incidental": incidental})


def processes_behind(model: Model) -> int:
    """How many processes shared each of its batches."""
    return int(model.recipe.get("sisa", model.recipe["loaders"]["shaping"])["processes"])


def describe_environment(trainer: Any) -> dict[str, Any]:
    return describe_machine(trainer.strategy.root_device)


def describe_machine(device: torch.device) -> dict[str, Any]:
    return {
        "lightning_unlearn": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "lightning": lightning.__version__,
        "numpy": np.__version__,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processor": _processor(),
        "threads": torch.get_num_threads(),
    }


@cache
def _processor() -> str:
    name = platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    return f"{name.strip()} ({torch.backends.cpu.get_cpu_capability()})"


def differences(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    changes = []
    for name in {**recorded, **current}:
        old, new = recorded.get(name), current.get(name)
        # In a limit or an interval, 1 means one batch and 1.0 means all of them.
        counts_batches = name.startswith(("limit_", "val_check"))
        if old != new or (counts_batches and type(old) is not type(new)):
            changes.append(f"{name} is {new!r} but was {old!r}")
    return "; ".join(changes)


def check_settings(
    trainer: Any, recipe: Mapping[str, Any], steered: bool, findings: Findings
) -> None:
    recorded, current = recipe["trainer"], describe_trainer(trainer)
    refuse_changed("The Trainer", recorded["shaping"], current["shaping"], findings)
    if steered:
        refuse_changed("The Trainer", recorded["validation"], current["validation"], findings)
    else:
        warn_changed(recorded["validation"], current["validation"], findings)
    warn_changed(
        {"callbacks": recorded["callbacks"]}, {"callbacks": current["callbacks"]}, findings
    )
    warn_changed(recipe["environment"], describe_environment(trainer), findings)


def refuse_changed(
    what: str, recorded: Mapping[str, Any], current: Mapping[str, Any], findings: Findings
) -> None:
    if changes := differences(recorded, current):
        findings.refuse(
            f"{what} differs from the recorded run: {changes}. Use the recorded settings.",
            check="settings",
        )


def warn_changed(
    recorded: Mapping[str, Any], current: Mapping[str, Any], findings: Findings
) -> None:
    if changes := differences(recorded, current):
        findings.warn(
            f"The samples are removed, but the bits may not reproduce the recorded run: {changes}."
        )
