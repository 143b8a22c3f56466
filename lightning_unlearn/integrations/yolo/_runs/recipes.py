"""What is kept of a training so that it can be repeated."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from lightning_unlearn.integrations.yolo._runs.checkpoints import CheckpointContent
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model, Store

KIND = "yolo"
START, TEACHER = "start", "teacher"
OWN_TRAINERS = "ultralytics.models."
"""Trainers in this package are imported by their recorded name. Others must be given again."""

# These say where things lie. Replayed, `save_dir` would overwrite the original run.
LOCATIONS = {"model", "data", "project", "name", "save_dir", "exist_ok", "resume", "cfg"}
# Ultralytics evaluates an architecture's activation as Python.
_PLAIN_ACTIVATION = re.compile(r"(torch\.)?nn\.\w+\(([\d\s.,=-]|inplace|True|False)*\)")


@dataclass
class SourceWeights:
    """Weights that a training began with, or learnt from as its teacher."""

    name: str
    digest: str
    fingerprints: list[str]
    parents: list[int]
    """The recorded models that they came from."""
    whole: bool = False
    """Whether they are a checkpoint as it was saved, and not one loaded into another model."""
    checkpoint: str = "best"
    local_data: str | None = None
    """The dataset on this machine that untracked weights say that they were trained on."""


@dataclass
class YOLORecipe:
    """It holds paths, so it is a private blob and stays out of the journal and of receipts."""

    task: str
    version: str
    architecture: dict[str, Any]
    arguments: dict[str, Any]
    directory: str
    """The run's folder, or the file itself for a checkpoint that was imported alone."""
    trainer: str | None = None
    """``module:class``, unless it is the task's own."""
    weights: dict[str, SourceWeights] = field(default_factory=dict)
    callbacks: list[str] = field(default_factory=list)
    """The events that had a callback of the user's."""
    exports: list[dict[str, Any]] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    obstacle: str | None = None
    """Why it cannot be repeated."""
    imported: bool = False
    began_with: list[str] = field(default_factory=list)
    """The fingerprints of the tensors before the first step."""
    is_last_phase: bool = False
    """Whether its start is the first phase of the same training."""

    @classmethod
    def of(cls, store: Store, model: Model) -> "YOLORecipe":
        content = store.journal.private(model.recipe["private"])
        # A project may be moved as a whole.
        moved = os.path.normpath(store.path / content.pop("relative"))
        if not os.path.exists(content["directory"]) and os.path.exists(moved):
            content["directory"] = moved
        weights = {role: SourceWeights(**fields) for role, fields in content["weights"].items()}
        return cls(**content | {"weights": weights})

    def entry(self, store: Store) -> dict[str, Any]:
        """The model's recipe in the journal."""
        same_drive = Path(self.directory).drive == store.path.drive
        relative = os.path.relpath(self.directory, store.path) if same_drive else self.directory
        return {
            "task": self.task,
            "version": self.version,
            # They belong to images and not to trainings, so the store looks at the images.
            "subjects": False,
            "start": self.weights[START].digest if START in self.weights else None,
            "private": store.journal.put_private(asdict(self) | {"relative": relative}),
        }

    def save(self, store: Store, model: Model) -> None:
        with store.journal.transaction():
            store.recording.amend_model(model, recipe=self.entry(store))

    def parents(self) -> list[int]:
        return [parent for weights in self.weights.values() for parent in weights.parents]

    def gap(self) -> str | None:
        """Why the images behind it are not known for certain, if they are not."""
        if self.imported:
            return "it was imported, so its images are inferred from its dataset as it was then"
        if any(weights.local_data and not weights.parents for weights in self.weights.values()):
            return (
                "it learnt from untracked weights that were trained on a local dataset; import "
                "their run"
            )
        return None

    def names_code(self) -> str | None:
        """What Ultralytics would run as code, which must not come from someone else's files."""
        activation = self.architecture.get("activation")
        if activation and not _PLAIN_ACTIVATION.fullmatch(str(activation)):
            return "its architecture's 'activation' is code"
        return (
            "its 'augmentations' name code to run" if self.arguments.get("augmentations") else None
        )

    def fix_epochs(self, reached: int) -> None:
        self.arguments |= {"time": None, "epochs": reached}
        self.notes.append("time= cannot be repeated, so the epochs that it allowed are run.")

    def settle(self, checkpoint: CheckpointContent) -> None:
        """Take over what a run chose as it went, which its ``args.yaml`` was written before."""
        batch = checkpoint.arguments.get("batch")
        if isinstance(batch, int | float) and batch >= 1:
            self.arguments["batch"] = int(batch)
        if self.arguments.get("time") and checkpoint.epochs:
            self.fix_epochs(checkpoint.epochs)

    def checkpoint(self, name: str = "best") -> Path:
        """The named checkpoint if it is there, or else the best or the last."""
        if os.path.isfile(self.directory):
            return Path(self.directory)
        paths = [Path(self.directory, "weights", f"{stem}.pt") for stem in (name, "best", "last")]
        return next((path for path in paths if path.is_file()), paths[0])


def replayable(arguments: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in arguments.items() if key not in LOCATIONS}
    pretrained = arguments.get("pretrained") is not False
    return dict(plain(kept | {"pretrained": pretrained, "distill_model": None}))


def first_phase_of(store: Store, model: Model) -> Model | None:
    recipe = YOLORecipe.of(store, model)
    parents = recipe.weights[START].parents if recipe.is_last_phase else []
    return store.lineage.model(parents[0]) if parents else None


def file_role(role: str) -> str:
    return f"{KIND}/{role}"


def keep_checkpoint(store: Store, model: Model, role: str, checkpoint: bytes) -> None:
    """The store's files are safetensors, so a checkpoint goes in as one tensor of bytes."""
    wrapped = safetensors.numpy.save({"checkpoint": np.frombuffer(checkpoint, np.uint8)})
    store.recording.add_file(model, wrapped, file_role(role))


def kept_checkpoint(store: Store, model: Model, role: str) -> bytes:
    wrapped = store.journal.objects.get(model.files[file_role(role)])
    return safetensors.numpy.load(wrapped)["checkpoint"].tobytes()


def yolo_models(store: Store) -> list[Model]:
    """Every version of every YOLO model, parents before their children."""
    models = {m.id: m for m in store.records.models.values() if m.kind == KIND}
    ordered: dict[int, Model] = {}

    def visit(model: Model) -> None:
        for parent in model.parents:
            if parent in models and parent not in ordered:
                visit(models[parent])
        ordered[model.id] = model

    for model in models.values():
        visit(model)
    return list(ordered.values())
