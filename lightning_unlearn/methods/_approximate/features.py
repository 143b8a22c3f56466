"""A classifier's features: what its last linear layer takes in."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.scorer import Scorer


class Pass(NamedTuple):
    """One batch through the model, a row a sample, all on the features' device."""

    features: Tensor
    log_probs: Tensor
    classes: Tensor


def forward_pass(context: Context, scorer: Scorer, batch: Batch) -> Pass:
    last: list[Tensor] = []

    def remember(layer: nn.Module, inputs: Any, output: Any) -> None:
        last[:] = inputs[:1]

    with ExitStack() as stack:
        # By attribute, so that a LoRA layer counts, which ends after its own linear parts.
        for layer in context.model.modules():
            if hasattr(layer, "in_features") and hasattr(layer, "out_features"):
                stack.enter_context(layer.register_forward_hook(remember))
        scores = scorer.with_graph(batch)
    log_probs = scorer.log_probs_in(scores)
    if not last or last[0].shape[:-1] != log_probs.shape[:1]:
        raise UnlearnError(
            "This method moves the features that go into a last nn.Linear, a row a sample, and "
            f"{type(context.model).__name__} has no such layer. Use another method."
        )
    if not isinstance(scores.classes, Tensor):
        raise UnlearnError(
            "This method needs each class's number, and the task's score gives names. Give its "
            "classes as a tensor, or use another method."
        )
    features = widened(last[0])
    return Pass(features, log_probs.to(features), scores.classes.to(features.device))


def require_movable_features(context: Context, scorer: Scorer, batch: Batch, *, lora: bool) -> Pass:
    with torch.enable_grad():
        seen = forward_pass(context, scorer, batch)
    if not (lora or seen.features.requires_grad):
        raise UnlearnError(
            "This method moves the features that go into the last linear layer, and no trainable "
            f"layer of {type(context.model).__name__} comes before that. Use another method."
        )
    return seen


@torch.no_grad()
def features_by_class(
    context: Context, scorer: Scorer, batches: Iterable[Batch]
) -> tuple[Tensor, list[Tensor]]:
    """The classes that occur, and the features of each one's samples."""
    passes = [forward_pass(context, scorer, context.place(batch)) for batch in batches]
    features = torch.cat([each.features for each in passes])
    classes = torch.cat([each.classes for each in passes])
    return classes.unique(), [features[classes == label] for label in classes.unique()]


def nearest_other(distances: Tensor, classes: Tensor, own: Tensor) -> Tensor:
    """For each row, the column of the nearest among ``classes`` that is not its ``own`` class."""
    return distances.masked_fill(own[:, None] == classes, torch.inf).argmin(1)
