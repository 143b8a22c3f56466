"""Losses and accuracies of the forget and held-out samples."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._lightning.tasks import ModuleTask, Task
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.readings import Reading, scorer_for
from lightning_unlearn.evaluation.scores import ACCURACY, ScoringTask
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.methods._approximate.context import Context


@dataclass(frozen=True)
class Scores:
    """A row a sample. Only a task with class labels has ``correct`` and ``classes``."""

    loss: Tensor
    correct: Tensor | None = None
    classes: Tensor | None = None

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, rows: slice | Tensor) -> "Scores":
        labelled = (None if part is None else part[rows] for part in (self.correct, self.classes))
        return Scores(self.loss[rows], *labelled)

    def metrics(self, name: str) -> dict[str, float]:
        means = {"accuracy": self.correct, "loss": self.loss}
        return {f"{name}_{key}": float(v.mean()) for key, v in means.items() if v is not None}


class Scorer:
    """Scores batches that are not yet on the device, in the way that fits the first ones."""

    def __init__(self, context: Context, firsts: Sequence[Batch]) -> None:
        self._context = context
        with torch.no_grad():
            self.reading = _choose(context, firsts)
        self._class_numbers: dict[Hashable, int] = {}

    @property
    def is_slow(self) -> bool:
        """Whether each sample's loss takes a forward pass of its own."""
        return isinstance(self.reading, Reading) and self.reading.kind == "loss"

    @torch.no_grad()
    def score(self, batches: Sequence[Batch]) -> Scores:
        context = self._context
        parts = [context.call(self.reading.score, context.place(batch)) for batch in batches]
        loss = torch.cat([part.loss.cpu().double() for part in parts])
        accuracies = [part.performance for part in parts if part.metric == ACCURACY]
        labels = [part.classes for part in parts]
        if not accuracies or any(part is None for part in (*accuracies, *labels)):
            return Scores(loss)
        correct = torch.cat([torch.as_tensor(part).cpu().double().flatten() for part in accuracies])
        return Scores(loss, correct, torch.cat([self._numbered(part) for part in labels]))

    @torch.no_grad()
    def roughly(self, batches: Sequence[Batch]) -> Scores:
        """Scores whose means are right. Where scoring is slow, each row has its batch's loss."""
        if not self.is_slow:
            return self.score(batches)
        context = self._context
        losses = [
            context.loss(context.place(b)).cpu().double().expand(count_rows(b)) for b in batches
        ]
        return Scores(torch.cat(losses))

    def log_probs(self, batch: Batch) -> Tensor:
        """For a batch on the device, the log-probability of each class, with its graph."""
        log_probs = self._context.call(self.reading.score, batch).log_probs
        if log_probs is None:
            raise UnlearnError(
                f"{type(self.reading).__name__}.score gives no log_probs, and this method needs "
                "each class's probability. Add them to its SampleScores, or use another method."
            )
        return log_probs

    def _numbered(self, classes: Any) -> Tensor:
        if isinstance(classes, Tensor):
            return classes.cpu()
        numbers = self._class_numbers
        return torch.tensor([numbers.setdefault(name, len(numbers)) for name in classes])


def _choose(context: Context, firsts: Sequence[Batch]) -> ScoringTask:
    """The first reading of the model's outputs that agrees with the task's own loss."""
    if isinstance(context.task, ScoringTask):
        # A task whose score is slow, as when it generates text, may offer a quick twin.
        return getattr(context.task, "quick", context.task)
    first = context.place(firsts[0])
    own = float(context.loss(first).mean())
    chosen = Reading(context.task, "loss")
    for reading in _readings(context, firsts):
        with suppress(UnlearnError):
            scores = context.call(reading.score, first)
            # A step that scales its inputs before forward would make every sample look forgotten.
            if not float(scores.loss.mean()) > 2 * abs(own) + 0.05:
                return reading
            # The task's loss may be on another scale, but so many hits are no accident.
            hits = scores.performance if reading.kind == "classes" else None
            if hits is not None and len(hits) >= 10 and hits.float().mean() >= 0.9:
                chosen = reading
    return chosen


def _readings(context: Context, firsts: Sequence[Batch]) -> Iterator[Reading]:
    tasks = [context.task]
    if type(context.task) is ModuleTask:
        tasks.append(ModuleTask(from_step=True))
    for task in tasks:
        try:
            reading = scorer_for(_InContext(context, task), None, nn.Module(), firsts)
        except Exception:
            # Goals can do without predictions, and the loss is known to work.
            continue
        if isinstance(reading, Reading) and reading.kind != "loss":
            yield replace(reading, task=task)


@dataclass
class _InContext:
    """A task that places each batch itself, as the Trainer would."""

    context: Context
    task: Task

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.context.call(self.task.loss, self.context.place(batch))

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        return self.context.call(self.task.predict, self.context.place(batch))
