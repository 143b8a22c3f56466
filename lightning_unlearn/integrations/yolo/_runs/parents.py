"""Where the starting weights of a training came from, and whether they may be used."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.integrations.yolo._runs.origins import (
    Tensors,
    marks_of,
    origins,
    sighting_of,
    weights_digest,
)
from lightning_unlearn.integrations.yolo._runs.recipes import KIND, SourceWeights, YOLORecipe
from lightning_unlearn.store import Model, Store


def describe(
    store: Store, tensors: Tensors, path: object, arguments: Mapping[str, Any] | None
) -> SourceWeights:
    """``path`` and ``arguments`` are those of the checkpoint that the tensors were read from."""
    name = Path(str(path)).name if path else "weights in memory"
    weights = SourceWeights(name, weights_digest(tensors), marks_of(tensors), [])
    weights.checkpoint = Path(name).stem
    if data := found_above((arguments or {}).get("data"), Path(str(path)).absolute()):
        weights.local_data = os.path.abspath(data)
    attribute(store, weights)
    return weights


def found_above(named: object, path: Path) -> Path | None:
    """A relative path was relative to where a run was started, which is above the run's files."""
    if not named or not isinstance(named, str | Path):
        return None
    candidates = (folder / named for folder in (*path.parents, Path.cwd()))
    return next((candidate for candidate in candidates if os.path.exists(candidate)), None)


def attribute(store: Store, weights: SourceWeights) -> None:
    """Look for the recorded models that these weights came from."""
    models = store.records.models
    seen = sighting_of(store, weights.digest)
    if seen is None:
        weights.parents = [parent.id for parent in origins(store, weights.fingerprints)]
        return
    weights.parents, weights.whole, weights.local_data = [seen.model], True, None
    if seen.final and weights.checkpoint not in ("best", "last"):
        weights.checkpoint = "best" if seen.weights == models[seen.model].weights else "last"


def untracked_bases(store: Store, model: Model) -> list[str]:
    """The names of the untracked weights behind a model."""
    own = YOLORecipe.of(store, model).weights.values() if model.kind == KIND else ()
    names = [weights.name for weights in own if not weights.parents]
    names += [name for p in store.lineage.parents(model) for name in untracked_bases(store, p)]
    return list(dict.fromkeys(names))


def refuse_tainted(store: Store, models: Iterable[Model]) -> None:
    erased = store.erasures.all()
    for model in models:
        if held := len(store.lineage.tainted(model, erased)):
            latest = store.lineage.latest(model)
            mend = "Finish the request with project.unlearn(), and use the new weights"
            if latest.live and not len(store.lineage.tainted(latest, erased)):
                mend = f"Use its successor, {str(YOLORecipe.of(store, latest).checkpoint())!r}"
            raise UnlearnError(
                f"This training would learn from weights of {model.label!r}, which were exposed "
                f"to {counted(held, 'erased image')}. {mend}."
            )
