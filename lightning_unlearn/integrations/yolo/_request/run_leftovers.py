"""Where an erased image lingers in runs: plots, predictions, old weights and exports."""

import glob
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from lightning_unlearn.integrations.yolo._datasets.versions import Catalog
from lightning_unlearn.integrations.yolo._runs.origins import checkpoint_digest
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe, yolo_models
from lightning_unlearn.store import Erased, Leftover, Model, Store
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.numbers import within

_PLOTS = ("train_batch*.jpg", "val_batch*.jpg", "predictions.json", "predictions*_txt")
_NAMED_AFTER_IMAGES = ("labels", "visualizations", "results")
_EXPORT = re.compile(
    r"(best|last|epoch\d+)(\w*_model|\w*"
    r"\.(torchscript|onnx|onnx\.data|engine|mlpackage|mlmodel|aimodel|tflite|pb|mnn))"
)


def run_leftovers(catalog: Catalog, erased: Erased, names: Iterable[str]) -> list[Leftover]:
    """``names`` are the file names of the erased images."""
    store, stems = catalog.store, {glob.escape(Path(name).stem) for name in names}
    pictures = [*_PLOTS, *(f"{kind}/{stem}.*" for kind in _NAMED_AFTER_IMAGES for stem in stems)]
    tainted: dict[Path, list[Model]] = {}
    for model in yolo_models(store):
        if len(store.lineage.tainted(model, erased)):
            tainted.setdefault(Path(YOLORecipe.of(store, model).directory), []).append(model)
    numbers = {model.id for models in tainted.values() for model in models}
    others = (a for a in store.records.artifacts.values() if a.model not in numbers)
    clean = {store.journal.private(artifact.location).get("digest") for artifact in others}
    leftovers: set[Leftover] = set()
    for folder, models in tainted.items():
        leftovers.update(_in_run(store, folder, models, erased, pictures, clean))
    for entry in catalog.entries("validation"):
        if len(within(erased.samples, store.journal.set(entry["images"]))):
            folder = Path(store.journal.private(entry["directory"]))
            leftovers.update(map(_deletable, _matching(folder, pictures)))
    return sorted(leftovers, key=lambda leftover: Path(leftover.path))


def exports_in(folder: Path) -> list[Path]:
    """What lies among a run's weights under a name that Ultralytics gives to exports."""
    return sorted(path for path in folder.glob("weights/*") if _EXPORT.fullmatch(path.name))


def _in_run(
    store: Store,
    folder: Path,
    models: list[Model],
    erased: Erased,
    pictures: list[str],
    clean: set[str | None],
) -> Iterator[Leftover]:
    """Checkpoints are known by their tensors, since another run may have reused the folder."""
    numbers = {model.id for model in models}
    theirs = {seen.weights for seen in store.records.sightings if seen.model in numbers}
    checkpoints = sorted(folder.glob("weights/*.pt"))
    own = [path for path in checkpoints if checkpoint_digest(path) in theirs]
    yield from map(_deletable, own)
    main = {path for path in checkpoints if path.stem in ("best", "last")}
    present = not main.isdisjoint(own)
    # Such a run writes args.yaml first, and overwrites only some of the older files.
    marker = folder / "args.yaml"
    reused = marker.stat().st_mtime if main and not present and marker.exists() else math.inf

    def before_reuse(paths: list[Path]) -> Iterator[Leftover]:
        return (_deletable(path) for path in paths if path.stat().st_mtime < reused)

    for export in before_reuse(_matching(folder / "weights", (p.name for p in exports_in(folder)))):
        if export.digest not in clean:
            # Without its weights beside it, a name is too little evidence to delete on.
            yield export if present else Leftover(export.path, None)
    runs = [run for model in models for run in store.lineage.runs(model)]
    if any(len(store.lineage.held_by_run(run, erased)) for run in runs):
        yield from before_reuse(_matching(folder, pictures))


def _deletable(path: Path) -> Leftover:
    return Leftover(path, file_digest(path))


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    """The files that match, or lie in a folder that does. Links lead nowhere."""
    matches = [path for pattern in patterns for path in folder.glob(pattern)]
    paths = [file for path in matches for file in (path, *path.rglob("*"))]
    real = folder.resolve()
    return [p for p in paths if p.is_file() and p.resolve() == real / p.relative_to(folder)]
