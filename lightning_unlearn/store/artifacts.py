"""Users' own files that hold a model's influence, such as checkpoints and exports."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_unlearn.store.erasures import Claims, Erased
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.leftovers import Leftover
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.numbers import Numbers, union
from lightning_unlearn.store.other_machines import on_other_machines, with_machine
from lightning_unlearn.store.records import Artifact, Model, RunRecord
from lightning_unlearn.store.remote_copies import Location, remote_copies
from lightning_unlearn.store.urls import is_url, without_credentials

# After save_pretrained, the first release recorded every file in the folder that had such a name.
_ONCE_RECORDED = re.compile(r"(model|pytorch_model|adapter_model).*\.(safetensors|bin)", re.DOTALL)
_SAVED_BY_TRANSFORMERS = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin"
    r"|adapter_model\.(safetensors|bin)"
)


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


def describe_file(path: str | os.PathLike[str], *, is_written: bool = True) -> Location:
    """A URL is not read, and neither is a file that is yet to be written. Both are only listed."""
    if is_url(path):
        return {"remote": without_credentials(os.fspath(path))}
    path = Path(os.fspath(path).removeprefix("file://")).resolve()
    digest, size = (file_digest(path), path.stat().st_size) if is_written else (None, None)
    return {"path": str(path), "digest": digest, "size": size, "certain": True}


class Artifacts:
    def __init__(self, journal: Journal, lineage: Lineage) -> None:
        self._journal, self._lineage = journal, lineage
        self._locations: dict[str, Location] = {}

    def add(self, path: str | os.PathLike[str], model: Model, run: RunRecord | None = None) -> None:
        """Record a file that was just written. With ``run``, only that run's samples taint it."""
        self.add_location(describe_file(path), model.id, run.id if run else None)

    def add_location(self, location: Location, model: int, run: int | None = None) -> None:
        if "path" in location and self._journal.url:
            location = with_machine(location)
        elif "path" in location and Path(location["path"]).drive == self._journal.folder.drive:
            # Lets a project be moved as a whole.
            relative = os.path.relpath(location["path"], self._journal.folder)
            location = location | {"relative": relative}
        with self._journal.transaction():
            self._journal.append(
                "artifact.added",
                id=len(self._journal.records.artifacts) + 1,
                model=model,
                run=run,
                location=self._journal.put_private(location),
            )

    def located(self) -> list[tuple[Artifact, Location]]:
        """Every artifact with its location, oldest first."""
        artifacts = self._journal.records.artifacts.values()
        for blob in {artifact.location for artifact in artifacts} - self._locations.keys():
            self._locations[blob] = self._journal.private(blob)
        return [(artifact, self._locations[artifact.location]) for artifact in artifacts]

    def tainted(
        self, artifacts: Collection[Artifact], erased: Erased, names: Collection[str]
    ) -> tuple[set[int], set[int]]:
        """The numbers of those that saw erased samples, and of those among them that are due.

        A live model under another name than ``names`` keeps its files until it is served itself.
        """
        owners = {(artifact.model, artifact.run) for artifact in artifacts}
        exposed = {owner for owner in owners if self._is_tainted(*owner, erased)}
        in_service = {model.id for model in self._lineage.live() if model.name not in names}
        tainted = {a.id for a in artifacts if (a.model, a.run) in exposed}
        return tainted, {a.id for a in artifacts if a.id in tainted and a.model not in in_service}

    def leftovers(self, erased: Erased, names: Collection[str]) -> list[Leftover]:
        """The tainted files that are due, and their copies in the same folders."""
        tainted, due = self.tainted(self._journal.records.artifacts.values(), erased, names)
        if not due:
            return []
        records = self.located()
        files = [self._locate(*record) for record in records if "path" in record[1]]
        found: list[Leftover] = list(remote_copies(records, due))
        found += on_other_machines(self._journal.home, records, due)
        folders = _Folders()
        found += _rewritten(files, due, folders)
        found += self._copies(files, due, tainted, folders)
        by_path = {leftover.path: leftover for leftover in found}
        doubtful = {f.path for f in files if not f.certain} - {f.path for f in files if f.certain}
        by_path |= {path: replace(by_path[path], digest=None) for path in doubtful & by_path.keys()}
        return sorted(by_path.values(), key=lambda leftover: Path(leftover.path))

    def paths(self) -> Iterator[Path | str]:
        """Where each recorded file is, or was."""
        for artifact, location in self.located():
            if "logger" not in location:
                yield location.get("remote") or self._locate(artifact, location).path

    def purge(self, leftovers: list[Leftover]) -> list[Leftover]:
        """Delete what can be deleted, and return that."""
        deleted = [leftover for leftover in leftovers if leftover.delete()]
        remaining = {leftover.artifact for leftover in set(leftovers) - set(deleted)}
        self.mark_gone({n for left in deleted if (n := left.artifact) and n not in remaining})
        return deleted

    def mark_gone(self, numbers: Collection[int]) -> None:
        with self._journal.transaction():
            for number in sorted(numbers):
                if not self._journal.records.artifacts[number].purged:
                    self._journal.append("artifact.purged", artifact=number)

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

    def _locate(self, artifact: Artifact, location: Location) -> _File:
        path = written = Path(location["path"])
        if "relative" in location and not self._journal.url:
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
