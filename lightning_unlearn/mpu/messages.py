"""What the two sides send each other: a folder for each copy, of safetensors and JSON.

docs/mpu.md describes the format. All that is read here came from the other side, and is untrusted.
"""

import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.files import (
    atomic_replacement,
    explain_write_errors,
    file_digest,
    write_atomically,
)

VERSION = 1
MANIFEST = "mpu.json"
Folder = str | os.PathLike[str]

_LARGEST_JSON = 2**20
_PART = re.compile(r"copy-([1-9][0-9]{0,5})")
_FILE_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_STAGED = re.compile(r"(earlier-)?copy-[0-9]+")
_ROUND = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Kind:
    noun: str
    format: str
    tensors: str
    mend: str


COPY = Kind(
    "copy", "lightning-unlearn-mpu-copy", "model.safetensors", "Fetch the server's copies again"
)
UPDATE = Kind(
    "update", "lightning-unlearn-mpu-update", "update.safetensors", "Have the client send it again"
)


@dataclass(frozen=True)
class MessagePart:
    """One copy, or one copy's update. ``copy`` counts from 1; ``files`` are SHA-256s by name."""

    kind: Kind
    folder: Path
    round: str
    copy: int
    copies: int
    files: dict[str, str]

    @property
    def digest(self) -> str:
        return self.files[self.kind.tensors]

    def refusal(self, cause: str) -> UnlearnError:
        return _refusal(self.kind, self.folder, cause)

    def check_files(self) -> None:
        for name, digest in self.files.items():
            if file_digest(_plain_file(self.kind, self.folder, name)) != digest:
                raise self.refusal(f"{name} is truncated, or was changed after it was written")

    def read_json(self, name: str) -> dict[str, Any]:
        return _read_json(self.kind, self.folder, name)

    def tensors(self, like: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Finite floating-point tensors with exactly the names and shapes of ``like``."""
        with self._opened() as file:
            names = set(file.keys())
            if absent := sorted(like.keys() - names):
                raise self.refusal(f"it lacks the tensors {some(absent)}")
            if extra := sorted(names - like.keys()):
                raise self.refusal(f"the model has no tensors {some(extra)}")
            for name, own in like.items():
                shape = tuple(file.get_slice(name).get_shape())
                if shape != own.shape:
                    raise self.refusal(f"{name!r} has the shape {shape}, not {tuple(own.shape)}")
                if (dtype := file.get_slice(name).get_dtype()) not in ("F32", "F64"):
                    raise self.refusal(f"{name!r} has the type {dtype}, not F32 or F64")
                tensor = file.get_tensor(name).to(own.dtype, copy=True)
                if not tensor.isfinite().all():
                    raise self.refusal(f"{name!r} has values that are not finite")
                yield name, tensor

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        name = self.kind.tensors
        try:
            with safe_open(_plain_file(self.kind, self.folder, name), "pt") as file:
                yield file
        except SafetensorError as error:
            raise self.refusal(f"{name} is truncated, or is not safetensors ({error})") from error


def as_path(folder: Folder) -> Path:
    if not isinstance(folder, str | os.PathLike) or "://" in str(folder):
        raise UnlearnError(f"{folder!r} is no folder. Give a path on a local or mounted disk.")
    return Path(folder).expanduser()


def read_message(kind: Kind, folder: Folder) -> list[MessagePart]:
    """The parts in order, if they are all there and of one round. Their files are not yet read."""
    folder = as_path(folder)
    parts = [_read_part(kind, path) for path in _part_folders(folder)]
    if not parts:
        raise UnlearnError(
            f"Every {kind.noun} is missing: there is no folder {folder / 'copy-1'}. Give the "
            "folder that holds copy-1, copy-2 and so on."
        )
    first = parts[0]
    for part in parts:
        if (part.round, part.copies) != (first.round, first.copies):
            raise part.refusal(f"it is from another round than {first.folder.name}")
    present = {part.copy for part in parts}
    if absent := [f"copy-{n}" for n in range(1, first.copies + 1) if n not in present]:
        raise UnlearnError(
            f"The {kind.noun} for {some(absent)} is missing from {folder}, and the noise cancels "
            f"only over all {first.copies}. {kind.mend}."
        )
    return parts


class Outbox:
    """Parts are written out of sight, and take an earlier message's place when all are ready."""

    def __init__(self, kind: Kind, folder: Folder, round: str, copies: int) -> None:
        self._kind, self._round, self._copies = kind, round, copies
        self.folder = as_path(folder)
        self._staging = self.folder / f".{secrets.token_hex(4)}.partial"
        self.parts: list[MessagePart] = []

    def __enter__(self) -> "Outbox":
        self._earlier()
        self._is_new = not self.folder.exists()
        with explain_write_errors(self.folder):
            self._remove_unsent()
            self._staging.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)
        if self._is_new and not any(self.folder.iterdir()):
            self.folder.rmdir()

    @property
    def next_folder(self) -> Path:
        """Where the next part's other files go, before ``add``."""
        return self._staging / f"copy-{len(self.parts) + 1}"

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        kind, folder, number = self._kind, self.next_folder, len(self.parts) + 1
        with explain_write_errors(self.folder):
            plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
            with atomic_replacement(folder / kind.tensors) as draft:
                save_file(plain, draft, metadata={"format": "pt"})
            files = {name: file_digest(folder / name) for name in _files_in(folder)}
            fields = {"round": self._round, "copy": number, "copies": self._copies, "files": files}
            manifest = {"format": kind.format, "version": VERSION, **fields}
            write_atomically(folder / MANIFEST, f"{json.dumps(manifest, indent=2)}\n".encode())
            # safetensors makes its files private, and the other side is often another account.
            shutil.copymode(folder / MANIFEST, folder / kind.tensors)
        self.parts.append(
            MessagePart(kind, self.folder / folder.name, self._round, number, self._copies, files)
        )

    def send(self) -> None:
        with explain_write_errors(self.folder):
            for folder in self._earlier():
                folder.rename(self._staging / f"earlier-{folder.name}")
            for part in self.parts:
                (self._staging / part.folder.name).rename(part.folder)

    def _remove_unsent(self) -> None:
        """A killed writer leaves parts that know the data, where no purge would look."""
        for staging in self.folder.glob(f".{'[0-9a-f]' * 8}.partial"):
            is_folder = staging.is_dir() and not staging.is_symlink()
            if is_folder and all(_STAGED.fullmatch(path.name) for path in staging.iterdir()):
                shutil.rmtree(staging)

    def _earlier(self) -> list[Path]:
        folders = _part_folders(self.folder)
        for folder in folders:
            if not _is_replaceable(self._kind, folder):
                raise UnlearnError(
                    f"{folder} is in the way, and is not just an earlier {self._kind.noun} as "
                    "this library wrote it. Name another folder, or move that one."
                )
        return folders


def _is_replaceable(kind: Kind, folder: Path) -> bool:
    if folder.is_symlink() or not folder.is_dir():
        return False
    names = set(_files_in(folder)) - {MANIFEST}
    if kind is UPDATE:
        return names <= {kind.tensors}
    # A copy is a model folder, into which somebody may have saved weights of their own.
    try:
        files = _read_part(kind, folder).files if names else {}
    except UnlearnError:
        return False
    return all(files.get(name) == file_digest(folder / name) for name in names)


def _files_in(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if not p.is_dir())


def _part_folders(folder: Path) -> list[Path]:
    paths = folder.iterdir() if folder.is_dir() else ()
    numbered = {int(match[1]): path for path in paths if (match := _PART.fullmatch(path.name))}
    return [numbered[number] for number in sorted(numbered)]


def _read_part(kind: Kind, folder: Path) -> MessagePart:
    fields = _read_json(kind, folder, MANIFEST)
    if fields.get("format") != kind.format:
        found = repr(fields.get("format"))[:80]
        raise _refusal(kind, folder, f"its format is {found}, not {kind.format!r}")
    if type(fields.get("version")) is not int or fields["version"] != VERSION:
        raise UnlearnError(
            f"The {kind.noun} in {folder} has format version {repr(fields.get('version'))[:80]}, "
            f"and this lightning-unlearn reads version {VERSION}. Use one release on both sides."
        )
    round, copy, copies, files = (fields.get(key) for key in ("round", "copy", "copies", "files"))
    if not (
        isinstance(round, str)
        and _ROUND.fullmatch(round)
        and type(copy) is int
        and type(copies) is int
        and max(copy, 2) <= copies < 10**6
        and isinstance(files, dict)
        and kind.tensors in files
        and all(map(_FILE_NAME.fullmatch, files))
    ):
        raise _refusal(kind, folder, f"a field of {MANIFEST} is missing or makes no sense")
    if folder.name != f"copy-{copy}":
        raise _refusal(kind, folder, f"it belongs in a folder named copy-{copy}")
    return MessagePart(kind, folder, round, copy, copies, files)


def _read_json(kind: Kind, folder: Path, name: str) -> dict[str, Any]:
    path = _plain_file(kind, folder, name)
    try:
        if path.stat().st_size > _LARGEST_JSON:
            raise ValueError("it is larger than 1 MiB")
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise ValueError("it holds no object")
    except (ValueError, RecursionError) as error:
        raise _refusal(kind, folder, f"{name} is truncated, or is not JSON ({error})") from error
    return fields


def _plain_file(kind: Kind, folder: Path, name: str) -> Path:
    path = folder / name
    # An unpacked archive may hold links to the reader's own files, and pipes that never end.
    if any(step.is_symlink() for step in (folder, path.parent, path)):
        raise _refusal(kind, folder, f"{name} is behind a link, which is not followed")
    if not path.is_file():
        raise _refusal(kind, folder, f"{name} is missing")
    if not os.access(path, os.R_OK):
        raise _refusal(kind, folder, f"this process may not read {name}")
    return path


def _refusal(kind: Kind, folder: Path, cause: str) -> UnlearnError:
    return UnlearnError(f"The {kind.noun} in {folder} is refused: {cause}. {kind.mend}.")
