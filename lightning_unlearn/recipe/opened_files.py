"""The files that a recipe opens, which may carry erased rows past every comparison."""

import os
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from lightning_unlearn.store.journal import LEDGER_NAME

_CODE = (".py", ".pyc", ".pyi", ".so", ".pyd", ".lock")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/share/", sys.base_prefix + os.sep + "lib")
_MOST_NAMED = 3
_MOST_SHOWN = 12

_listeners: list[set[str]] = []


@contextmanager
def opened_files() -> Iterator[list[str]]:
    """Gives a list that afterwards names the files that Python opened for reading.

    Receipts carry it, so it has no folder, and many files of one kind are only counted: each may be
    named after a person.
    """
    _listen()
    paths: set[str] = set()
    _listeners.append(paths)
    described: list[str] = []
    try:
        yield described
    finally:
        _listeners.pop()
    ignored = (*_SYSTEM, sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
    by_kind = defaultdict(list)
    for path in map(Path, sorted(map(os.path.abspath, paths))):
        if path.suffix not in _CODE and not str(path).startswith(ignored) and _is_data(path):
            by_kind[path.suffix].append(path.name)
    for suffix, names in by_kind.items():
        described += names if len(names) <= _MOST_NAMED else [f"{len(names):,} {suffix} files"]
    del described[_MOST_SHOWN:]


def _is_data(path: Path) -> bool:
    is_metadata = path.parent.suffix in (".dist-info", ".egg-info")
    in_store = any((folder / LEDGER_NAME).exists() for folder in path.parents[:2])
    return path.is_file() and not (is_metadata or in_store)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one, which is idle without a listener."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        is_read = event == "open" and _listeners and not arguments[2] & (os.O_WRONLY | os.O_CREAT)
        if is_read and isinstance(arguments[0], str | bytes | os.PathLike):
            _listeners[-1].add(os.fsdecode(arguments[0]))

    sys.addaudithook(on_event)
