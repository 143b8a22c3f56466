"""The forging attack of Thudi et al. (arXiv 2110.11891): why weights cannot prove an erasure.

A dishonest operator keeps the weights that were trained on a sample, and rewrites the log so
that the sample is in no batch. Training on the forged log lands so near those weights that a
verifier with a tolerance accepts it. A bitwise replay does not.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from lightning_unlearn.errors import UnlearnError, some

LossFunction = Callable[[Any, Any], Tensor]


@dataclass(frozen=True)
class Forgery:
    """A log of batches that hides some rows, and how nearly it explains the real weights."""

    batches: list[list[int]]
    """The forged log: the rows of each step, none of them hidden."""
    step_errors: dict[int, float]
    """For each swapped step, the distance between where it and the real step land."""
    weights: dict[str, Tensor]
    """The real weights, trained on the hidden rows, that the forged log is meant to explain."""
    distance: float
    """From those weights to the ones that the forged log really gives, in Euclidean norm."""

    def accepted_within(self, tolerance: float) -> bool:
        """Give the verdict of a verifier that replays the forged log and allows some error.

        Args:
            tolerance: The largest Euclidean distance between the weights that it accepts.

        Returns:
            Whether that verifier is fooled.
        """
        return self.distance <= tolerance


def forge(
    model: nn.Module,
    loss_fn: LossFunction,
    dataset: Any,
    batches: Sequence[Sequence[int]],
    hidden: Collection[int],
    *,
    lr: float,
    candidates: int = 400,
    whole_batches: bool = False,
    collate_fn: Callable[[list[Any]], Any] = default_collate,
    seed: int = 0,
) -> Forgery:
    """Hide rows from the log of a run of plain SGD.

    Args:
        model: Holds the run's starting weights. It is not changed.
        loss_fn: ``loss_fn(model, batch)`` is the batch's mean loss.
        dataset: The map-style dataset that was trained on.
        batches: The real log: the dataset's rows in each step.
        hidden: The rows to hide.
        lr: The run's learning rate.
        candidates: How many batches to draw for each step that holds a hidden row. The one
            whose step lands nearest to the real one is kept.
        whole_batches: Draw every row of a candidate, as the paper does. By default only the
            hidden rows are drawn again, which lands nearer.
        collate_fn: Joins a list of rows into a batch.
        seed: Decides the candidates, and each step's dropout masks.

    Returns:
        The forged log, and the distance between its weights and the real ones.

    Raises:
        UnlearnError: If no batch holds a hidden row, too few other rows remain to fill a batch,
            or ``candidates`` is below 1.
    """
    hidden = {int(row) for row in hidden}
    real = [[int(row) for row in batch] for batch in batches]
    if candidates < 1:
        raise UnlearnError(f"candidates={candidates} leaves nothing to choose from. Use 1 or more.")
    if not any(hidden.intersection(batch) for batch in real):
        raise UnlearnError(f"No batch holds the rows [{some(hidden)}]. Hide a row that was used.")
    others = [row for row in range(len(dataset)) if row not in hidden]
    draws = Random(seed)
    honest, replayed = (_Descent(model, loss_fn, dataset, collate_fn, lr) for _ in range(2))
    forged, step_errors = [], {}
    for step, batch in enumerate(real):
        claimed = batch
        if hidden.intersection(batch):
            swapped = set(batch) if whole_batches else hidden
            options = [_swap(batch, swapped, others, draws) for _ in range(candidates)]
            step_errors[step], claimed = honest.nearest(batch, options, seed + step)
        honest.step(batch, seed + step)
        replayed.step(claimed, seed + step)
        forged.append(claimed)
    distance = _distance(honest.parameters, replayed.parameters)
    return Forgery(forged, step_errors, honest.model.state_dict(), distance)


def _swap(batch: list[int], swapped: set[int], others: list[int], draws: Random) -> list[int]:
    kept = set(batch) - swapped
    if len(others) < len(batch):
        raise UnlearnError(
            f"Only {len(others)} rows are not hidden, too few to fill a batch of {len(batch)}. "
            "Use smaller batches, or hide fewer rows."
        )
    fresh = (row for row in draws.sample(others, len(batch)) if row not in kept)
    return [row if row in kept else next(fresh) for row in batch]


class _Descent:
    """Plain SGD on a copy of a model."""

    def __init__(
        self, model: nn.Module, loss_fn: LossFunction, dataset: Any, collate_fn: Any, lr: float
    ) -> None:
        self.model = deepcopy(model)
        self.parameters = [value for value in self.model.parameters() if value.requires_grad]
        self._loss = lambda rows: loss_fn(self.model, collate_fn([dataset[row] for row in rows]))
        self._lr = lr

    def step(self, rows: list[int], seed: int) -> None:
        gradients = self._gradients(rows, seed)
        with torch.no_grad():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.add_(gradient, alpha=-self._lr)

    def nearest(
        self, rows: list[int], options: list[list[int]], seed: int
    ) -> tuple[float, list[int]]:
        with _buffers_kept(self.model):
            target = self._gradients(rows, seed)
            return min(
                (self._lr * _distance(target, self._gradients(option, seed)), option)
                for option in options
            )

    def _gradients(self, rows: list[int], seed: int) -> Sequence[Tensor]:
        # The real and the forged step get the same dropout masks, as they would in a replay.
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            torch.default_generator.manual_seed(seed)
            return torch.autograd.grad(self._loss(rows), self.parameters, materialize_grads=True)


@contextmanager
def _buffers_kept(model: nn.Module) -> Iterator[None]:
    before = [(buffer, buffer.clone()) for buffer in model.buffers()]
    yield
    for buffer, value in before:
        buffer.copy_(value)


@torch.no_grad()
def _distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    pairs = zip(first, second, strict=True)
    return sum(float((a - b).double().square().sum()) for a, b in pairs) ** 0.5
