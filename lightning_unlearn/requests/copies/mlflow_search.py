"""Asking MLflow what was made from a tainted run after its fit: files, models and versions."""

import posixpath
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lightning_unlearn.requests.copies.mlflow_runs import (
    WEIGHT_FILES,
    MLflowRun,
    as_url,
    tracking_address,
)
from lightning_unlearn.store import Leftover
from lightning_unlearn.store.records import Artifact
from lightning_unlearn.store.remote_copies import KnownBytes, Location, RemoteCopy


@dataclass(frozen=True, kw_only=True)
class RegisteredVersion(Leftover):
    """A version in MLflow's registry.

    Attributes:
        files: The URLs of the tainted files at its source. A remote purge deletes the version once
            they are gone, and never one that has none.
    """

    name: str
    version: str
    client: Any = field(compare=False)
    files: frozenset[str] = frozenset()


class MLflowSearch:
    """One tracking server's copies of the ``due`` artifacts. It only reads."""

    def __init__(
        self, client: Any, records: list[tuple[Artifact, Location]], due: Collection[int]
    ) -> None:
        self.client, address = client, tracking_address(client.tracking_uri)
        self._known = KnownBytes.among(records, due)
        self._recorded = {
            location["run"]: MLflowRun(self.client, location["run"])
            for artifact, location in records
            if artifact.id in due and location.get("mlflow") == address
        }
        self.runs = {name: run for name, run in self._recorded.items() if run.exists()}
        self.lost = sorted(self._recorded.keys() - self.runs.keys())
        self._owners = {place.get("run"): a.id for a, place in records if a.id in due}
        # Of each recorded file, by URL: its tainted artifact, or None if it was last saved clean.
        self._files: dict[str, int | None] = {
            place.get("remote") or as_url(place["path"]): a.id if a.id in due else None
            for a, place in records
            if "logger" not in place
        }
        self._unknown: set[str] = set()

    def in_run(self, run: MLflowRun) -> list[Leftover]:
        """Weights that reached the run unrecorded. One with recorded bytes can still be purged."""
        found: list[Leftover] = []
        owner, known = self._owners[run.id], self._known
        for path, size in run.files():
            location = run.location_of(path)
            is_suspect = size in known.sizes or path.endswith(WEIGHT_FILES)
            if is_suspect and location["remote"] not in self._files:
                url = location["remote"]
                if size in known.sizes:
                    found.append(RemoteCopy(url, None, owner, known=known, location=location))
                else:
                    found.append(Leftover(url, None, owner))
                    self._unknown.add(url)
                self._files[url] = owner
        # From version 3, ``log_model`` keeps its files outside the run.
        if search := getattr(self.client, "search_logged_models", None):
            of_run = partial(search, [run.info.experiment_id], f"source_run_id = '{run.id}'")
            found += [Leftover(f"models:/{m.model_id}", None, owner) for m in _all_pages(of_run)]
        return found

    def versions(self) -> Iterator[RegisteredVersion]:
        """Those that point to a tainted file, or name a tainted run and point to no known file."""
        for version in _all_pages(self.client.search_model_versions):
            source = self._source_of(version)
            inside = {u: n for u, n in self._files.items() if f"{u}/".startswith(f"{source}/")}
            tainted = {url: number for url, number in inside.items() if number}
            if not (tainted or (version.run_id in self._recorded and not inside)):
                continue
            # A source that is a whole run or bucket may be meant for some other file in it.
            is_narrow = any(source in (url, posixpath.dirname(url)) for url in inside) or any(
                source.startswith(f"{run.url_of('')}/") for run in self.runs.values()
            )
            is_recorded = tainted == inside and self._unknown.isdisjoint(inside)
            yield RegisteredVersion(
                f"models:/{version.name}/{version.version}",
                None,
                max(tainted.values(), default=self._owners.get(version.run_id)),
                name=version.name,
                version=str(version.version),
                client=self.client,
                files=frozenset(tainted if is_narrow and is_recorded else ()),
            )

    def _source_of(self, version: Any) -> str:
        source = version.source or ""
        if source.startswith("models:/") and version.run_id in self.runs:
            # A copy of another version, or a logged model.
            source = self.client.get_model_version_download_uri(version.name, version.version)
        run, _, path = source.removeprefix("runs:/").partition("/")
        if source.startswith("runs:/") and run in self.runs:
            return self.runs[run].url_of(path)
        return as_url(source) if source else "unknown:"


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    page = search()
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page
