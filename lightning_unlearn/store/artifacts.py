"""Users' own files that hold a model's influence, such as checkpoints and exports."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from lightning_unlearn.store.erasures import Erased
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.records import Artifact, Model, Run


@dataclass(frozen=True)
class Leftover:
    """A file that still holds erased data or its influence.

    A purge deletes it only if its SHA-256 is still ``digest``. Without one it is only listed.
    """

    path: Path
    digest: str | None
    artifact: int | None = None

    def delete(self) -> bool:
        try:
            if self.digest is None or file_digest(self.path) != self.digest:
                return False
            self.path.unlink()
        except OSError:
            return False
        return True


class Artifacts:
    def __init__(self, journal: Journal, lineage: Lineage) -> None:
        self._journal, self._lineage = journal, lineage

    def add(self, path: str | os.PathLike[str], model: Model, run: Run | None = None) -> None:
        """Record a file that was just written. With ``run``, only that run's samples taint it."""
        if "://" in str(path):
            location: dict[str, object] = {"remote": str(path)}
        else:
            path = Path(path).resolve()
            location = {"path": str(path), "digest": file_digest(path), "size": path.stat().st_size}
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
        found: dict[Path, Leftover] = {}
        folders = _Folders()
        for artifact in self._journal.records.artifacts.values():
            model = self._lineage.model(artifact.model)
            if artifact.purged or (model.live and model.name not in names):
                continue
            if self._is_tainted(artifact, model, erased):
                found |= {left.path: left for left in self._locate(artifact, folders)}
        return sorted(found.values(), key=lambda leftover: leftover.path)

    def purge(self, leftovers: list[Leftover]) -> list[Leftover]:
        """Delete what can be deleted, and return that."""
        deleted = [leftover for leftover in leftovers if leftover.delete()]
        remaining = {leftover.artifact for leftover in set(leftovers) - set(deleted)}
        with self._journal.transaction():
            for number in sorted({left.artifact for left in deleted if left.artifact} - remaining):
                self._journal.append("artifact.purged", artifact=number)
        return deleted

    def _is_tainted(self, artifact: Artifact, model: Model, erased: Erased) -> bool:
        if artifact.run is None:
            return bool(len(self._lineage.tainted(model, erased)))
        run = self._journal.records.runs[artifact.run]
        own = self._lineage.held_by_run(run, erased)
        return bool(len(own) or len(self._lineage.inherited(model, erased, "approximate")))

    def _locate(self, artifact: Artifact, folders: "_Folders") -> list[Leftover]:
        location = self._journal.private(artifact.location)
        if "remote" in location:
            return [Leftover(Path(location["remote"]), None, artifact.id)]
        moved = Path(os.path.normpath(self._journal.folder / location.get("relative", "")))
        folder = moved.parent if moved.parent.is_dir() else Path(location["path"]).parent
        paths = folders.matches(folder, location["size"], location["digest"])
        return [Leftover(path, location["digest"], artifact.id) for path in paths]


class _Folders:
    """Finds files by content, listing each folder and hashing each file once."""

    def __init__(self) -> None:
        self._by_size: dict[Path, dict[int, list[Path]]] = {}
        self._digests: dict[Path, str] = {}

    def matches(self, folder: Path, size: int, digest: str) -> list[Path]:
        if folder not in self._by_size:
            self._by_size[folder] = {}
            for path in folder.iterdir() if folder.is_dir() else ():
                if path.is_file() and not path.is_symlink():
                    self._by_size[folder].setdefault(path.stat().st_size, []).append(path)
        candidates = self._by_size[folder].get(size, [])
        for path in candidates:
            if path not in self._digests:
                self._digests[path] = file_digest(path)
        return [path for path in candidates if self._digests[path] == digest]
