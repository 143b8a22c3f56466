"""Putting back the files that the user's code changes while it is run again."""

import filecmp
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import safetensors.torch

from lightning_unlearn._runtime.internals import before_torch_saves
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.store.files import explain_write_errors
from lightning_unlearn.store.journal import LEDGER_NAME

_WRITES = os.O_WRONLY | os.O_RDWR
# For each audit event that changes files, how many of its first arguments are their paths.
_CHANGED_PATHS = {"open": 1, "os.rename": 2, "os.remove": 1, "os.truncate": 1, "shutil.rmtree": 1}

# By process and thread, so that what the rest of a program writes meanwhile stands.
_guards: dict[tuple[int, int], "FileGuard"] = {}


class FileGuard:
    """Copies a file aside just before it is changed, and puts it back afterwards.

    Reading is left alone, and so are new files and stores.

    Args:
        on_change: Called with each changed file, before its old content returns.
    """

    def __init__(self, on_change: Callable[[Path], None]) -> None:
        self._on_change = on_change
        self._spared: set[Path] = set()
        self._copies: dict[Path, Path] = {}

    def spare(self, path: str | Path) -> None:
        """Let this file, or everything in this folder, be changed."""
        self._spared.add(Path(os.path.realpath(path)))

    @contextmanager
    def active(self) -> Iterator[None]:
        _listen()
        outer, _guards[_thread()] = _guards.get(_thread()), self
        if outer:
            # Within a check, a request is only a trial, and its files are not worth keeping.
            self._on_change = outer._on_change
        try:
            with before_torch_saves(_before_change), _before_safetensors_saves():
                yield
        finally:
            del _guards[_thread()]
            # One failure must not keep the other files from returning.
            with ExitStack() as stack:
                if outer:
                    stack.callback(_guards.__setitem__, _thread(), outer)
                while self._copies:
                    stack.callback(self._put_back, *self._copies.popitem())

    def keep(self, path: Path) -> None:
        if path in self._copies or not self._spared.isdisjoint((path, *path.parents)):
            return
        if not path.exists():
            self._spared.add(path)
        elif path.is_dir():
            for inner in path.iterdir():
                self.keep(inner)
        elif path.is_file() and not path.is_symlink() and _is_users(path):
            # Copying raises audit events of its own.
            with patched(self, keep=lambda path: None), explain_write_errors(path):
                folder = tempfile.mkdtemp(prefix="lightning-unlearn-kept-")
                self._copies[path] = Path(shutil.copy2(path, folder))

    def _put_back(self, path: Path, copy: Path) -> None:
        filecmp.clear_cache()
        with explain_write_errors(path):
            if not (path.is_file() and filecmp.cmp(path, copy, shallow=False)):
                try:
                    if path.is_file():
                        self._on_change(path)
                finally:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(copy, path)
            shutil.rmtree(copy.parent)


def unused_folder(path: str) -> str:
    """``path``, or if something lies there, the first of ``path-2``, ``path-3``... that is free."""
    candidate, number = path, 1
    while os.path.isfile(candidate) or (os.path.isdir(candidate) and os.listdir(candidate)):
        number += 1
        candidate = f"{path}-{number}"
    return candidate


def _is_users(path: Path) -> bool:
    """A store deletes files that must never come back."""
    in_store = any((folder / LEDGER_NAME).is_file() for folder in path.parents[:2])
    return not in_store and path.suffix != ".pyc" and path.parts[1] not in ("dev", "proc", "sys")


def _thread() -> tuple[int, int]:
    return os.getpid(), threading.get_ident()


def _before_change(target: Any) -> None:
    if isinstance(target, str | bytes | os.PathLike) and (guard := _guards.get(_thread())):
        guard.keep(Path(os.path.realpath(os.fsdecode(target))))


@contextmanager
def _before_safetensors_saves() -> Iterator[None]:
    serialize = vars(safetensors.torch)["serialize_file"]

    def tell_and_serialize(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        _before_change(filename)
        return serialize(tensors, filename, *args, **kwargs)

    with patched(safetensors.torch, serialize_file=tell_and_serialize):
        yield


def _may_write(target: Any, mode: Any, flags: int) -> bool:
    """``tempfile`` opens a folder for writing, to get a file without a name in it."""
    return bool(flags & _WRITES) and not os.path.isdir(target)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one, which is idle without a guard."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _CHANGED_PATHS and _guards and (event != "open" or _may_write(*arguments)):
            for target in arguments[: _CHANGED_PATHS[event]]:
                _before_change(target)

    sys.addaudithook(on_event)
