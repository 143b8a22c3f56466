"""Files that are written whole or not at all, and the store's own, named by their content."""

import errno
import hashlib
import logging
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from lightning_unlearn.errors import UnlearnError

_log = logging.getLogger("lightning_unlearn")
_DIGEST = re.compile(r"[0-9a-f]{64}")
_OWN_NAME = re.compile(r"([0-9a-f]{64})\.safetensors(\.[0-9a-f]+\.partial)?")
# safetensors and tokenizers name the system's error only in a message, in one of Rust's two forms.
_RUST_ERROR = re.compile(r"(?:\(os error|\bOs \{ code:) ([0-9]+)")
_MENDS: dict[int | None, str] = {
    errno.ENOSPC: "Free some disk space",
    errno.EFBIG: "Free some disk space, or raise the limit on a file's size",
    errno.EDQUOT: "Free some disk space or raise your quota",
    errno.EACCES: "Mend the folder's permissions",
    errno.EPERM: "Mend the folder's permissions",
}


@contextmanager
def explain_write_errors(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn a failed write inside the block into an error that says what to mend.

    Args:
        path: The file or folder that the block writes, makes or deletes.

    Raises:
        UnlearnError: If the block raises an ``OSError``, or safetensors or tokenizers report one.
    """
    try:
        yield
    except UnlearnError:
        raise
    except Exception as error:
        if (cause := _system_error(error)) is None:
            raise
        mend = _MENDS.get(cause.errno, "Check the path, its disk and its folder's permissions")
        raise UnlearnError(
            f"{os.fspath(path)} could not be written ({cause.strerror or cause}). {mend}, then "
            "repeat the call."
        ) from error


def _system_error(error: Exception) -> OSError | None:
    if isinstance(error, OSError):
        return error
    if named := _RUST_ERROR.search(str(error)):
        return OSError(int(named[1]), os.strerror(int(named[1])))
    return None


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Give a temporary folder, which is deleted afterwards.

    Yields:
        Its path.

    Raises:
        UnlearnError: If it cannot be made.
    """
    with explain_write_errors("The temporary folder"):
        folder = tempfile.TemporaryDirectory()
    with folder as name:
        yield Path(name)


@contextmanager
def atomic_replacement(path: Path, *, mode: int | None = None) -> Iterator[Path]:
    """Give an empty draft to fill, which then takes the place of ``path`` in one durable step.

    Args:
        path: The file to write. Its folder is made if it is missing.
        mode: Its permissions. By default a file that is replaced keeps its own.

    Yields:
        The draft's path, beside ``path``. The draft is deleted if the block fails.

    Raises:
        UnlearnError: If the file cannot be written. ``path`` is never left half written.
    """
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    with explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(0o666 if mode is None else mode, exist_ok=False)
        try:
            yield draft
            with draft.open("r+b") as file:
                if mode is None and path.exists():
                    shutil.copymode(path, draft)
                os.fsync(file.fileno())
            draft.replace(path)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        _sync_folder(path.parent)


def write_atomically(path: Path, data: bytes, *, mode: int | None = None) -> None:
    """Write ``data`` whole or not at all, as :func:`atomic_replacement` does."""
    with atomic_replacement(path, mode=mode) as draft:
        draft.write_bytes(data)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a store's lock file, waiting for as long as another process has it."""
    lock = FileLock(path)
    with explain_write_errors(path):
        try:
            lock.acquire(timeout=1)
        except Timeout:
            _log.warning("Waiting for another request on the store at %s to end.", path.parent)
            lock.acquire()
    try:
        yield
    finally:
        lock.release()


def remove_half_written(folder: Path, names: str) -> None:
    """What a crash left of the files that match ``names``. Nobody may be writing them now."""
    for path in folder.glob(f"{names}.{'[0-9a-f]' * 8}.partial"):
        _delete(path)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            # Some network file systems cannot sync a folder. The file itself was synced.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF):
                raise
        finally:
            os.close(descriptor)


def _delete(path: Path) -> None:
    with explain_write_errors(path):
        path.unlink()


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

    def digests(self) -> set[str]:
        """Of all whose bytes are there, whether or not a model names them."""
        return {path.stem for path in self.folder.glob("*.safetensors")}

    def keep_only(self, digests: Collection[str]) -> None:
        """Delete every other object, and what a crash left half written."""
        if self.folder.is_dir() and not self.folder.is_symlink():
            for path in self.folder.iterdir():
                own = _OWN_NAME.fullmatch(path.name)
                if own and (own[2] or own[1] not in digests):
                    _delete(path)
