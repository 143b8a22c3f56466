"""A recorded training as its user sees it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe
from lightning_unlearn.store import Model, Store


@dataclass(frozen=True)
class TrainedModel:
    """A recorded training.

    Attributes:
        name: ``detector``, or ``detector@1`` for an earlier training under that name.
        state: ``current``, ``earlier``, ``unfinished``, ``replaced`` or ``retired``.
        task: Ultralytics' task, such as ``detect`` or ``classify``.
        version: The name of the dataset version that it was trained on.
        weights: Its best checkpoint, or else its last.
        parents: The recorded models whose weights it started or learnt from.
        arguments: The arguments of its training, less those that are paths.
        metrics: The scores of its final validation. An imported run has none.
        inferred: Why its lineage is not certain, if it is not.
    """

    name: str
    state: str
    task: str
    version: str
    weights: Path
    parents: list[str]
    arguments: dict[str, Any]
    metrics: dict[str, float]
    inferred: str | None


def describe_model(store: Store, model: Model) -> TrainedModel:
    recipe, lineage = YOLORecipe.of(store, model), store.lineage
    return TrainedModel(
        model.label,
        model.state,
        recipe.task,
        recipe.version,
        recipe.checkpoint(),
        [parent.label for parent in lineage.parents(model)],
        recipe.arguments,
        recipe.metrics,
        lineage.gap(model),
    )
