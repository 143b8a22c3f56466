"""Small file operations that the package shares."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError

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


def replace_bytes(path: Path, content: bytes) -> None:
    scratch = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    scratch.write_bytes(content)
    if path.exists():
        shutil.copymode(path, scratch)
    scratch.replace(path)


def write_json(path: Path, record: dict[str, Any]) -> None:
    replace_bytes(path, json.dumps({"format": FORMAT, **record}).encode())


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
