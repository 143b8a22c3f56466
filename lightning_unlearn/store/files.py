"""The store's own files: written whole or not at all, and named by their content."""

import hashlib
import os
import re
import secrets
from collections.abc import Collection
from pathlib import Path

from lightning_unlearn.errors import UnlearnError

_DIGEST = re.compile(r"[0-9a-f]{64}")
_OWN_NAME = re.compile(r"([0-9a-f]{64})\.safetensors(\.[0-9a-f]+\.partial)?")


def write_atomically(path: Path, data: bytes, *, mode: int = 0o666) -> None:
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise UnlearnError(
            f"{path} could not be written ({error.strerror}). Free some disk space or mend the "
            "folder's permissions, then repeat the call."
        ) from error


def remove_half_written(folder: Path, names: str) -> None:
    """What a crash left of the files that match ``names``. Nobody may be writing them now."""
    for path in folder.glob(f"{names}.{'[0-9a-f]' * 8}.partial"):
        path.unlink()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Objects:
    """Weights and checkpoints, each in ``<sha256>.safetensors``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, digest: str) -> Path:
        path = self.folder / f"{digest}.safetensors"
        if not _DIGEST.fullmatch(digest) or path.is_symlink() or self.folder.is_symlink():
            raise UnlearnError(
                f"The store at {self.folder.parent} is damaged: the file {digest!r} leads outside "
                "it. Restore the folder from a backup, with files in place of links."
            )
        return path

    def put(self, data: bytes) -> str:
        digest = hashlib.sha256(data).hexdigest()
        if not self.intact(digest):
            write_atomically(self.path(digest), data)
        return digest

    def intact(self, digest: str) -> bool:
        path = self.path(digest)
        return path.is_file() and file_digest(path) == digest

    def get(self, digest: str) -> bytes:
        path = self.path(digest)
        data = path.read_bytes() if path.is_file() else None
        if data is None or hashlib.sha256(data).hexdigest() != digest:
            cause = "is missing" if data is None else "does not match its hash"
            raise UnlearnError(
                f"The store at {self.folder.parent} is damaged: {path.name} {cause}. Restore "
                "that file from a backup."
            )
        return data

    def keep_only(self, digests: Collection[str]) -> None:
        """Delete every other object, and what a crash left half written."""
        if self.folder.is_dir() and not self.folder.is_symlink():
            for path in self.folder.iterdir():
                own = _OWN_NAME.fullmatch(path.name)
                if own and (own[2] or own[1] not in digests):
                    path.unlink()
