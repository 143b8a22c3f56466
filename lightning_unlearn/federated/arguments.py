"""Checks of the numbers and names that users give."""

import math
from numbers import Integral, Real
from typing import Any

from lightning_unlearn.errors import UnlearnError


def whole(name: str, value: Any, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UnlearnError(f"{name}={value!r} is out of range. Give an integer from {least} up.")
    return int(value)


def positive(name: str, value: Any, *, most: float = math.inf) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and 0 < value <= most):
        limit = "" if most == math.inf else f" and at most {most:g}"
        raise UnlearnError(f"{name}={value!r} is out of range. Give a number above 0{limit}.")
    return float(value)
