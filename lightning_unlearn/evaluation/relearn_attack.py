"""The relearning attack: does a little fine-tuning on other data bring the forget set back?"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import cycle

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import Samples, prepared
from lightning_unlearn.evaluation.models import ORIGINAL, Models
from lightning_unlearn.evaluation.score_pass import SetScores, collect
from lightning_unlearn.evaluation.scores import ScoringTask
from lightning_unlearn.evaluation.side_effects import on_copied_weights, own_randomness
from lightning_unlearn.functional.batches import Batch, count_rows, pick_rows
from lightning_unlearn.functional.checkpointing import without_reentry

_CHECKPOINTS = 5


@dataclass(frozen=True)
class Relearning:
    """Settings of a test of whether erased samples were only hidden, for ``evaluate``.

    A copy of the weights is fine-tuned with Adam on other data. If it then does better on the
    erased samples than a retrained model does after the same steps, it still held them.

    Attributes:
        data: Unrelated or retained samples to fine-tune on. By default, the first of ``retain``.
        samples: How many of them to use.
        steps: The number of optimiser steps.
        lr: Adam's learning rate.

    Raises:
        UnlearnError: If ``samples``, ``steps`` or ``lr`` is not a number above 0.
    """

    data: Samples | None = None
    samples: int = 256
    steps: int = 50
    lr: float = 1e-3

    def __post_init__(self) -> None:
        for name in ("samples", "steps", "lr"):
            value = getattr(self, name)
            if not isinstance(value, float | int if name == "lr" else int) or not value > 0:
                raise UnlearnError(f"Relearning({name}={value!r}) must be a number above 0.")

    def first_samples(self, batches: Iterable[Batch]) -> list[Batch]:
        """The first of ``batches``, cut off after ``samples`` samples."""
        taken, wanted = [], self.samples
        for batch in batches:
            size = count_rows(batch)
            taken.append(batch if size <= wanted else pick_rows(batch, range(wanted)))
            wanted -= size
            if wanted <= 0:
                break
        return taken


@dataclass(frozen=True)
class RelearningRun:
    steps: Sequence[int]
    curves: np.ndarray
    """Performance (else loss) on the forget set: a row a model, a column a checkpoint."""
    at_peak: np.ndarray
    """Each sample's value at its model's best checkpoint. The original's rows are NaN."""


def relearn(
    attack: Relearning,
    data: Sequence[Batch],
    forget: Sequence[Batch],
    before: SetScores,
    models: Models,
    scorer: ScoringTask,
    seed: int,
) -> RelearningRun:
    """Attack every model but the original, each with the same batches and random numbers."""
    steps = np.unique(np.linspace(0, attack.steps, _CHECKPOINTS + 1).round().astype(int)).tolist()
    start = before.headline
    history = np.full((len(start), len(steps), len(before)), np.nan)
    for row, (model, role) in enumerate(zip(models.modules, models.roles, strict=True)):
        if role == ORIGINAL:
            continue
        alone = Models([model], [f"fine-tuned {role}"], [models.hashes[row]], models.datamodule)
        history[row, 0] = start[row]
        with (
            own_randomness(seed),
            torch.enable_grad(),
            without_reentry(),
            on_copied_weights(model) as weights,
        ):
            if not weights:
                raise UnlearnError("The model has no parameters, so it cannot be fine-tuned.")
            optimizer = torch.optim.Adam(weights, attack.lr)
            for step, batch in zip(range(1, attack.steps + 1), cycle(data)):
                placed = prepared(model, batch, models.datamodule)
                _descend(optimizer, _loss(scorer, model, placed))
                if step in steps:
                    scores = collect("forget", forget, alone, scorer)
                    history[row, steps.index(step)] = scores.headline[0]
    curves = np.average(history, axis=2, weights=before.weight)
    better = 1 if before.metric and before.metric.higher_is_better else -1
    peaks = (better * curves).argmax(1)
    return RelearningRun(steps, curves, history[np.arange(len(history)), peaks])


def _loss(scorer: ScoringTask, model: nn.Module, batch: Batch) -> Tensor:
    # A task's own score may generate text, which is slow and has no gradient.
    if hasattr(scorer, "loss"):
        return scorer.loss(model, batch)
    return scorer.score(model, batch).loss.mean()


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    if not loss.requires_grad:
        raise UnlearnError("The model's loss has no gradient, so it cannot be fine-tuned.")
    weights = optimizer.param_groups[0]["params"]
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = None if gradient is None else gradient.to_dense()
    optimizer.step()
