"""What a request does about copies that are not on this machine's disks."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.requests.copies.files import cause_of
from lightning_unlearn.requests.copies.mlflow_runs import as_url, client_for, remote_file
from lightning_unlearn.requests.copies.mlflow_search import MLflowSearch, RegisteredVersion
from lightning_unlearn.store import Erased, Leftover, Store
from lightning_unlearn.store.remote_copies import RemoteCopy


def is_purgeable(leftover: Leftover) -> bool:
    """Whether a remote purge has recorded bytes to know it by."""
    is_version = isinstance(leftover, RegisteredVersion) and bool(leftover.files)
    return is_version or isinstance(leftover, RemoteCopy)


def logger_notes(store: Store, erased: Erased, name: str) -> list[str]:
    """For the loggers that upload checkpoints to a place that the library cannot search."""
    records = store.artifacts.located()
    loggers = [(a, at["logger"]) for a, at in records if "logger" in at and "mlflow" not in at]
    _, due = store.artifacts.tainted([artifact for artifact, _ in loggers], erased, [name])
    return [
        f"{logger} was set to upload checkpoints of a model that saw the samples, so it holds "
        "copies that are not listed and that no purge reaches. Delete them there."
        for logger in sorted({logger for artifact, logger in loggers if artifact.id in due})
    ]


@dataclass
class RemoteCopies:
    """Those of the models called ``names`` that saw ``erased``.

    A storage that fails never fails the request. Its copies stay listed, and a note says why.
    """

    store: Store
    erased: Erased
    names: Collection[str]
    notes: list[str] = field(default_factory=list)

    def search_mlflow(self) -> list[Leftover]:
        """What MLflow has beyond the recorded uploads. A run that cannot be asked is listed."""
        records = self.store.artifacts.located()
        if not any("mlflow" in location for _, location in records):
            return []
        _, due = self.store.artifacts.tainted([a for a, _ in records], self.erased, self.names)
        servers: dict[str, dict[str, int]] = {}
        for artifact, location in records:
            if artifact.id in due and "mlflow" in location:
                servers.setdefault(location["mlflow"], {})[location["run"]] = artifact.id
        found: list[Leftover] = []
        for address, runs in servers.items():
            try:
                search = MLflowSearch(client_for(address), records, due)
                for run in list(search.runs.values()):
                    found += search.in_run(run)
                found += search.versions()
                if search.lost:
                    self._note(
                        f"MLflow at {address} no longer has the run {some(search.lost)}, so files "
                        "that were added to it by hand cannot be listed."
                    )
            except Exception as error:
                found += [Leftover(f"runs:/{run}", None, number) for run, number in runs.items()]
                self._note(
                    f"MLflow at {address} could not be searched ({cause_of(error)}), so it may "
                    "have models and registered versions that are not listed. Make it reachable, "
                    "with any credentials in the environment, and repeat the request."
                )
        return found

    def has_work(self, found: Sequence[Leftover]) -> bool:
        return any(map(is_purgeable, found))

    def purge(self, found: Sequence[Leftover]) -> tuple[list[Leftover], list[Leftover]]:
        """Returns what it deleted, and what turned out to be gone or clean."""
        deleted: list[Leftover] = []
        cleared: list[Leftover] = []
        # The URLs whose bytes would be lost or unaccounted for if their version were deleted.
        kept = {
            as_url(str(left.path)) if isinstance(left.path, Path) else left.path
            for left in found
            if left.digest is None
        }
        unseen = []
        for copy in (left for left in found if isinstance(left, RemoteCopy)):
            url = str(copy.path)
            with self._noting_failure(copy):
                outcome = _purge_file(copy)
                (deleted if outcome.deleted else cleared).append(copy)
                kept -= set() if outcome.others_remain else {url}
                unseen += [url] if outcome.versions_unseen else []
        gone = [left for left in (*deleted, *cleared) if isinstance(left, RemoteCopy)]
        self.store.artifacts.mark_gone({number for copy in gone for number in copy.records})
        for left in found:
            if isinstance(left, RegisteredVersion) and left.files and kept.isdisjoint(left.files):
                with self._noting_failure(left):
                    left.client.delete_model_version(left.name, left.version)
                    deleted.append(left)
        if unseen:
            self._note(
                f"The storage of {some(unseen)} may keep deleted files as old versions or in a "
                "bin, where a purge cannot look. If it does, remove them there."
            )
        return deleted, cleared

    @contextmanager
    def _noting_failure(self, leftover: Leftover) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(
                f"{leftover.path} was not purged ({cause_of(error)}). Check the storage and your "
                "right to read, list and delete there, and repeat the request, or delete it "
                "yourself."
            )

    def _note(self, text: str) -> None:
        self.notes.append(text)
        warn(text)


@dataclass
class _Outcome:
    deleted: bool
    others_remain: bool
    versions_unseen: bool


def _purge_file(copy: RemoteCopy) -> _Outcome:
    """Delete each version that has tainted bytes. Raises unless all that remain are clean."""
    file, known = remote_file(copy.location), copy.known
    digests = {
        version: file.digest(version) if size in known.sizes else None
        for version, size in file.sizes().items()
    }
    tainted = [version for version, digest in digests.items() if digest in known.tainted]
    for version in tainted:
        file.delete(version)
    if tainted and not file.sizes().keys().isdisjoint(tainted):
        raise UnlearnError("it is still there after the delete")
    if not known.tainted.union(known.spared).issuperset(digests.values()):
        raise UnlearnError("it, or an old version of it, has bytes that are not the recorded ones")
    if not digests and file.service != copy.location.get("service", file.service):
        raise UnlearnError("it was saved through another endpoint or with other credentials")
    return _Outcome(bool(tainted), len(digests) > len(tainted), file.hides_versions)
