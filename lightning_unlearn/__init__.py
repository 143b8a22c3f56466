"""Delete samples from a model trained with PyTorch Lightning.

The names below load on first use, so that reading a store does not import torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_unlearn._released_paths import keep_released_paths
from lightning_unlearn._version import __version__
from lightning_unlearn.errors import UnlearnError, UnlearnWarning

if TYPE_CHECKING:
    from lightning_unlearn._weights.hashes import weights_hash
    from lightning_unlearn.audit import verify
    from lightning_unlearn.callbacks import LineageCallback, SISACallback
    from lightning_unlearn.evaluation import evaluate
    from lightning_unlearn.loop import UnlearnLoop
    from lightning_unlearn.recipe import Recipe, Run, Setup, compare
    from lightning_unlearn.requests import UnlearnResult
    from lightning_unlearn.sisa import load
    from lightning_unlearn.store import Store

_HOMES = {
    "LineageCallback": "callbacks",
    "Recipe": "recipe",
    "Run": "recipe",
    "SISACallback": "callbacks",
    "Setup": "recipe",
    "Store": "store",
    "UnlearnLoop": "loop",
    "UnlearnResult": "requests",
    "compare": "recipe",
    "evaluate": "evaluation",
    "load": "sisa",
    "verify": "audit",
    "weights_hash": "_weights.hashes",
}

__all__ = [
    "LineageCallback",
    "Recipe",
    "Run",
    "SISACallback",
    "Setup",
    "Store",
    "UnlearnError",
    "UnlearnLoop",
    "UnlearnResult",
    "UnlearnWarning",
    "__version__",
    "compare",
    "evaluate",
    "load",
    "verify",
    "weights_hash",
]

keep_released_paths()
if not {"lightning.pytorch", "pytorch_lightning"}.isdisjoint(sys.modules):
    # It lets a LightningModule load an ensemble's checkpoint, and torch is imported already.
    import_module(f"{__name__}.sisa")


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
