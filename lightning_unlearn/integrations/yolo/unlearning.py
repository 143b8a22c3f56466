"""One request: new versions, new weights, leftovers and a receipt."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.integrations.yolo.data_leftovers import DataLeftovers
from lightning_unlearn.integrations.yolo.finding import Found, find, forget_names
from lightning_unlearn.integrations.yolo.intake import Intake
from lightning_unlearn.integrations.yolo.lookalikes import (
    Lookalike,
    forget_appearances,
    lookalikes,
)
from lightning_unlearn.integrations.yolo.notes import model_notes, request_notes
from lightning_unlearn.integrations.yolo.planning import Plan, Planner
from lightning_unlearn.integrations.yolo.recipes import Recipe, file_role, yolo_models
from lightning_unlearn.integrations.yolo.run_leftovers import run_leftovers
from lightning_unlearn.integrations.yolo.versions import Version
from lightning_unlearn.requests import LifeCycle, Service, UnlearnResult, open_request
from lightning_unlearn.store import Model
from lightning_unlearn.store.registry import UNKNOWN

if TYPE_CHECKING:
    from lightning_unlearn.integrations.yolo.retraining import Callbacks


@dataclass(repr=False)
class YOLOResult(UnlearnResult):
    """``metrics`` holds, for each model, each score ``before`` and ``after``.

    Attributes:
        version: The dataset without the images. None in a dry run.
        versions: The successor of each version that held them, by the old one's name.
        models: The new weights of each retrained model. In a dry run, None for each.
        exports: The exports that were made again, by model.
        lookalikes: Possible copies of the images, which were not erased.
    """

    version: Version | None = None
    versions: dict[str, Version | None] = field(default_factory=dict)
    models: dict[str, Path | None] = field(default_factory=dict)
    exports: dict[str, list[Path]] = field(default_factory=dict)
    lookalikes: list[Lookalike] = field(default_factory=list)

    def rows(self) -> list[tuple[str, list[str]]]:
        versions = [
            f"{old} -> {f'{new.name}, {new.location}' if new else 'a new version'}"
            for old, new in self.versions.items()
        ]
        scores = [
            f"{model} {name}: {_score(score['before'])} -> {_score(score['after'])}"
            for model, metrics in self.metrics.items()
            for name, score in metrics.items()
        ]
        own = [
            ("Versions", versions),
            ("Models", [f"{name}: {path or 'to retrain'}" for name, path in self.models.items()]),
            ("Exports", [str(path) for paths in self.exports.values() for path in paths]),
            ("Metrics", scores),
            ("Lookalikes", [f"{match.path} ({match.hash})" for match in self.lookalikes[:8]]),
        ]
        common = [row for row in super().rows() if row[0] != "Metrics"]
        cut = next(at for at, (title, _) in enumerate(common) if title == "Cost") + 1
        return [*common[:cut], *(row for row in own if row[1]), *common[cut:]]


def _score(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else "unknown"


@dataclass
class Unlearning:
    intake: Intake
    dry_run: bool
    purge: bool
    unknown: Literal["raise", "record"]
    retrain_unknown: bool
    trainer: Any
    callbacks: "Callbacks"
    device: str | None

    def __post_init__(self) -> None:
        self._catalog, self._store = self.intake.catalog, self.intake.catalog.store

    def run(self, images: Any, subjects: Any) -> YOLOResult:
        catalog, store = self._catalog, self._store
        pool = catalog.pool()
        found = find(catalog, pool, images, subjects)
        numbers = store.registry.numbers("sample", found.named.values())
        strangers = [q for q, n in zip(found.named, numbers, strict=True) if n == UNKNOWN]
        if self.unknown == "raise" and (absent := [*strangers, *found.unmatched]):
            raise _unknown(absent, lookalikes(catalog, pool, found, keep=False))
        opened = open_request(
            store, found.ids, found.subjects, unknown=self.unknown, dry_run=self.dry_run
        )
        with opened as cycle:
            planner = Planner(catalog, catalog.pool(), cycle, found.hashes)
            trainer = getattr(self.trainer, "__qualname__", None)
            plan = planner.plan(retrain_unknown=self.retrain_unknown, trainer=trainer)
            similar = lookalikes(catalog, pool, found, keep=not self.dry_run)
            versions = self._serve(cycle, plan)
            result = self._finish(cycle, found)
        result.versions = versions
        result.version = None if self.dry_run else self._clean_version(found, plan, versions)
        result.lookalikes = similar
        queries = {image: query for query, image in found.named.items()}
        result.unknown = [*(queries.get(name, name) for name in result.unknown), *found.unmatched]
        result.notes += request_notes(store, result, found, similar)
        self._add_models(result, cycle, plan)
        return result

    def _serve(self, cycle: LifeCycle, plan: Plan) -> dict[str, Version | None]:
        services = [self._service(model, bool(cycle.subjects)) for model in plan.models]
        if self.dry_run:
            for service in services:
                cycle.leave_unchanged(service, None)
            return dict.fromkeys(version.name for version in plan.versions)
        if plan.models:
            # Imported before anything is recorded, since it fails without Ultralytics.
            from lightning_unlearn.integrations.yolo.retraining import Retraining

            cycle.record()
        successors = {old.name: old.without(plan.gone) for old in plan.versions}
        for model, service in zip(plan.models, services, strict=True):
            Retraining(
                self.intake, cycle, successors, self.trainer, self.callbacks, self.device
            ).serve(model, service)
        return dict(successors)

    def _service(self, model: Model, by_subject: bool) -> Service:
        recipe = Recipe.of(self._store, model)
        notes = model_notes(self._store, model, self.callbacks, by_subject=by_subject)
        visits = self._catalog.get(recipe.version).splits["train"]
        visits *= int(recipe.arguments.get("epochs") or 0)
        return Service(
            model.label,
            "retrain",
            "exact",
            settings={key: recipe.arguments.get(key) for key in ("task", "epochs", "seed")},
            samples_retrained=visits,
            samples_full=visits,
            weights_before=model.weights,
            notes=[f"{model.label}: {note}" for note in notes],
        )

    def _finish(self, cycle: LifeCycle, found: Found) -> YOLOResult:
        catalog, store = self._catalog, self._store
        pool = catalog.pool()
        if not self.dry_run:
            with pool.lock:
                pool.sweep()
        search = DataLeftovers(catalog, pool, found)
        in_data = search.find()
        if not self.dry_run:
            self._release_tainted_starts(cycle)
        # The life cycle lists only the files of the models that this very call served.
        names = {model.name for model in yolo_models(store)}
        files = {part.names[row] or "" for part, row in pool.holding(found.hashes)} - {""}
        in_runs = store.artifacts.leftovers(cycle.own, names)
        # The last entry for a path wins, and a file saved again is still known by its tensors.
        in_runs += run_leftovers(catalog, cycle.own, files)
        finished = cycle.finish(purge=self.purge, leftovers=[*in_data, *in_runs])
        result = YOLOResult(**vars(finished))
        deletable = {leftover.path for leftover in in_data if leftover.digest}
        # The names are needed for as long as a file that only they lead to is left.
        if self.purge and not self.dry_run and deletable.isdisjoint(result.leftovers):
            forget_appearances(catalog, found.hashes)
            forget_names(catalog, pool, found)
        if lost := search.lost_sources():
            result.notes.append(
                f"{counted(lost, 'source dataset')} that held the images could not be searched, "
                "having been moved or deleted. To search a new place, call "
                "project.version(data, drop_erased=True), then repeat the request."
            )
        return result

    def _release_tainted_starts(self, cycle: LifeCycle) -> None:
        """The store's copy of a tainted parent's weights is of no use to any rebuild."""
        store, lineage = self._store, self._store.lineage
        for model in (model for model in yolo_models(store) if model.files):
            for role, weights in Recipe.of(store, model).weights.items():
                held = (lineage.held(lineage.model(n), cycle.own) for n in weights.parents)
                if file_role(role) in model.files and any(map(len, held)):
                    store.recording.set_files(model, {file_role(role): None})

    def _clean_version(
        self, found: Found, plan: Plan, versions: dict[str, Version | None]
    ) -> Version | None:
        """The newest version of a dataset that held the images, which a repeat also finds."""
        catalog, pool = self._catalog, self._catalog.pool()
        version = next(reversed(versions.values()), None)
        if version is None:
            everything = catalog.all()
            held = {catalog.origin(v) for v in everything if any(v.find(pool, found.hashes))}
            clean = [v for v in everything if not v.needs_successor(pool, plan.gone)]
            version = next((v for v in reversed(clean) if catalog.origin(v) in held), None)
        if version:
            _ = version.folder
        return version

    def _add_models(self, result: YOLOResult, cycle: LifeCycle, plan: Plan) -> None:
        store = self._store
        result.metrics = {}
        for service in cycle.request.services if cycle.request else ():
            if service["published"]:
                model = store.lineage.latest(store.lineage.model(service["model"]))
                weights = Recipe.of(store, model).checkpoint()
                result.models[service["name"]] = weights
                result.metrics[service["name"]] = service["metrics"]
                if exports := sorted(p for p in weights.parent.glob("*") if p.suffix != ".pt"):
                    result.exports[service["name"]] = exports
        if self.dry_run:
            result.models |= dict.fromkeys(model.label for model in plan.models)


def _unknown(queries: list[str], similar: list[Lookalike]) -> UnlearnError:
    hint = f" Images that look alike: {some([m.path for m in similar])}." if similar else ""
    return UnlearnError(
        f"No version holds {some(queries)}, so nothing was erased.{hint} Check the names, or "
        "pass unknown='record' to go on and bar those images from future training."
    )
