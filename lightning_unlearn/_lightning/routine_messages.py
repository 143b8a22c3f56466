"""Silencing what Lightning says at the start of every fit."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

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
