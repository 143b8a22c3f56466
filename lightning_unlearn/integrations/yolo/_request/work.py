"""One request for images: new versions, new weights and leftovers, served by the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from lightning_unlearn.errors import UnlearnError, counted, require, some
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.lookalikes import forget_appearances, lookalikes
from lightning_unlearn.integrations.yolo._datasets.queries import Found, find, forget_names
from lightning_unlearn.integrations.yolo._datasets.versions import (
    Version,
    images_in,
    needs_successor,
)
from lightning_unlearn.integrations.yolo._request.data_leftovers import DataLeftovers
from lightning_unlearn.integrations.yolo._request.notes import request_notes
from lightning_unlearn.integrations.yolo._request.options import RerunOptions
from lightning_unlearn.integrations.yolo._request.plan import Planner
from lightning_unlearn.integrations.yolo._request.result import YOLOResult
from lightning_unlearn.integrations.yolo._request.run_leftovers import run_leftovers
from lightning_unlearn.integrations.yolo._request.update import YOLOUpdate
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe, file_role, yolo_models
from lightning_unlearn.requests import LifeCycle
from lightning_unlearn.requests.driver import Erasure, Work, serve
from lightning_unlearn.store import Erased, Leftover
from lightning_unlearn.store.registry import UNKNOWN


def unlearn_images(intake: Intake, erasure: Erasure, options: RerunOptions) -> YOLOResult:
    """``erasure.ids`` are the images as the user named them; the driver gets their hashes."""
    catalog, store = intake.catalog, intake.catalog.store
    pool = catalog.pool()
    found = find(catalog, pool, erasure.ids, erasure.subjects)
    numbers = store.registry.numbers("sample", found.named.values())
    strangers = [query for query, n in zip(found.named, numbers, strict=True) if n == UNKNOWN]
    refused = [*strangers, *found.unmatched] if erasure.unknown == "raise" else []
    if refused:
        similar = [match.path for match in lookalikes(catalog, pool, found, keep=False)]
        hint = f" Images that look alike: {some(similar)}." if similar else ""
        raise UnlearnError(
            f"No version holds {some(refused)}, so nothing was erased.{hint} Check the names, or "
            "pass unknown='record' to go on and bar those images from future training."
        )
    work = YOLOWork(intake, found, options)
    served = serve(store, replace(erasure, ids=found.ids, subjects=found.subjects), work)
    result = YOLOResult(**vars(served))
    if erasure.purge and not erasure.dry_run:
        work.forget_purged(result)
    work.describe(result, dry_run=erasure.dry_run)
    return result


class YOLOWork(Work):
    def __init__(self, intake: Intake, found: Found, options: RerunOptions) -> None:
        self._intake, self._found, self._options = intake, found, options
        self._catalog, self._store = intake.catalog, intake.catalog.store

    @contextmanager
    def planned(self, cycle: LifeCycle) -> Iterator[list[YOLOUpdate]]:
        catalog, found, pool = self._catalog, self._found, self._catalog.pool()
        self._plan = plan = Planner(catalog, pool, cycle, found.hashes, self._options).plan()
        self._lookalikes = lookalikes(catalog, pool, found, keep=not cycle.dry_run)
        if plan.models and not cycle.dry_run:
            # Before the request is recorded, so that it is not left half done.
            require("ultralytics", extra="yolo", purpose="Training a YOLO model")
        yield [YOLOUpdate(self._intake, plan, self._options, model) for model in plan.models]
        if not cycle.dry_run:
            # The first retraining has cut them, if there was one.
            plan.successors()
            with pool.locked():
                pool.sweep()
            self._release_tainted_starts(cycle.own)

    def leftovers(self, cycle: LifeCycle) -> list[Leftover]:
        catalog, store, pool = self._catalog, self._store, self._catalog.pool()
        search = DataLeftovers(catalog, pool, self._found)
        self._in_data, self._lost_sources = search.find(), search.lost_sources()
        # The driver lists only the files of the models that this very call served.
        recorded = store.artifacts.leftovers(cycle.own, {m.name for m in yolo_models(store)})
        names = {part.names[row] or "" for part, row in pool.holding(self._found.hashes)} - {""}
        # The last entry for a path wins, and a file saved again is still known by its tensors.
        return [*self._in_data, *recorded, *run_leftovers(catalog, cycle.own, names)]

    def forget_purged(self, result: YOLOResult) -> None:
        """The names are needed for as long as a file that only they lead to is left."""
        deletable = {leftover.path for leftover in self._in_data if leftover.digest}
        if deletable.isdisjoint(result.leftovers):
            with self._store.serving():
                forget_appearances(self._catalog, self._found.hashes)
                forget_names(self._catalog, self._found)

    def describe(self, result: YOLOResult, *, dry_run: bool) -> None:
        """Fill in what the driver does not know of."""
        found, plan = self._found, self._plan
        queries = {image: query for query, image in found.named.items()}
        result.unknown = [*(queries.get(name, name) for name in result.unknown), *found.unmatched]
        result.lookalikes = self._lookalikes
        if self._lost_sources:
            result.notes.append(
                f"{counted(self._lost_sources, 'source dataset')} that held the images could not "
                "be searched, having been moved or deleted. To search a new place, call "
                "project.version(data, drop_erased=True), then repeat the request."
            )
        result.notes += request_notes(self._store, result, found, self._lookalikes)
        self._add_published_models(result)
        if dry_run:
            result.versions = dict.fromkeys(version.name for version in plan.versions)
            result.models |= dict.fromkeys(model.label for model in plan.models)
        else:
            result.versions = dict(plan.successors())
            result.version = self._clean_version()

    def _release_tainted_starts(self, erased: Erased) -> None:
        """The store's copy of a tainted parent's weights is of no use to any rebuild."""
        store, lineage = self._store, self._store.lineage
        for model in (model for model in yolo_models(store) if model.files):
            for role, weights in YOLORecipe.of(store, model).weights.items():
                held = (lineage.held(lineage.model(number), erased) for number in weights.parents)
                if file_role(role) in model.files and any(map(len, held)):
                    store.recording.set_files(model, {file_role(role): None})

    def _clean_version(self) -> Version | None:
        """The newest version of a dataset that held the images, which a repeat also finds."""
        catalog, pool = self._catalog, self._catalog.pool()
        version = next(reversed(self._plan.successors().values()), None)
        if version is None:
            everything = catalog.all()
            held = {
                catalog.origin(v) for v in everything if any(images_in(v, pool, self._found.hashes))
            }
            clean = [v for v in everything if not needs_successor(v, pool, self._plan.gone)]
            version = next((v for v in reversed(clean) if catalog.origin(v) in held), None)
        if version:
            _ = version.folder
        return version

    def _add_published_models(self, result: YOLOResult) -> None:
        """Also those that an earlier, interrupted call of this request published."""
        store, result.metrics = self._store, {}
        for service in store.records.requests[result.request].services if result.request else ():
            if service["published"]:
                model = store.lineage.latest(store.lineage.model(service["model"]))
                weights = YOLORecipe.of(store, model).checkpoint()
                result.models[service["name"]] = weights
                result.metrics[service["name"]] = service["metrics"]
                if exports := sorted(p for p in weights.parent.glob("*") if p.suffix != ".pt"):
                    result.exports[service["name"]] = exports
