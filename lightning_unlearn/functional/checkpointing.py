"""Activation checkpointing in the form that ``torch.autograd.grad`` can differentiate."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from torch.utils import checkpoint

from lightning_unlearn._runtime.patches import patched


def without_reentry() -> AbstractContextManager[None]:
    """Run each ``checkpoint(use_reentrant=True)`` in the other way, which saves the same memory."""

    def apply(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng_state
        )

    return patched(checkpoint, CheckpointFunction=SimpleNamespace(apply=apply))
