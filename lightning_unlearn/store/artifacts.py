"""Users' own files that hold a model's influence, such as checkpoints and exports."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from lightning_unlearn.store.erasures import Claims, Erased
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.numbers import Numbers, union
from lightning_unlearn.store.records import Artifact, Model, RunRecord

# After save_pretrained, the first release recorded every file in the folder that had such a name.
_ONCE_RECORDED = re.compile(r"(model|pytorch_model|adapter_model).*\.(safetensors|bin)", re.DOTALL)
_SAVED_BY_TRANSFORMERS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin"
    r"|adapter_model\.(safetensors|bin)"
)


@dataclass(frozen=True)
class Leftover:
    """A file that still holds erased data or its influence.

    A purge deletes it only if its SHA-256 is still ``digest``. Without one it is only listed.
    The ``path`` of a remote file is its URL, as text.
    """

    path: Path | str
    digest: str | None
    artifact: int | None = None

    def delete(self) -> bool:
        """Delete the file if its bytes are the recorded ones.

        Returns:
            Whether it was deleted.
        """
        try:
            if self.digest is None or file_digest(Path(self.path)) != self.digest:
                return False
            os.unlink(self.path)
        except OSError:
            return False
        return True


@dataclass(frozen=True)
class _File:
    """A local artifact. ``path`` differs from ``written`` once the store has moved.

    One that is not ``certain`` may be some other file of the user's, and is only ever listed.
    """

    artifact: Artifact
    path: Path
    written: Path
    size: int
    digest: str
    certain: bool


class Artifacts:
    def __init__(self, journal: Journal, lineage: Lineage) -> None:
        self._journal, self._lineage = journal, lineage

    def add(self, path: str | os.PathLike[str], model: Model, run: RunRecord | None = None) -> None:
        """Record a file that was just written. With ``run``, only that run's samples taint it."""
        path = os.fspath(path).removeprefix("file://")
        if "://" in path:
            location: dict[str, object] = {"remote": path}
        else:
            path = Path(path).resolve()
            location = {"path": str(path), "digest": file_digest(path), "size": path.stat().st_size}
            location["certain"] = True
            if path.drive == self._journal.folder.drive:
                # Lets a project be moved as a whole.
                location["relative"] = os.path.relpath(path, self._journal.folder)
        with self._journal.transaction():
            self._journal.append(
                "artifact.added",
                id=len(self._journal.records.artifacts) + 1,
                model=model.id,
                run=run.id if run else None,
                location=self._journal.put_private(location),
            )

    def leftovers(self, erased: Erased, names: Collection[str]) -> list[Leftover]:
        """The tainted files, and their copies in the same folders.

        A live model under another name than ``names`` keeps its files until it is served itself.
        """
        artifacts = self._journal.records.artifacts.values()
        owners = {(artifact.model, artifact.run) for artifact in artifacts}
        exposed = {owner for owner in owners if self._is_tainted(*owner, erased)}
        in_service = {model.id for model in self._lineage.live() if model.name not in names}
        tainted = {a.id for a in artifacts if (a.model, a.run) in exposed}
        due = {a.id for a in artifacts if a.id in tainted and a.model not in in_service}
        if not due:
            return []
        files, found = [], []
        for artifact in artifacts:
            location = self._journal.private(artifact.location)
            if "remote" not in location:
                files.append(self._locate(artifact, location))
            elif artifact.id in due:
                found.append(Leftover(location["remote"], None, artifact.id))
        folders = _Folders()
        found += _rewritten(files, due, folders)
        found += self._copies(files, due, tainted, folders)
        by_path = {leftover.path: leftover for leftover in found}
        doubtful = {f.path for f in files if not f.certain} - {f.path for f in files if f.certain}
        by_path |= {path: replace(by_path[path], digest=None) for path in doubtful & by_path.keys()}
        return sorted(by_path.values(), key=lambda leftover: Path(leftover.path))

    def paths(self) -> Iterator[Path | str]:
        """Where each recorded file is, or was."""
        for artifact in self._journal.records.artifacts.values():
            location = self._journal.private(artifact.location)
            yield location.get("remote") or self._locate(artifact, location).path

    def purge(self, leftovers: list[Leftover]) -> list[Leftover]:
        """Delete what can be deleted, and return that."""
        deleted = [leftover for leftover in leftovers if leftover.delete()]
        remaining = {leftover.artifact for leftover in set(leftovers) - set(deleted)}
        with self._journal.transaction():
            for number in sorted({left.artifact for left in deleted if left.artifact} - remaining):
                if not self._journal.records.artifacts[number].purged:
                    self._journal.append("artifact.purged", artifact=number)
        return deleted

    def held_in(self, leftover: Leftover, claims: Claims) -> set[int]:
        """The requests whose samples taint a recorded file."""
        assert leftover.artifact is not None
        artifact = self._journal.records.artifacts[leftover.artifact]
        if self._lineage.gap(self._lineage.model(artifact.model)):
            return {request.id for request in claims.records}
        return claims.on(self._held(artifact.model, artifact.run, claims.erased))

    def _is_tainted(self, number: int, run: int | None, erased: Erased) -> bool:
        model = self._lineage.model(number)
        if model.state == "replaced" and self._lineage.gap(model):
            # Any sample may have reached it, and it is out of service.
            return True
        return bool(len(self._held(number, run, erased)))

    def _held(self, number: int, run: int | None, erased: Erased) -> Numbers:
        model = self._lineage.model(number)
        if run is None:
            return self._lineage.tainted(model, erased)
        own = self._lineage.held_by_run(self._journal.records.runs[run], erased)
        return union([own, self._lineage.inherited(model, erased, "approximate")])

    def _locate(self, artifact: Artifact, location: dict[str, Any]) -> _File:
        path = written = Path(location["path"])
        if "relative" in location:
            moved = Path(os.path.normpath(self._journal.folder / location["relative"]))
            path = moved if os.path.isdir(moved.parent) else written
        is_stray = _ONCE_RECORDED.fullmatch(path.name) and not (
            _SAVED_BY_TRANSFORMERS.fullmatch(path.name)
            or self._lineage.model(artifact.model).kind == "yolo"
        )
        certain = location.get("certain", not is_stray)
        return _File(artifact, path, written, location["size"], location["digest"], certain)

    def _copies(
        self, files: list[_File], due: set[int], tainted: set[int], folders: "_Folders"
    ) -> Iterator[Leftover]:
        """The files that have the very bytes of a tainted one."""

        def content(file: _File) -> tuple[str, int]:
            return file.digest, self._lineage.latest(self._lineage.model(file.artifact.model)).id

        # Bytes that a clean version saved as well, such as frozen layers, may be part of it.
        shared = {content(file) for file in files if file.artifact.id not in tainted}
        for file in (file for file in files if file.artifact.id in due):
            digest = file.digest if file.certain and content(file) not in shared else None
            if file.written.parent != file.path.parent:
                # They may belong to the project that this one is a copy of.
                for path in folders.matches(file.written.parent, file):
                    yield Leftover(path, None)
            for path in folders.matches(file.path.parent, file):
                yield Leftover(path, digest, file.artifact.id)


def _rewritten(files: list[_File], due: set[int], folders: "_Folders") -> Iterator[Leftover]:
    """Other bytes where a tainted file was last saved: pruning or converting it keeps the data."""
    last = {file.path: file.digest for file in files}
    sizes = {file.size for file in files}
    spared = {file.digest for file in files} - {f.digest for f in files if f.artifact.id in due}
    for file in files:
        artifact, path = file.artifact, file.path
        if artifact.id in due and not artifact.purged and last[path] == file.digest:
            size = os.path.getsize(path) if os.path.isfile(path) else None
            if size is not None and not (size in sizes and folders.digest(path) in spared):
                # If its bytes are known after all, the search for copies replaces this.
                yield Leftover(path, None, artifact.id)


class _Folders:
    """Finds files by content, listing each folder and hashing each file once."""

    def __init__(self) -> None:
        self._by_size: dict[Path, dict[int, list[Path]]] = {}
        self._digests: dict[Path, str | None] = {}

    def matches(self, folder: Path, file: _File) -> list[Path]:
        if folder not in self._by_size:
            self._by_size[folder] = {}
            with suppress(OSError):
                for path in folder.iterdir():
                    if os.path.isfile(path) and not path.is_symlink():
                        self._by_size[folder].setdefault(path.stat().st_size, []).append(path)
        candidates = self._by_size[folder].get(file.size, [])
        return [path for path in candidates if self.digest(path) == file.digest]

    def digest(self, path: Path) -> str | None:
        """None if the file cannot be read."""
        if path not in self._digests:
            self._digests[path] = None
            with suppress(OSError):
                self._digests[path] = file_digest(path)
        return self._digests[path]
