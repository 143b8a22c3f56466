"""The tracker of what a user does with a model: train, val, export and save."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ultralytics import YOLO
from ultralytics.engine.model import Model as UltralyticsModel
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.engine.validator import BaseValidator
from ultralytics.nn.tasks import BaseModel, load_checkpoint
from ultralytics.utils import DEFAULT_CFG, ROOT

from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.integrations.yolo import internals
from lightning_unlearn.integrations.yolo._datasets.intake import Intake, LocatedVersion
from lightning_unlearn.integrations.yolo._datasets.names import Subjects
from lightning_unlearn.integrations.yolo._datasets.sources import is_copied_before_use
from lightning_unlearn.integrations.yolo._datasets.sources.data_yaml import (
    datasets_directory,
    load_yaml,
)
from lightning_unlearn.integrations.yolo._runs import library
from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo._runs.exports import export_and_record
from lightning_unlearn.integrations.yolo._runs.origins import marks_of, origins, tensors_of
from lightning_unlearn.integrations.yolo._runs.parents import describe, refuse_tainted
from lightning_unlearn.integrations.yolo._runs.phases import (
    SUFFIX,
    Phases,
    first_arguments,
    require_one_fresh_run,
)
from lightning_unlearn.integrations.yolo._runs.recipes import (
    KIND,
    START,
    TEACHER,
    SourceWeights,
    YOLORecipe,
    keep_checkpoint,
    replayable,
)
from lightning_unlearn.integrations.yolo._runs.recorder import YOLORecorder, images_of
from lightning_unlearn.integrations.yolo._runs.run_records import (
    default_name,
    record_copy,
    record_validation,
)
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model, Store

_KEPT_FOR_LAST_PHASE = ("data", "project", "name", "save_dir", "exist_ok", "distill_model")


@dataclass
class YOLOTracker:
    intake: Intake
    name: str | None
    subjects: Subjects | None
    phases: Phases | None = None
    is_last_phase: bool = False

    @property
    def store(self) -> Store:
        return self.intake.catalog.store

    def attach(self, model: UltralyticsModel) -> None:
        if not isinstance(model, UltralyticsModel):
            raise UnlearnError(
                f"track() was given a {type(model).__name__}. Give it an Ultralytics model, such "
                "as YOLO('yolo26n.pt')."
            )
        # Callbacks alone would come too late to refuse a dataset, and never see an export's path.
        for method in (self.train, self.val, self.export, self.save, self.tune):
            setattr(model, method.__name__, partial(method, model))
        self.store.journal.refresh()
        record_copy(self.store, model.ckpt_path)

    def train(
        self, model: UltralyticsModel, /, trainer: type[BaseTrainer] | None = None, **arguments: Any
    ) -> Any:
        if not library.is_first_process():
            return type(model).train(model, trainer, **arguments)
        if self.phases:
            return self._train_in_phases(self.phases, model, trainer, arguments)
        return self._train(model, trainer, arguments, [])

    def _train_in_phases(
        self,
        phases: Phases,
        model: UltralyticsModel,
        trainer: type[BaseTrainer] | None,
        arguments: dict[str, Any],
    ) -> Any:
        """Two ordinary trainings: without the withdrawable images, and then with them."""
        if cfg := arguments.pop("cfg", None):
            arguments = {k: v for k, v in load_yaml(Path(cfg)).items() if k != "model"} | arguments
        data = arguments.get("data")
        require_one_fresh_run(arguments)
        library.check_arguments(phases.last, "last_phase")
        if (dataset := self._take(data, model.task)) is None:
            raise UnlearnError(
                f"Ultralytics would unpack or split {str(data)!r} itself, so the withdrawable "
                "images cannot be held back. Give a data.yaml, or a folder with train/ and val/."
            )
        early = {"data": str(phases.first_version(dataset).data_yaml)}
        begun: list[Model] = []
        name = self.name and self.name + SUFFIX
        first = replace(self, name=name, subjects=None)
        first._train(model, trainer, first_arguments(arguments) | early, begun)
        recorded = YOLORecipe.of(self.store, self.store.lineage.model(begun[0].id)).arguments
        own = {key: arguments[key] for key in _KEPT_FOR_LAST_PHASE if key in arguments}
        own["lrf"] = arguments.get("lrf", DEFAULT_CFG.lrf)
        last = phases.last_arguments(recorded | own, len(model.names))
        return replace(self, is_last_phase=True)._train(model, trainer, last, [])

    def _train(
        self,
        model: UltralyticsModel,
        trainer: type[BaseTrainer] | None,
        arguments: dict[str, Any],
        begun: list[Model],
    ) -> Any:
        several = isinstance(arguments.get("data"), list | tuple)
        if several:
            # Ultralytics only logs the errors of such a series, so look first.
            self._starting_weights(model, arguments, several)
            for data in arguments["data"]:
                self._take(data, model.task)
        kind = trainer or internals.trainer_class_of(model)
        try:
            build = internals.as_trainer_class(partial(self._build, model, kind, several, begun))
            return type(model).train(model, build, **arguments)
        finally:
            self.store.journal.refresh()
            for record in (self.store.lineage.model(record.id) for record in begun):
                if not any(run.model == record.id for run in self.store.lineage.runs(record)):
                    self.store.recording.drop(record)
                    self.store.journal.collect_garbage()

    def val(self, model: UltralyticsModel, /, *arguments: Any, **keywords: Any) -> Any:
        """A validation shapes no weights, but its plots show the images."""

        def record(validator: BaseValidator) -> None:
            library.refuse_stale_caches(validator.dataloader.dataset)
            images = images_of(validator.dataloader.dataset, {})
            record_validation(self.store, Path(validator.save_dir), images.values())

        model.add_callback("on_val_start", record)
        try:
            with internals.without_downloads("validator"):
                return type(model).val(model, *arguments, **keywords)
        finally:
            model.callbacks["on_val_start"].remove(record)

    def export(self, model: UltralyticsModel, /, **arguments: Any) -> str:
        owners = self._owners(model)
        if arguments.get("data"):
            arguments["data"] = _located(arguments["data"], model.task)
        return export_and_record(self.intake, model, owners, arguments)

    def save(self, model: UltralyticsModel, filename: str | Path = "saved_model.pt") -> None:
        type(model).save(model, filename)
        for owner in self._owners(model):
            self.store.artifacts.add(filename, owner)

    def tune(self, model: UltralyticsModel, /, *arguments: Any, **keywords: Any) -> Any:
        warn("tune() trains in other processes, which are not tracked. Import the runs you keep.")
        return type(model).tune(model, *arguments, **keywords)

    def _owners(self, model: UltralyticsModel) -> list[Model]:
        self.store.journal.refresh()
        internals.require_torch_weights(model)
        return origins(self.store, marks_of(tensors_of(model.model)))

    def _build(
        self,
        model: UltralyticsModel,
        kind: type[BaseTrainer],
        several: bool,
        begun: list[Model],
        overrides: dict[str, Any],
        callbacks: internals.EventCallbacks,
    ) -> BaseTrainer:
        """Stands in for the trainer's class, which reads the dataset as soon as it is called."""
        store = self.store
        store.journal.refresh()
        data, task = overrides.get("data"), overrides["task"]
        earlier = None
        if overrides.get("resume"):
            earlier, data = self._interrupted(Path(overrides["resume"]), data)
        elif not model.ckpt and overrides["model"] != model.overrides["model"]:
            # With no weights of its own, a model gives way to a model= among the arguments.
            model = YOLO(overrides["model"], task=task)
        # A resumed run has its start, but may be given another teacher.
        wanted = overrides | {"pretrained": False} if earlier else overrides
        starts = self._starting_weights(model, wanted, several)
        given = {role: weights for role, (weights, _) in starts.items()}
        data = _located(data, task)
        dataset = self._take(data, task)
        with internals.without_downloads("trainer"):
            trainer = internals.new_trainer(kind, overrides, callbacks)
        dataset = dataset or self._take_copy(data, trainer)

        if earlier:
            recipe = YOLORecipe.of(store, earlier)
            recipe = replace(recipe, version=dataset.version.name, directory=str(trainer.save_dir))
            recipe.weights |= given
            recipe.notes.append("It was resumed; its retraining runs from the start in one go.")
        else:
            recipe = YOLORecipe(
                task,
                dataset.version.name,
                plain(model.model.yaml),
                replayable(vars(trainer.args)),
                str(trainer.save_dir),
                _class_name(kind),
                given,
                _events_with_callbacks(callbacks),
                is_last_phase=self.is_last_phase,
            )
        name = self.name or default_name(store, trainer.save_dir)
        if several and self.name:
            name = f"{name}/{trainer.save_dir.name}"
        with store.journal.transaction():
            record = store.recording.begin_model(
                earlier.name if earlier else name.replace("@", "_"),
                KIND,
                recipe=recipe.entry(store),
                parents=[*(earlier.parents if earlier else ()), *recipe.parents()],
                runs=earlier.runs if earlier else (),
                files=earlier.files if earlier else None,
                replaces=earlier,
                gap=recipe.gap(),
            )
            for role, (_, module) in starts.items():
                keep_checkpoint(store, record, role, library.as_checkpoint(module))
                record_copy(store, getattr(module, "pt_path", None))
        begun.append(record)
        YOLORecorder(store, record.id, dataset.hashes()).attach(trainer)
        return trainer

    def _starting_weights(
        self, model: UltralyticsModel, overrides: dict[str, Any], several: bool
    ) -> dict[str, tuple[SourceWeights, BaseModel]]:
        """What Ultralytics is about to load, by its own rules."""
        loaded = {}
        pretrained = overrides.get("pretrained", True)
        if isinstance(pretrained, str | Path):
            loaded[START] = load_checkpoint(pretrained)
        elif pretrained is not False and (model.ckpt or several):
            loaded[START] = (model.model, model.ckpt or {})
        if teacher := overrides.get("distill_model"):
            loaded[TEACHER] = load_checkpoint(teacher)
        starts = {}
        for role, (module, checkpoint) in loaded.items():
            module = library.student_of(module)
            path = getattr(module, "pt_path", None)
            weights = describe(self.store, tensors_of(module), path, checkpoint.get("train_args"))
            refuse_tainted(self.store, map(self.store.lineage.model, weights.parents))
            starts[role] = (weights, module)
        return starts

    def _interrupted(self, path: Path, data: str | Path | None) -> tuple[Model, str | Path]:
        checkpoint = read_checkpoint(path)
        found = origins(self.store, marks_of(checkpoint.tensors))
        if len(found) != 1:
            raise UnlearnError(
                f"{str(path)!r} is from a run that this project has not recorded, so the images "
                "of its first epochs are unknown. Import it with project.import_run(), then "
                "resume."
            )
        refuse_tainted(self.store, found)
        return self.store.lineage.latest(found[0]), data or checkpoint.arguments["data"]

    def _take(self, data: object, task: str) -> LocatedVersion | None:
        data = _located(data, task)
        if is_copied_before_use(Path(data), task):
            return None
        return self.intake.take(data, task, subjects=self.subjects, unreadable="skip")

    def _take_copy(self, data: str, trainer: BaseTrainer) -> LocatedVersion:
        """Ultralytics' copy is what counts: it keeps images that the original has since lost."""
        task, resolved = trainer.args.task, trainer.data
        return self.intake.take(
            resolved["train"].parent if task == "classify" else resolved["yaml_file"],
            task,
            subjects=self.subjects,
            unreadable="skip",
            copied_from=os.path.abspath(data),
            base=resolved.get("path"),
        )


def _class_name(kind: Callable[..., BaseTrainer]) -> str:
    return f"{kind.__module__}:{getattr(kind, '__qualname__', type(kind).__qualname__)}"


def _located(data: object, task: str) -> str:
    """Where Ultralytics finds a dataset that is given by its bare name."""
    name = str(data)
    if os.path.exists(name) or "://" in name:
        return name
    if task == "classify":
        candidates = [datasets_directory() / name]
    else:
        folders = (Path(), ROOT / "cfg" / "datasets")
        candidates = [f / f"{name}{suffix}" for suffix in ("", ".yaml", ".yml") for f in folders]
    return next((str(path) for path in candidates if os.path.exists(path)), name)


def _events_with_callbacks(callbacks: internals.EventCallbacks) -> list[str]:
    def is_users(callback: Callable[..., None]) -> bool:
        return not (getattr(callback, "__module__", None) or "").startswith("ultralytics.")

    others = ("on_predict", "on_export")
    events = [event for event in callbacks if not event.startswith(others)]
    return [event for event in events if any(map(is_users, callbacks[event]))]
