"""What a request has to do, worked out before anything is changed."""

from dataclasses import dataclass, field
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.barred import barred_images
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.integrations.yolo._datasets.versions import (
    Catalog,
    Version,
    images_in,
    needs_successor,
    require_splits_survive,
)
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.recipes import (
    SourceWeights,
    YOLORecipe,
    file_role,
    yolo_models,
)
from lightning_unlearn.integrations.yolo._runs.run_records import verified_checkpoint
from lightning_unlearn.requests import LifeCycle
from lightning_unlearn.store import Erased, Model, Store


@dataclass
class YOLOPlan:
    """The work of one request.

    Attributes:
        erased: What this or any other request has erased.
        gone: The hashes of those images.
        models: Those to retrain, parents first.
        versions: Those that need a successor, oldest first.
        by_subject: Whether the request names a subject.
    """

    erased: Erased
    gone: set[str]
    models: list[Model]
    versions: list[Version]
    by_subject: bool
    _successors: dict[str, Version] = field(default_factory=dict)

    def successors(self) -> dict[str, Version]:
        """The clean version for each of ``versions``, by the old name. The first call cuts them."""
        if not self._successors:
            self._successors = {old.name: old.without(self.gone) for old in self.versions}
        return self._successors


class Planner:
    """``own`` holds the hashes of this request's images."""

    def __init__(
        self, catalog: Catalog, pool: Pool, cycle: LifeCycle, own: set[str], options: RerunOptions
    ) -> None:
        self._catalog, self._pool, self._cycle, self._own = catalog, pool, cycle, own
        self._store, self._lineage, self._options = catalog.store, catalog.store.lineage, options
        self._models: dict[int, Model] = {}
        self._refusals: list[str] = []

    def plan(self) -> YOLOPlan:
        store, lineage, cycle = self._store, self._lineage, self._cycle
        for model in yolo_models(store):
            # Retraining cannot settle the other doubt, which is whose its images are.
            inferred = self._options.retrain_unknown and lineage.gap(model)
            doubted = inferred and store.is_in_doubt(model, cycle.own, cycle.request)
            if model.state == "current" and (is_tainted(store, model, cycle.own) or doubted):
                self._add(model, model)
        if self._refusals:
            raise UnlearnError(
                "\n".join(dict.fromkeys(self._refusals))
                + "\nNothing was changed. To go on without such a model, delete it and call "
                "project.store.retire(name)."
            )
        gone = set(barred_images(store, self._pool, cycle.erased))
        used = {name for model in self._models.values() for name in _versions_of(store, model)}
        versions = self._catalog.all()
        needed = used | {v.name for v in self._catalog.newest() if self._holds(v, self._own)}
        for version in (version for version in versions if version.name in needed):
            require_splits_survive(version, self._pool, gone)
            version.require_intact(gone)
        stale = [v for v in versions if v.name in needed and needs_successor(v, self._pool, gone)]
        by_subject = bool(len(cycle.own.subject_tokens))
        return YOLOPlan(cycle.erased, gone, list(self._models.values()), stale, by_subject)

    def _holds(self, version: Version, images: set[str]) -> bool:
        return any(images_in(version, self._pool, images))

    def _is_tainted(self, model: Model) -> bool:
        return is_tainted(self._store, model, self._cycle.erased)

    def _add(self, model: Model, wanted: Model) -> None:
        """Add a model after the parents that it needs, on behalf of the ``wanted`` one."""
        if model.id in self._models:
            return
        if obstacle := self._obstacle(model, wanted):
            subject = "it" if model is wanted else f"its tainted parent {model.label!r}"
            self._refusals.append(
                f"{wanted.label!r} cannot be retrained: {subject} cannot be rebuilt, since "
                f"{obstacle}."
            )
        else:
            self._models[model.id] = model

    def _obstacle(self, model: Model, wanted: Model) -> str | None:
        if not model.live:
            return f"it was {model.state}"
        recipe = YOLORecipe.of(self._store, model)
        if obstacle := recipe.obstacle or self._options.lacks_trainer(recipe):
            return obstacle
        for role, weights in recipe.weights.items():
            parents = [self._lineage.model(number) for number in weights.parents]
            if not any(map(self._is_tainted, parents)):
                if obstacle := self._base_obstacle(model, role, weights):
                    return obstacle
            elif len(parents) > 1:
                return f"its {role} mixes the weights of several models"
            elif self._is_tainted(latest := self._lineage.latest(parents[0])) or not latest.live:
                self._add(latest, wanted)
            elif verified_checkpoint(self._store, latest, weights.checkpoint) is None:
                return f"the retrained weights of {latest.label!r} are gone from their run's folder"
        return None

    def _base_obstacle(self, model: Model, role: str, weights: SourceWeights) -> str | None:
        if not self._store.journal.objects.intact(model.files.get(file_role(role), "0" * 64)):
            return f"the store's copy of its {role} weights is missing or damaged"
        if weights.parents or not weights.local_data:
            return None
        data = Path(weights.local_data).resolve()
        for version in filter(lambda v: self._holds(v, self._own), self._catalog.all()):
            places = [Path(s["path"]) for n, s in self._catalog.sources() if n == version.name]
            places += [Path(self._catalog.origin(version)), version.location / "data.yaml"]
            if any(data in (place.resolve(), place.resolve().parent) for place in places):
                return (
                    f"its untracked {role} weights, {weights.name!r}, were trained on a dataset "
                    "that holds the images; import their run first"
                )
        return None


def is_tainted(store: Store, model: Model, erased: Erased) -> bool:
    return bool(len(store.lineage.held(model, erased, "exact")))


def _versions_of(store: Store, model: Model) -> list[str]:
    recipe = YOLORecipe.of(store, model)
    return [recipe.version, *(export["version"] for export in recipe.exports if export["version"])]
