"""Arrays that took long to work out, kept for the life of the process.

A key must hold the content of every input, never a path or an object's identity. An entry then
cannot go stale: other inputs make another key.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np

_LIMIT_BYTES = 64 << 20
_LIMIT_ENTRIES = 32

_entries: OrderedDict[Hashable, np.ndarray] = OrderedDict()
# Larger ones are shared only while something else holds them.
_in_use: WeakValueDictionary[Hashable, np.ndarray] = WeakValueDictionary()
_lock = threading.Lock()


def remembered(key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
    """``compute()``, or what it gave for this key before. Read-only, since callers share it."""
    with _lock:
        value = _in_use.get(key)
    if value is None:
        value = compute()
        value.flags.writeable = False
    with _lock:
        _in_use[key] = value
        if value.nbytes <= _LIMIT_BYTES // 2:
            _entries[key] = value
            _entries.move_to_end(key)
            while len(_entries) > _LIMIT_ENTRIES or _size() > _LIMIT_BYTES:
                _entries.popitem(last=False)
    return value


def _size() -> int:
    return sum(value.nbytes for value in _entries.values())
