"""Opening a store again for the next request, without reading its whole journal again."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.store import Store

# A connection to SQLite serves one thread, and does not survive a fork.
_open: WeakValueDictionary[tuple[int, int, Path], Store] = WeakValueDictionary()


def reopened(folder: Path) -> Store:
    """As ``Store(folder)``. The last one is used again if something, such as a Trainer, has it."""
    key = os.getpid(), threading.get_ident(), folder
    if (store := _open.get(key)) is not None and store.journal.ledger.is_as_left():
        # Opening it anew says better what is wrong.
        with suppress(UnlearnError):
            store.journal.reopen()
            return store
    store = _open[key] = Store(folder)
    return store
