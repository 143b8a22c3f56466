"""The library's error and warning, and helpers for wording them."""

import warnings
from collections.abc import Collection
from importlib import import_module
from itertools import islice
from types import ModuleType


class UnlearnError(Exception):
    """Something that a user can mend. The message names the value, the cause and the mend."""


class UnlearnWarning(UserWarning):
    """The work goes on, but with a limit that the user should know."""


def warn(message: str) -> None:
    warnings.warn(message, UnlearnWarning, stacklevel=2)


def some(values: Collection[object], limit: int = 5) -> str:
    """The first few of ``values``, for a message."""
    shown = ", ".join(repr(value) for value in islice(values, limit))
    return shown if len(values) <= limit else f"{shown} and {len(values) - limit:,} more"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UnlearnError(
            f"{purpose} needs {module!r}, which could not be imported ({error}). "
            f"Install lightning-unlearn with its '{extra}' extra: pip install '.[{extra}]'."
        ) from error
