"""What the store holds of a run: its name, its images and its files."""

from collections.abc import Iterable
from pathlib import Path

from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo._runs.origins import (
    checkpoint_digest,
    has_had,
    record_weights,
    sighting_of,
)
from lightning_unlearn.integrations.yolo._runs.recipes import KIND, YOLORecipe
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.numbers import as_set


def default_name(store: Store, directory: Path) -> str:
    """The run's folder, with as many of those above it as tell it apart from other runs."""
    runs = (model for model in store.lineage.live() if model.kind == KIND)
    folders = {model.name: YOLORecipe.of(store, model).directory for model in runs}
    parts = [part.replace("@", "_") for part in directory.parts]
    names = ("/".join(parts[-depth:]) for depth in range(1, len(parts) + 1))
    return next((n for n in names if folders.get(n) in (None, str(directory))), "/".join(parts))


def record_copy(store: Store, path: object) -> None:
    """Note a file that is met in passing, if it is a recorded checkpoint under another path."""
    digest = checkpoint_digest(Path(str(path)))
    if digest and (seen := sighting_of(store, digest)):
        model, file = store.lineage.model(seen.model), Path(str(path)).resolve()
        if file.parent != YOLORecipe.of(store, model).checkpoint().parent:
            store.artifacts.add(file, model)


def begin_run(
    store: Store, model: Model, trained: Iterable[str], validated: Iterable[str]
) -> RunRecord:
    """Every image on offer counts as seen: a batch does not name its mosaic's other images."""
    recording = store.recording
    with store.journal.transaction():
        members = as_set(store.registry.register("sample", trained))
        val_members = as_set(store.registry.register("sample", validated))
        run = recording.begin_run(model, members=members, val_members=val_members)
        recording.add_visits(run, "train", 0, [members])
        recording.add_visits(run, "validate", 0, [val_members])
        # Validation picks best.pt, and may stop the run early.
        recording.mark_steered(run)
    return run


def record_checkpoints(store: Store, model: Model, recipe: YOLORecipe, *extra: Path) -> str:
    """Finish the model's latest run. Returns the digest of its best, or else last, weights."""
    paths = [recipe.checkpoint("best"), recipe.checkpoint("last"), *extra]
    digests = []
    for path in dict.fromkeys(path for path in paths if path.is_file()):
        tensors = read_checkpoint(path).tensors
        digests.append(record_weights(store, model, tensors, recipe, final=True))
        store.artifacts.add(path, model)
    store.recording.finish_run(store.lineage.runs(model)[-1], weights=digests[0])
    return digests[0]


def record_validation(store: Store, directory: Path, images: Iterable[str]) -> None:
    journal = store.journal
    with journal.transaction():
        journal.append(
            "yolo.validation",
            directory=journal.put_private(str(directory)),
            images=journal.put_set(as_set(store.registry.register("sample", images))),
        )


def verified_checkpoint(store: Store, model: Model, name: str = "best") -> Path | None:
    """One of a model's checkpoints, if the file still holds what its training wrote."""
    path = YOLORecipe.of(store, model).checkpoint(name)
    return path if has_had(store, model, checkpoint_digest(path)) else None
