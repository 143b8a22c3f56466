"""Small file operations that the package shares."""

import errno
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import explain_write_errors, write_atomically

FORMAT = 1
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)


def read_bytes(path: str, size: int | None = None) -> bytes:
    """For a small file, far fewer system calls than ``open``. ``size`` is the expected one."""
    descriptor = os.open(path, _READ_FLAGS)
    try:
        size = os.fstat(descriptor).st_size if size is None else size
        content = os.read(descriptor, size + 1)
    finally:
        os.close(descriptor)
    return content if len(content) == size else Path(path).read_bytes()


def link_or_copy(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system, or one without hard links.
        shutil.copyfile(source, target)


@contextmanager
def explain_full_disk(path: Path) -> Iterator[None]:
    """For a block that also reads and runs the user's code, whose other errors are not ours."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        with explain_write_errors(path):
            raise


def write_json(path: Path, record: dict[str, Any]) -> None:
    write_atomically(path, json.dumps({"format": FORMAT, **record}).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        written = record.pop("format")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnlearnError(f"{str(path)!r} is damaged. Restore the store from a backup.") from error
    if written != FORMAT:
        raise UnlearnError(
            f"{str(path)!r} has format {written!r}, from a later release. Upgrade "
            "lightning-unlearn."
        )
    return record
