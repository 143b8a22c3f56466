"""What a request has to do, worked out before anything is changed."""

from dataclasses import dataclass
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo.origins import weights_digest
from lightning_unlearn.integrations.yolo.parts import Pool
from lightning_unlearn.integrations.yolo.recipes import Recipe, Weights, file_role, yolo_models
from lightning_unlearn.integrations.yolo.screening import among, tokens_of_samples
from lightning_unlearn.integrations.yolo.versions import Catalog, Version
from lightning_unlearn.requests import LifeCycle
from lightning_unlearn.store import Model, Store


@dataclass
class Plan:
    """The work of one request.

    Attributes:
        gone: The hashes of the images that this or any other request has erased.
        models: Those to retrain, parents first.
        versions: Those that need a successor, oldest first.
    """

    gone: set[str]
    models: list[Model]
    versions: list[Version]


class Planner:
    def __init__(self, catalog: Catalog, pool: Pool, cycle: LifeCycle, own: set[str]) -> None:
        self._catalog, self._pool, self._cycle, self._own = catalog, pool, cycle, own
        self._store, self._lineage = catalog.store, catalog.store.lineage
        self._models: dict[int, Model] = {}
        self._refusals: list[str] = []
        self._trainer: str | None = None

    def plan(self, *, retrain_unknown: bool, trainer: str | None) -> Plan:
        store, lineage, cycle = self._store, self._lineage, self._cycle
        self._trainer = trainer
        for model in yolo_models(store):
            # Retraining cannot settle the other doubt, which is whose its images are.
            inferred = retrain_unknown and lineage.gap(model)
            doubted = inferred and store.is_in_doubt(model, cycle.own, cycle.request)
            held = len(lineage.held(model, cycle.own, "exact"))
            if model.state == "current" and (held or doubted):
                self._add(model, model)
        if self._refusals:
            raise UnlearnError(
                "\n".join(dict.fromkeys(self._refusals))
                + "\nNothing was changed. To go on without such a model, delete it and call "
                "project.store.retire(name)."
            )
        held_anywhere = list({i for part in self._pool.parts.values() for i in part.images})
        barred = tokens_of_samples(store, self._cycle.erased)
        gone = {held_anywhere[at] for at in among(store, held_anywhere, barred)}
        used = {name for model in self._models.values() for name in _versions_of(store, model)}
        versions = self._catalog.all()
        needed = used | {v.name for v in self._catalog.newest() if self._holds(v, self._own)}
        for version in (version for version in versions if version.name in needed):
            version.require_splits_survive(self._pool, gone)
            version.require_intact(gone)
        stale = [v for v in versions if v.name in needed and v.needs_successor(self._pool, gone)]
        return Plan(gone, list(self._models.values()), stale)

    def _holds(self, version: Version, images: set[str]) -> bool:
        return next(version.find(self._pool, images), None) is not None

    def _is_tainted(self, model: Model) -> bool:
        return bool(len(self._lineage.held(model, self._cycle.erased, "exact")))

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
        recipe = Recipe.of(self._store, model)
        if recipe.obstacle:
            return recipe.obstacle
        trainer = recipe.trainer or "ultralytics.models."
        if not trainer.startswith("ultralytics.models.") and _short(trainer) != _short(
            self._trainer
        ):
            return f"its trainer, {_short(trainer)}, was not given as trainer="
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

    def _base_obstacle(self, model: Model, role: str, weights: Weights) -> str | None:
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


def verified_checkpoint(store: Store, model: Model, name: str = "best") -> Path | None:
    """One of a model's checkpoints, if the file still holds what its training wrote."""
    path = Recipe.of(store, model).checkpoint(name)
    try:
        digest = weights_digest(read_checkpoint(path).tensors)
    except UnlearnError:
        return None
    known = any(s.model == model.id and s.weights == digest for s in store.records.sightings)
    return path if known else None


def _versions_of(store: Store, model: Model) -> list[str]:
    recipe = Recipe.of(store, model)
    return [recipe.version, *(export["version"] for export in recipe.exports if export["version"])]


def _short(class_name: str | None) -> str:
    """A script's classes live in ``__main__`` only while it runs, so the module is left out."""
    return (class_name or "").rpartition(":")[2]
