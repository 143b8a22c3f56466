"""Checks of the numbers that users give as arguments."""

import math
from numbers import Integral, Real
from typing import Any

from lightning_unlearn.errors import UnlearnError


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    """``value``, if it is an integer from ``least`` to ``most``."""
    if not (_is_a(Integral, value) and least <= value <= most):
        raise _invalid(name, value, f"an integer from {least} {_up_to(most)}")
    return int(value)


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """``value``, if it is a finite number from ``least`` to ``most``."""
    if not (_is_a(Real, value) and least <= value <= most and value < math.inf):
        raise _invalid(name, value, f"a number from {least:g} {_up_to(most)}")
    return float(value)


def positive_number(name: str, value: Any, most: float = math.inf) -> float:
    """``value``, if it is a finite number above 0 and at most ``most``."""
    if not (_is_a(Real, value) and 0 < value <= most and value < math.inf):
        limit = "" if most == math.inf else f" and at most {most:g}"
        raise _invalid(name, value, f"a number above 0{limit}")
    return float(value)


def _is_a(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _up_to(most: float) -> str:
    return "up" if most == math.inf else f"to {most:g}"


def _invalid(name: str, value: Any, wanted: str) -> UnlearnError:
    return UnlearnError(f"{name}={value!r} is not valid. Give {wanted}.")
