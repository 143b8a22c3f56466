"""Checks on what was done: verifying receipts, replaying training, and attacks on both.

The names below load on first use, so that checking a signature does not import torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lightning_unlearn.audit.checks import Check, Verification
    from lightning_unlearn.audit.forgery import Forgery, forge
    from lightning_unlearn.audit.references import retrain_references
    from lightning_unlearn.audit.ulira import ulira_attack
    from lightning_unlearn.audit.verification import verify

_HOMES = {
    "Check": "checks",
    "Forgery": "forgery",
    "Verification": "checks",
    "forge": "forgery",
    "retrain_references": "references",
    "ulira_attack": "ulira",
    "verify": "verification",
}

__all__ = [
    "Check",
    "Forgery",
    "Verification",
    "forge",
    "retrain_references",
    "ulira_attack",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
