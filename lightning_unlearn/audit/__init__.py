"""Checks on what was done: verifying receipts, replaying training, and attacks on both.

The names below load on first use, so that checking a signature does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_unlearn.audit.forging import Forgery, forge

_HOMES = {
    "Forgery": "forging",
    "forge": "forging",
}

__all__ = [
    "Forgery",
    "forge",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
