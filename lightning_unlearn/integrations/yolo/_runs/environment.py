"""What can change the bits of a training, other than its data and its arguments."""

import platform
from collections.abc import Mapping
from importlib import import_module
from importlib.metadata import distributions
from typing import Any

import torch
from ultralytics.utils.torch_utils import get_cpu_info

from lightning_unlearn._runtime.kernels import describe_kernels

_LIBRARIES = ("ultralytics", "torch", "torchvision", "numpy", "cv2", "PIL")


def describe_environment(device: torch.device, processes: int) -> dict[str, Any]:
    return {
        **{name: str(import_module(name).__version__) for name in _LIBRARIES},
        # Ultralytics augments with it whenever it is installed. Importing it would go online.
        "albumentations": next((d.version for d in distributions(name="albumentations")), None),
        "machine": platform.machine(),
        "processor": f"{get_cpu_info()} ({torch.backends.cpu.get_cpu_capability()})",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": max(processes, 1),
        "threads": torch.get_num_threads(),
        **describe_kernels(device),
    }


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """An imported run and one of the first release know less, which is no difference."""
    changed = (name for name in now if name in then and now[name] != then[name])
    return "; ".join(f"{name} is {now[name]!r} but was {then[name]!r}" for name in changed)
