"""torch's process-wide choices among kernels, and its reports of those that cannot repeat."""

import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import backends

_UNREPEATABLE = re.compile(
    r"(.+?) (?:does not have a deterministic implementation"
    r"|defaults to a non-deterministic algorithm)"
)
_NEWER_NAMES = {"highest": "ieee", "none": "ieee", "high": "tf32", "medium": "bf16"}


def describe_kernels(device: torch.device) -> dict[str, Any]:
    """The flags that change the bits of a computation on ``device``."""
    cuda = backends.cuda
    flags: dict[str, Any] = {
        "default dtype": str(torch.get_default_dtype()),
        "autocast": _autocast(device.type),
        "flash attention": cuda.flash_sdp_enabled(),
        "math attention": cuda.math_sdp_enabled(),
    }
    if device.type == "cpu":
        flags |= _precisions(backends.mkldnn, backends.mkldnn) | {
            "mkldnn": backends.mkldnn.enabled,
            "flush_denormal": sys.float_info.min / 2 == 0,
            # On a GPU a retraining turns these on for itself.
            "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        }
    elif device.type == "cuda":
        flags |= _precisions(cuda, backends.cudnn) | {
            "cudnn": backends.cudnn.enabled,
            "memory-efficient attention": cuda.mem_efficient_sdp_enabled(),
            "cudnn attention": cuda.cudnn_sdp_enabled(),
            "float16 reduction": cuda.matmul.allow_fp16_reduced_precision_reduction,
            "bfloat16 reduction": cuda.matmul.allow_bf16_reduced_precision_reduction,
        }
    return flags


def _autocast(device: str) -> str | None:
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return str(torch.get_autocast_dtype(device)) if is_on else None


def _precisions(products: Any, layers: Any) -> dict[str, str]:
    """How float32 is rounded inside each kind of operation: "ieee", "tf32" or "bf16"."""
    # From torch 2.9 the older getters raise once a program has used the newer setters.
    if hasattr(backends, "fp32_precision"):
        operations = {"matmul": products.matmul, "convolution": layers.conv, "RNN": layers.rnn}
        found = {name: operation.fp32_precision for name, operation in operations.items()}
    else:
        convolution = "tf32" if layers is backends.cudnn and layers.allow_tf32 else "ieee"
        found = {"matmul": torch.get_float32_matmul_precision(), "convolution": convolution}
    return {f"float32 {name} precision": _NEWER_NAMES.get(how, how) for name, how in found.items()}


@contextmanager
def unrepeatable_kernels() -> Iterator[set[str]]:
    """Collect the names of those that torch warns of, as it does when asked for determinism."""
    names: set[str] = set()
    show, warned_always = warnings.showwarning, torch.is_warn_always_enabled()

    def collect(message: Warning | str, *details: Any, **more: Any) -> None:
        if found := _UNREPEATABLE.match(str(message)):
            names.add(found[1])
        else:
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _UNREPEATABLE.pattern)
        warnings.showwarning = collect
        # The attention kernels would warn only once in a process, perhaps during an earlier fit.
        torch.set_warn_always(warned_always or torch.cuda.is_available())
        try:
            yield names
        finally:
            torch.set_warn_always(warned_always)
