"""Runs from before tracking. Their files name no image, so their lineage is inferred."""

import os
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.names import Subjects
from lightning_unlearn.integrations.yolo._datasets.sources.data_yaml import load_yaml
from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo._runs.origins import ancestors, has_had, weights_digest
from lightning_unlearn.integrations.yolo._runs.parents import attribute, describe, found_above
from lightning_unlearn.integrations.yolo._runs.recipes import (
    KIND,
    START,
    TEACHER,
    YOLORecipe,
    keep_checkpoint,
    replayable,
    yolo_models,
)
from lightning_unlearn.integrations.yolo._runs.run_records import (
    begin_run,
    default_name,
    record_checkpoints,
)
from lightning_unlearn.store import Model, Store

_RTDETR_TRAINER = "ultralytics.models.rtdetr.train:RTDETRTrainer"


def import_run(
    intake: Intake,
    run: Path,
    name: str | None,
    data: str | Path | None,
    start: str | Path | None,
    subjects: Subjects | None,
) -> Model:
    store = intake.catalog.store
    store.journal.refresh()
    directory, path = _locate(run.resolve())
    checkpoint = read_checkpoint(path)
    digest = weights_digest(checkpoint.tensors)
    for known in yolo_models(store):
        same = known.state != "retired" and has_had(store, known, digest)
        if same and YOLORecipe.of(store, known).directory == str(directory):
            return known
    recipe = YOLORecipe("", "", checkpoint.architecture, {}, str(directory), imported=True)
    if (directory / "args.yaml").is_file():
        arguments = load_yaml(directory / "args.yaml")
    else:
        arguments = checkpoint.arguments
        recipe.notes.append("It has no args.yaml, so optimizer=auto cannot be told apart.")
    _complete(recipe, arguments, path)
    recipe.settle(checkpoint)
    environment = {"ultralytics": checkpoint.ultralytics} if checkpoint.ultralytics else {}
    checkpoints = _starting_weights(store, recipe, arguments, start)

    data = data or found_above(arguments.get("data"), directory)
    if data is None:
        raise UnlearnError(
            f"{str(run)!r} was trained on {arguments.get('data')!r}, which is not there now. "
            "Give the dataset's present path as data= or --data."
        )
    if recipe.task == "classify" and not Path(data, "train").is_dir():
        data = copy if os.path.isdir(copy := f"{Path(data).resolve()}_split") else data
    dataset = intake.take(data, recipe.task, subjects=subjects, unreadable="skip", drop_erased=True)
    recipe.version = dataset.version.name
    images = dataset.version.images()
    trained = [image.hash for image in images if image.split == "train"]
    split = arguments.get("split") or "val"
    split = split if split in dataset.version.splits else "test"
    with store.journal.transaction():
        model = store.recording.begin_model(
            name or default_name(store, directory),
            KIND,
            recipe=recipe.entry(store) | {"environment": environment},
            parents=recipe.parents(),
            gap=recipe.gap(),
        )
        for role, content in checkpoints.items():
            keep_checkpoint(store, model, role, content)
        validated = [image.hash for image in images if image.split == split]
        begin_run(store, model, [*trained, *dataset.dropped.values()], validated)
        others = [path, *sorted(directory.glob("weights/epoch*.pt"))]
        store.recording.publish(model, record_checkpoints(store, model, recipe, *others))
        _adopt_children(store, model)
    return model


def _locate(run: Path) -> tuple[Path, Path]:
    """A run's folder and its main checkpoint."""
    if run.is_file():
        in_run = run.parent.name == "weights" and run.stem in ("best", "last")
        return (run.parent.parent if in_run else run), run
    for name in ("best.pt", "last.pt"):
        if (run / "weights" / name).is_file():
            return run, run / "weights" / name
    raise UnlearnError(
        f"{str(run)!r} is not a run: it has no weights/best.pt or weights/last.pt. Give a folder "
        "such as runs/detect/train, or a .pt file."
    )


def _complete(recipe: YOLORecipe, arguments: dict[str, Any], path: Path) -> None:
    if not isinstance(arguments.get("task"), str) or "batch" not in arguments:
        raise UnlearnError(
            f"The run of {str(path)!r} does not record its task and arguments, so it cannot be "
            "imported. Give a run that model.train() wrote."
        )
    recipe.task, recipe.arguments = arguments["task"], replayable(arguments)
    recipe.notes.append(
        "It was imported: its images were inferred, and weights put in with load() or by a "
        "callback are unknown and not used again."
    )
    if "backbone" not in recipe.architecture:
        recipe.obstacle = "its checkpoint does not describe its architecture"
    else:
        recipe.obstacle = recipe.names_code()
    if "RTDETRDecoder" in str(recipe.architecture.get("head")):
        recipe.trainer = _RTDETR_TRAINER


def _starting_weights(
    store: Store, recipe: YOLORecipe, arguments: dict[str, Any], start: str | Path | None
) -> dict[str, bytes]:
    pretrained = arguments.get("pretrained")
    if start is not None and not str(start).endswith(".yaml") and not os.path.isfile(start):
        raise UnlearnError(
            f"start={str(start)!r} does not exist. Give a .pt file, or the architecture's .yaml "
            "for a run from scratch."
        )
    if start is None and arguments.get("resume"):
        recipe.obstacle = "it was resumed, which erased the record of its start (see start=)"
    elif start is None and pretrained is not False:
        start = pretrained if isinstance(pretrained, str) else arguments.get("model")
    checkpoints = {}
    for role, named in ((START, start), (TEACHER, arguments.get("distill_model"))):
        if not str(named).lower().endswith(".pt"):
            continue
        path = found_above(str(named), Path(recipe.directory))
        if path is None or path.resolve().parent == Path(recipe.directory, "weights"):
            recipe.obstacle = f"the weights {Path(str(named)).name!r} were gone (see start=)"
            continue
        checkpoint = read_checkpoint(path)
        recipe.weights[role] = describe(store, checkpoint.tensors, path, checkpoint.arguments)
        recipe.began_with += recipe.weights[role].fingerprints
        checkpoints[role] = path.read_bytes()
    return checkpoints


def _adopt_children(store: Store, parent: Model) -> None:
    """Models recorded earlier may have started from this one while it was still untracked."""
    older = {parent.id, *ancestors(store, parent)}
    for model in yolo_models(store):
        if model.id in older:
            continue
        recipe = YOLORecipe.of(store, model)
        for weights in recipe.weights.values():
            if not weights.whole:
                attribute(store, weights)
        if parent.id in recipe.parents():
            recipe.save(store, model)
            store.recording.amend_model(model, parents=[parent.id], gap=recipe.gap())
