"""One request for images: new versions, new weights and leftovers, served by the driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from lightning_unlearn.errors import UnlearnError, counted, require, some
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.lookalikes import forget_appearances, lookalikes
from lightning_unlearn.integrations.yolo._datasets.queries import (
    Found,
    Images,
    find_photographs,
    forget_names,
    hashes_of,
)
from lightning_unlearn.integrations.yolo._datasets.queued import queued_photographs
from lightning_unlearn.integrations.yolo._datasets.versions import (
    Version,
    images_in,
    needs_successor,
)
from lightning_unlearn.integrations.yolo._request.data_leftovers import DataLeftovers
from lightning_unlearn.integrations.yolo._request.notes import request_notes
from lightning_unlearn.integrations.yolo._request.plan import Planner
from lightning_unlearn.integrations.yolo._request.result import YOLOResult
from lightning_unlearn.integrations.yolo._request.run_leftovers import run_leftovers
from lightning_unlearn.integrations.yolo._request.update import YOLOUpdate
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe, file_role, yolo_models
from lightning_unlearn.requests import LifeCycle, Service
from lightning_unlearn.requests.driver import Erasure, Work, serve
from lightning_unlearn.store import Erased, Leftover
from lightning_unlearn.store.registry import UNKNOWN


def unlearn_images(
    intake: Intake, erasure: Erasure, options: RerunOptions, unrelated: Images = ()
) -> YOLOResult:
    """``erasure.ids`` are the images as the user named them; the driver gets their hashes."""
    catalog, store = intake.catalog, intake.catalog.store
    pool = catalog.pool()
    others = hashes_of(catalog, pool, unrelated)
    found = find_photographs(catalog, pool, erasure.ids, erasure.subjects, others)
    numbers = store.registry.numbers("sample", found.named.values())
    strangers = {
        q: i for (q, i), n in zip(found.named.items(), numbers, strict=True) if n == UNKNOWN
    }
    # The upload itself is in no export, and is known by its copies.
    originals = set(strangers.values()) & set(found.copies.same.values())
    unknown = [query for query, image in strangers.items() if image not in originals]
    if erasure.unknown == "raise" and (refused := [*unknown, *found.unmatched]):
        similar = [match.path for match in lookalikes(catalog, pool, found, keep=False)]
        hint = f" Images that look alike: {some(similar)}." if similar else ""
        raise UnlearnError(
            f"No version holds {some(refused)}, so nothing was erased.{hint} Check the names, or "
            "pass unknown='record' to go on and bar those images from future training."
        )
    found.copies.refuse_doubtful()
    # A retraining also serves the requests that wait, so it must leave their copies out too.
    queued = queued_photographs(catalog, pool, others | found.hashes)
    queued.copies.refuse_doubtful()
    ids = [image for image in found.ids if not (erasure.dry_run and image in originals)]
    if not erasure.dry_run:
        queued.record(store)
        store.registry.register("sample", originals)
    work = YOLOWork(intake, found, options)
    return work.serve(replace(erasure, ids=ids, subjects=found.subjects))


class YOLOWork(Work):
    def __init__(self, intake: Intake, found: Found, options: RerunOptions) -> None:
        self._intake, self._found, self._options = intake, found, options
        self._catalog, self._store = intake.catalog, intake.catalog.store
        self.services: list[Service] = []

    def serve(self, erasure: Erasure) -> YOLOResult:
        result = YOLOResult(**vars(serve(self._store, erasure, self)))
        places = self._catalog.pool().paths(self._found.hashes)
        result.images = sorted({Path(path) for _, path in places})
        if erasure.purge and not erasure.dry_run:
            self._forget_purged(result)
        self._describe(result, dry_run=erasure.dry_run)
        return result

    @contextmanager
    def planned(self, cycle: LifeCycle) -> Iterator[list[YOLOUpdate]]:
        catalog, found, pool = self._catalog, self._found, self._catalog.pool()
        self._plan = plan = Planner(catalog, pool, cycle, found.hashes, self._options).plan()
        self._lookalikes = lookalikes(catalog, pool, found, keep=not cycle.dry_run)
        if plan.models and not cycle.dry_run:
            # Before the request is recorded, so that it is not left half done.
            require("ultralytics", extra="yolo", purpose="Training a YOLO model")
        if not cycle.dry_run:
            found.copies.record(self._store)
        updates = [YOLOUpdate(self._intake, plan, self._options, model) for model in plan.models]
        self.services = [update.service for update in updates]
        yield updates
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
        self._misplaced_caches = search.misplaced_caches
        # The driver lists only the files of the models that this very call served.
        recorded = store.artifacts.leftovers(cycle.own, {m.name for m in yolo_models(store)})
        names = {part.names[row] or "" for part, row in pool.holding(self._found.hashes)} - {""}
        # The last entry for a path wins, and a file saved again is still known by its tensors.
        return [*self._in_data, *recorded, *run_leftovers(catalog, cycle.own, names)]

    def _forget_purged(self, result: YOLOResult) -> None:
        """The names are needed for as long as a file that only they lead to is left."""
        deletable = {leftover.path for leftover in self._in_data if leftover.digest}
        if deletable.isdisjoint(result.leftovers):
            with self._store.serving():
                forget_appearances(self._catalog, self._found.hashes)
                forget_names(self._catalog, self._found)

    def _describe(self, result: YOLOResult, *, dry_run: bool) -> None:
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
        if caches := [str(path) for path in self._misplaced_caches]:
            result.notes.append(
                f"{some(caches)} held an erased picture under another image's name. Ultralytics "
                "reads such a cache in place of its image, so a model that was trained on that "
                "folder untracked, or under the first release, may have seen the picture."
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
        everything = catalog.whole()
        made = reversed(self._plan.successors().values())
        version = next((successor for successor in made if successor in everything), None)
        if version is None:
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
