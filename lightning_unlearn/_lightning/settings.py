"""The settings and surroundings that decide a run's bits, and how they differ from a record."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import lightning
import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import batch_size_of, is_stream, row_sampler
from lightning_unlearn._lightning.clock import CLOCK_STOP, timers_behind
from lightning_unlearn._lightning.internals import compiled_in_place
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.pre_fit_state import callback_snapshot, users_callbacks
from lightning_unlearn._lightning.strategy_state import SPLIT, describe_strategy
from lightning_unlearn._lightning.trainer_flags import (
    SHAPING_FLAGS,
    VALIDATION_FLAGS,
    flags_of,
    fresh_strategy_state,
)
from lightning_unlearn._runtime.internals import compiled_parts, uncompiled
from lightning_unlearn._runtime.kernels import describe_kernels
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._version import __version__
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model

_CONDITIONS = "conditions"
"""The part of an environment that a program chooses. Older records lack it, or some of its keys."""
_COMPILED, _WHOLE = "torch.compile", "the module"
_WATCHERS = classes(
    "callbacks.Checkpoint",
    "callbacks.LearningRateMonitor",
    "callbacks.DeviceStatsMonitor",
    "callbacks.ThroughputMonitor",
    "callbacks.Timer",
)


def describe_trainer(trainer: Trainer) -> dict[str, Any]:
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


def describe_loaders(fit_data: FitData, *, sharded: bool) -> dict[str, Any]:
    """SISA orders and seeds the batches itself, so there the sampler and workers do not matter."""
    shaping: dict[str, Any] = {}
    incidental: dict[str, Any] = {}
    if not sharded:
        shaping["processes"] = ranks_of(fit_data.store).size
    for place, loader in enumerate(fit_data.train):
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
    return int(model.recipe.get("sisa", model.recipe["loaders"]["shaping"]).get("processes", 1))


def was_split(model: Model) -> bool:
    """Whether FSDP or tensor parallelism split its weights among the ranks of its fit."""
    conditions = model.recipe.get("environment", {}).get(_CONDITIONS, {})
    return SPLIT in (conditions.get("strategy") or ())


def describe_environment(trainer: Trainer) -> dict[str, Any]:
    environment, module = describe_machine(trainer.strategy.root_device), trainer.lightning_module
    compiled = {} if module is None else compiled_parts(module)
    environment[_CONDITIONS] |= plain(
        {
            _COMPILED: {name or _WHOLE: how for name, how in compiled.items()} or None,
            "strategy": describe_strategy(trainer, fresh_strategy_state(trainer)) or None,
        }
    )
    return environment


def unwrapped_module(given: Any, model: Model | None) -> Any:
    """The module in what ``torch.compile`` returned. It stays compiled if ``model``'s fit was."""
    conditions = model.recipe.get("environment", {}).get(_CONDITIONS, {}) if model else {}
    was_compiled = _WHOLE in (conditions.get(_COMPILED) or ())
    return compiled_in_place(given) if was_compiled else uncompiled(given)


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
        _CONDITIONS: describe_kernels(device),
    }


@cache
def _processor() -> str:
    name = platform.machine()
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        name = next(line for line in lines if line.startswith("model name")).partition(":")[2]
    return f"{name.strip()} ({torch.backends.cpu.get_cpu_capability()})"


def differences(recorded: Mapping[str, Any], current: Mapping[str, Any]) -> str:
    changes = []
    then, now = _shared_conditions(recorded, current)
    recorded, current = (
        {**recorded, _CONDITIONS: None, **then},
        {**current, _CONDITIONS: None, **now},
    )
    for name in {**recorded, **current}:
        old, new = recorded.get(name), current.get(name)
        # In a limit or an interval, 1 means one batch and 1.0 means all of them.
        counts_batches = name.startswith(("limit_", "val_check"))
        if old != new or (counts_batches and type(old) is not type(new)):
            changes.append(f"{name} is {new!r} but was {old!r}")
    return "; ".join(changes)


def _shared_conditions(
    recorded: Mapping[str, Any], current: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What only one side knows is no difference."""
    then, now = recorded.get(_CONDITIONS, {}), current.get(_CONDITIONS, {})
    shared = [name for name in now if name in then]
    return {name: then[name] for name in shared}, {name: now[name] for name in shared}


def check_settings(
    trainer: Trainer, recipe: Mapping[str, Any], steered: bool, findings: Findings
) -> None:
    recorded, current = recipe["trainer"], describe_trainer(trainer)
    refuse_changed("The Trainer", recorded["shaping"], current["shaping"], findings)
    if (stop := recipe.get(CLOCK_STOP)) and not timers_behind(trainer, stop):
        findings.refuse(
            f"A time limit of {stop['seconds']:g} seconds, looked at after each "
            f"{stop['interval']}, ended the recorded run, and this Trainer lacks it. Use the "
            "recorded max_time or Timer: the retraining then takes as many steps as that run.",
            check="settings",
        )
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
    then, now = _shared_conditions(recorded, current)
    if changed := [name for name in now if now[name] != then[name]]:
        findings.doubt(f"The set-up differs from the recorded run's in {', '.join(changed)}.")
