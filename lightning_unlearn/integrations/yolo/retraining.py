"""Repeating one recorded training on a clean version, from clean weights."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import torch

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo import library
from lightning_unlearn.integrations.yolo.exports import export_and_record
from lightning_unlearn.integrations.yolo.intake import Dataset, Intake
from lightning_unlearn.integrations.yolo.metrics import measure
from lightning_unlearn.integrations.yolo.origins import fingerprints, tensors_of, weights_digest
from lightning_unlearn.integrations.yolo.parents import gap_of, parents_of
from lightning_unlearn.integrations.yolo.planning import verified_checkpoint
from lightning_unlearn.integrations.yolo.recipes import (
    KIND,
    START,
    TEACHER,
    Recipe,
    Weights,
    keep_checkpoint,
    kept_checkpoint,
)
from lightning_unlearn.integrations.yolo.recorder import Recorder
from lightning_unlearn.integrations.yolo.versions import Version
from lightning_unlearn.requests import LifeCycle, Service
from lightning_unlearn.store import Model

Callbacks = Mapping[str, Callable[[Any], None] | Sequence[Callable[[Any], None]]]


@dataclass
class Retraining:
    """``successors`` gives the clean version for each version that held erased images."""

    intake: Intake
    cycle: LifeCycle
    successors: Mapping[str, Version]
    trainer: Any
    callbacks: Callbacks
    device: str | None

    def serve(self, model: Model, service: Service) -> None:
        store = self.cycle.store
        old = Recipe.of(store, model)
        version = self._clean(old.version)
        recipe = replace(
            deepcopy(old),
            version=version.name,
            directory=str(_new_folder(model, Path(old.directory), version)),
            callbacks=list(self.callbacks),
            exports=[],
            notes=[],
            imported=False,
        )
        modules = {role: self._clean_weights(model, recipe, role) for role in recipe.weights}
        with store.journal.transaction():
            draft = store.recording.begin_model(
                model.name,
                KIND,
                recipe=recipe.entry(store),
                parents=parents_of(recipe),
                replaces=model,
                request=self.cycle.record(),
                gap=gap_of(recipe),
            )
            for role, module in modules.items():
                keep_checkpoint(store, draft, role, library.as_checkpoint(module))
        try:
            self._train(draft, recipe, modules, version)
            store.journal.refresh()
            draft = store.lineage.model(draft.id)
            service.weights_after = store.lineage.runs(draft)[0].weights
            service.samples_retrained = service.samples_full = version.splits["train"] * _epochs(
                recipe
            )
            service.details["version"] = {"name": version.name, "digest": version.digest}
            self._compare(model, old, draft, service)
            self._export(old, draft, service)
        except BaseException:
            shutil.rmtree(recipe.directory, ignore_errors=True)
            raise
        self.cycle.publish(service, draft)

    def _clean(self, name: str) -> Version:
        return self.successors.get(name) or self.intake.catalog.get(name)

    def _clean_weights(self, model: Model, recipe: Recipe, role: str) -> Any:
        """The weights that it had, or their successor's. Updates ``recipe`` to say which."""
        store, weights = self.cycle.store, recipe.weights[role]
        lineage = store.lineage
        parents = [lineage.model(number) for number in weights.parents]
        if not any(len(lineage.held(parent, self.cycle.erased, "exact")) for parent in parents):
            return library.load_weights(kept_checkpoint(store, model, role), weights.name)
        parent = lineage.latest(parents[0])
        path = verified_checkpoint(store, parent, weights.checkpoint)
        if path is None:
            raise UnlearnError(
                f"The weights of {parent.label!r} have left its run's folder, and "
                f"{model.label!r} starts from them. Put them back, then repeat the request."
            )
        module = library.load_weights(path, parent.label)
        if role == START and not weights.whole:
            # As load() did, but into a new model: nothing of the tainted one may stay.
            with torch.random.fork_rng(devices=[]):
                torch.manual_seed(recipe.arguments.get("seed") or 0)
                kind = library.task_class(recipe.task, "model")
                shell = kind(deepcopy(recipe.architecture), verbose=False)
                shell.load(module, verbose=False)
            module = shell
        tensors = tensors_of(module)
        marks = list(fingerprints(tensors).values())
        recipe.weights[role] = Weights(
            path.name, weights_digest(tensors), marks, [parent.id], weights.whole, path.stem
        )
        return module

    def _train(
        self, draft: Model, recipe: Recipe, modules: dict[str, Any], version: Version
    ) -> None:
        directory = Path(recipe.directory)
        known = library.utils.DEFAULT_CFG_DICT.keys() | {"augmentations"}
        arguments = {key: value for key, value in recipe.arguments.items() if key in known} | {
            "model": recipe.architecture.get("yaml_file") or "model.yaml",
            "data": str(version.data_yaml),
            "save_dir": str(directory),
        }
        if self.device is not None:
            arguments["device"] = self.device
        callbacks = library.utils.callbacks.get_default_callbacks()
        for event, given in self.callbacks.items():
            callbacks[event] += [given] if callable(given) else given
        kind = library.own_trainer(recipe.task, recipe.trainer) or self.trainer
        shelves = version.manifest.shelves(self.intake.catalog.pool())
        directories = [(str(version.folder / shelf.directory), shelf.part) for shelf in shelves]
        with tempfile.TemporaryDirectory() as scratch:
            if TEACHER in modules:
                teacher = Path(scratch, "teacher.pt")
                teacher.write_bytes(library.as_checkpoint(modules[TEACHER]))
                arguments["distill_model"] = str(teacher)
            trainer = kind(overrides=arguments, _callbacks=callbacks)
            known_images = Dataset(version, directories, {}).hashes()
            Recorder(self.cycle.store, draft.id, known_images).attach(trainer)
            # The same two ways as in model.train(), which draw the same random numbers.
            trainer.model = deepcopy(recipe.architecture)
            if START in modules:
                trainer.model = trainer.get_model(weights=modules[START], cfg=trainer.model)
            trainer.train()

    def _compare(self, model: Model, old: Recipe, draft: Model, service: Service) -> None:
        """Scores before and after, on the same validation images where that is possible."""
        store, catalog = self.cycle.store, self.intake.catalog
        new = Recipe.of(store, draft)
        version, split = catalog.get(new.version), new.arguments.get("split") or "val"
        before = old.metrics
        if not before or catalog.get(old.version).splits.get(split) != version.splits.get(split):
            path = verified_checkpoint(store, model)
            try:
                if path is None:
                    raise UnlearnError("The old weights are gone.")
                weights = library.load_weights(path, model.label)
                arguments = new.arguments | ({"device": self.device} if self.device else {})
                before = measure(weights, new.checkpoint(), version.data_yaml, arguments)
            except UnlearnError:
                service.notes.append(
                    f"{model.label}: its old weights could not be validated again, so any scores "
                    "from before include the erased validation images."
                )
        service.metrics = {
            name: {"before": before.get(name), "after": after}
            for name, after in new.metrics.items()
        }

    def _export(self, old: Recipe, draft: Model, service: Service) -> None:
        new = Recipe.of(self.cycle.store, draft)
        for export in old.exports:
            arguments = dict(export["arguments"])
            if export["version"]:
                arguments["data"] = str(self._clean(export["version"]).data_yaml)
            model = library.ultralytics.YOLO(new.checkpoint(export["checkpoint"]))
            try:
                export_and_record(self.intake, model, [draft], arguments)
            except Exception as error:  # Hours of training must not be lost to a missing exporter.
                service.notes.append(
                    f"{service.name}: its {arguments.get('format', 'torchscript')} export failed "
                    f"with {type(error).__name__}. Export the new weights yourself."
                )


def _new_folder(model: Model, old: Path, version: Version) -> Path:
    """Beside the old run, as ``train-v2`` beside ``train``."""
    base = old.name.rpartition("-v")[0] if model.request else old.name.removesuffix(".pt")
    name = f"{base}-{version.name}"
    candidates = (old.with_name(name if n == 1 else f"{name}-{n}") for n in count(1))
    return next(path for path in candidates if not path.exists() and path != old)


def _epochs(recipe: Recipe) -> int:
    """As many as were run, which early stopping may make fewer than were asked for."""
    return len(Path(recipe.directory, "results.csv").read_text().splitlines()) - 1
