"""One recorded training, repeated on a clean version from clean weights."""

import shutil
from copy import deepcopy
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from ultralytics import YOLO
from ultralytics.nn.tasks import BaseModel

from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.integrations.yolo import internals
from lightning_unlearn.integrations.yolo._datasets.files import explain_full_disk
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.versions import Version
from lightning_unlearn.integrations.yolo._request.plan import YOLOPlan, is_tainted
from lightning_unlearn.integrations.yolo._runs import library
from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo._runs.environment import differences
from lightning_unlearn.integrations.yolo._runs.exports import export_and_record
from lightning_unlearn.integrations.yolo._runs.metrics import measure
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.origins import marks_of, tensors_of, weights_digest
from lightning_unlearn.integrations.yolo._runs.recipes import (
    KIND,
    START,
    SourceWeights,
    YOLORecipe,
    first_phase_of,
    keep_checkpoint,
)
from lightning_unlearn.integrations.yolo._runs.recorder import YOLORecorder
from lightning_unlearn.integrations.yolo._runs.run_records import verified_checkpoint
from lightning_unlearn.integrations.yolo._runs.training import kept_weights, trainer_for
from lightning_unlearn.requests import Service
from lightning_unlearn.store import Model


class Rerun:
    """Retrains ``model`` into a new run folder, and fills in its ``service``."""

    def __init__(
        self, intake: Intake, plan: YOLOPlan, options: RerunOptions, model: Model, service: Service
    ) -> None:
        self._intake, self._plan, self._options = intake, plan, options
        self._model, self._service, self._store = model, service, intake.catalog.store
        self._old = YOLORecipe.of(self._store, model)
        self._version = self._clean_version(self._old.version)

    def run(self, request: int) -> Model:
        """Returns the draft that holds the new weights."""
        store, model, service, version = self._store, self._model, self._service, self._version
        directory = _new_folder(model, Path(self._old.directory), version)
        recipe = replace(
            deepcopy(self._old),
            version=version.name,
            directory=str(directory),
            callbacks=list(self._options.callbacks),
            exports=[],
            notes=[],
            imported=False,
        )
        if self._old.imported and (path := verified_checkpoint(store, model)):
            # The first release did not do this on import.
            recipe.settle(read_checkpoint(path))
        modules = {role: self._clean_weights(recipe, role) for role in recipe.weights}
        with store.journal.transaction():
            draft = store.recording.begin_model(
                model.name,
                KIND,
                recipe=recipe.entry(store),
                parents=recipe.parents(),
                replaces=model,
                request=request,
                gap=recipe.gap(),
            )
            for role, module in modules.items():
                keep_checkpoint(store, draft, role, library.as_checkpoint(module))
        try:
            with explain_full_disk(directory):
                self._train(draft, recipe, modules)
                store.journal.refresh()
                draft = store.lineage.model(draft.id)
                self._compare(draft)
            self._note_changes(draft, recipe.arguments.get("batch"))
            visits = version.splits["train"] * _epochs(directory)
            service.samples_full += visits - service.samples_retrained
            service.samples_retrained = visits
            service.weights_after = store.lineage.runs(draft)[0].weights
            service.details["version"] = {"name": version.name, "digest": version.digest}
            self._export(draft)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        return draft

    def _clean_version(self, name: str) -> Version:
        return self._plan.successors().get(name) or self._intake.catalog.get(name)

    def _clean_weights(self, recipe: YOLORecipe, role: str) -> BaseModel:
        """The weights that it had, or their successor's. Updates ``recipe`` to say which."""
        store, weights = self._store, recipe.weights[role]
        parents = [store.lineage.model(number) for number in weights.parents]
        if not any(is_tainted(store, parent, self._plan.erased) for parent in parents):
            return kept_weights(store, self._model, role, weights.name)
        parent = store.lineage.latest(parents[0])
        path = verified_checkpoint(store, parent, weights.checkpoint)
        if path is None:
            raise UnlearnError(
                f"The weights of {parent.label!r} have left its run's folder, and "
                f"{self._model.label!r} starts from them. Put them back, then repeat the request."
            )
        module = library.load_weights(path, parent.label)
        if role == START and not weights.whole:
            # As load() did, but into a new model: nothing of the tainted one may stay.
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(recipe.arguments.get("seed") or 0)
                kind = internals.task_class(recipe.task, "model")
                shell = kind(deepcopy(recipe.architecture), verbose=False)
                shell.load(module, verbose=False)
            module = shell
        tensors = tensors_of(module)
        recipe.weights[role] = SourceWeights(
            path.name,
            weights_digest(tensors),
            marks_of(tensors),
            [parent.id],
            weights.whole,
            path.stem,
        )
        return module

    def _train(self, draft: Model, recipe: YOLORecipe, modules: dict[str, BaseModel]) -> None:
        with trainer_for(recipe, self._version.data_yaml, modules, self._options) as trainer:
            hashes = self._intake.locate(self._version).hashes()
            YOLORecorder(self._store, draft.id, hashes).attach(trainer)
            trainer.train()

    def _compare(self, draft: Model) -> None:
        """Scores before and after, on the same validation images where that is possible."""
        new, before = YOLORecipe.of(self._store, draft), self._old.metrics
        split = new.arguments.get("split") or "val"
        old_version = self._intake.catalog.get(self._old.version)
        if not before or old_version.splits.get(split) != self._version.splits.get(split):
            path, label = verified_checkpoint(self._store, self._model), self._model.label
            try:
                if path is None:
                    raise UnlearnError("The old weights are gone.")
                weights, data = read_checkpoint(path).tensors, self._version.data_yaml
                before = measure(
                    weights, new.checkpoint(), data, self._options.applied_to(new.arguments)
                )
            except UnlearnError:
                self._service.notes.append(
                    f"{label}: its old weights could not be validated again, so any scores "
                    "from before include the erased validation images."
                )
        self._service.metrics = {
            name: {"before": before.get(name), "after": after}
            for name, after in new.metrics.items()
        }

    def _note_changes(self, draft: Model, batch: Any) -> None:
        """The new weights are as exact, but a training under the old conditions gives others."""
        store, now, changes = self._store, draft.recipe["environment"], []
        for earlier in filter(None, (self._model, first_phase_of(store, draft))):
            changes.append(differences(earlier.recipe.get("environment", {}), now))
        if (used := YOLORecipe.of(store, draft).arguments["batch"]) != batch:
            changes.append(f"the batch size is {used} but was given as batch={batch}")
        if changed := "; ".join(dict.fromkeys(filter(None, changes))):
            note = (
                f"{self._service.name}: the environment has changed: {changed}. The new weights "
                "never saw the images, but a training in the old one would give other bits."
            )
            self._service.notes.append(note)
            warn(note)

    def _export(self, draft: Model) -> None:
        new = YOLORecipe.of(self._store, draft)
        for export in self._old.exports:
            arguments = dict(export["arguments"])
            if export["version"]:
                arguments["data"] = str(self._clean_version(export["version"]).data_yaml)
            model = YOLO(new.checkpoint(export["checkpoint"]))
            try:
                export_and_record(self._intake, model, [draft], arguments)
            except Exception as error:  # Hours of training must not be lost to a missing exporter.
                self._service.notes.append(
                    f"{self._service.name}: its {arguments.get('format', 'torchscript')} export "
                    f"failed with {type(error).__name__}. Export the new weights yourself."
                )


def _new_folder(model: Model, old: Path, version: Version) -> Path:
    """Beside the old run, as ``train-v2`` beside ``train``."""
    base = old.name.rpartition("-v")[0] if model.request else old.name.removesuffix(".pt")
    name = f"{base}-{version.name}"
    candidates = (old.with_name(name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(path for path in candidates if not path.exists() and path != old)


def _epochs(directory: Path) -> int:
    """As many as were run, which early stopping may make fewer than were asked for."""
    return len((directory / "results.csv").read_text().splitlines()) - 1
