"""Writing the images and the files of a run into the store."""

from collections.abc import Iterable
from pathlib import Path

from lightning_unlearn.integrations.yolo.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo.origins import record_weights
from lightning_unlearn.integrations.yolo.recipes import Recipe
from lightning_unlearn.store import Model, Run, Store
from lightning_unlearn.store.numbers import as_set


def begin_run(store: Store, model: Model, trained: Iterable[str], validated: Iterable[str]) -> Run:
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


def record_checkpoints(store: Store, model: Model, recipe: Recipe, *extra: Path) -> str:
    """Finish the model's latest run. Returns the digest of its best, or else last, weights."""
    paths = [recipe.checkpoint("best"), recipe.checkpoint("last"), *extra]
    digests = []
    for path in dict.fromkeys(path for path in paths if path.is_file()):
        tensors = read_checkpoint(path).tensors
        digests.append(record_weights(store, model, tensors, recipe, final=True))
        store.artifacts.add(path, model)
    store.recording.finish_run(store.lineage.runs(model)[-1], weights=digests[0])
    return digests[0]
