"""Settings and metrics as plain JSON, for the journal and for receipts."""

import dataclasses
import math
from collections.abc import Mapping
from enum import Enum
from typing import Any

_SAFE_INTEGER = 2**53


def plain(value: Any) -> Any:
    """Anything as JSON. An object that has no such form is known by its name alone."""
    if isinstance(value, Enum):
        return plain(value.value)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return value if abs(value) < _SAFE_INTEGER else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = dataclasses.fields(value)
        return {field.name: plain(getattr(value, field.name)) for field in fields}
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    return getattr(value, "__qualname__", type(value).__qualname__)
