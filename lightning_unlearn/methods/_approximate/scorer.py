"""Losses and accuracies of the forget and held-out samples."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._lightning.tasks import ModuleTask, Task, target_field
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.agreement import equals_loss, follows_loss, samples_interact
from lightning_unlearn.evaluation.readings import Reading, reading_for
from lightning_unlearn.evaluation.scores import ACCURACY, SampleScores, ScoringTask
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.methods._approximate.context import Context


@dataclass(frozen=True)
class Scores:
    """A row a sample.

    Attributes:
        correct: Only for a task with one class a sample, as is ``classes``.
        labels: Only for a task with several yes-or-no labels a sample, with a column for each.
        said: What the model answered, in the form of ``classes`` or ``labels``.
    """

    loss: Tensor
    correct: Tensor | None = None
    classes: Tensor | None = None
    labels: Tensor | None = None
    said: Tensor | None = None

    def __len__(self) -> int:
        return len(self.loss)

    def __getitem__(self, rows: slice | Tensor) -> "Scores":
        labelled = (self.correct, self.classes, self.labels, self.said)
        return Scores(self.loss[rows], *(None if part is None else part[rows] for part in labelled))

    def metrics(self, name: str) -> dict[str, float]:
        means = {"accuracy": self.correct, "loss": self.loss}
        return {f"{name}_{key}": float(v.mean()) for key, v in means.items() if v is not None}

    def present(self) -> Tensor:
        """The classes or labels that some sample has."""
        if self.labels is not None:
            return self.labels.any(0).nonzero().flatten()
        return torch.zeros(0, dtype=torch.long) if self.classes is None else self.classes.unique()

    def have(self, classes: Tensor) -> Tensor:
        """Whether each sample has each of these classes or labels, a column for each."""
        return _columns(self.classes if self.labels is None else self.labels, classes, len(self))

    def are_given(self, classes: Tensor) -> Tensor:
        """The same for the model's answers."""
        return _columns(self.said, classes, len(self))


class Scorer:
    """Scores batches that are not yet on the device, in the way that fits the first ones."""

    def __init__(self, context: Context, firsts: Sequence[Batch]) -> None:
        self._context = context
        with torch.no_grad():
            self.reading = _choose(context, firsts)
        self._class_numbers: dict[Hashable, int] = {}

    @property
    def has_only_loss(self) -> bool:
        """Whether the outputs cannot be read, so that one pass gives only a batch's mean loss."""
        return isinstance(self.reading, Reading) and self.reading.kind == "loss"

    @property
    def samples_interact(self) -> bool:
        """Whether only a batch has a loss, which then stands for each of its rows."""
        return isinstance(self.reading, Reading) and self.reading.in_company

    @property
    def target_field(self) -> Hashable:
        """Where a batch holds its target. None for the usual places."""
        return self.reading.field if isinstance(self.reading, Reading) else None

    @torch.no_grad()
    def score(self, batches: Sequence[Batch]) -> Scores:
        if self.samples_interact:
            return self.roughly(batches)
        parts = [self.with_graph(self._context.place(batch)) for batch in batches]
        loss = torch.cat([part.loss.cpu().double() for part in parts])
        if any(part.metric != ACCURACY or part.performance is None for part in parts):
            return Scores(loss)
        if all(part.classes is not None for part in parts):
            correct, classes, said = map(torch.cat, zip(*map(self._answers, parts), strict=True))
            return Scores(loss, correct, classes, said=said)
        if all(map(_has_several_labels, parts)):
            labels = torch.cat([part.target.cpu() > 0.5 for part in parts])
            return Scores(loss, labels=labels, said=torch.cat(list(map(_said_labels, parts))))
        return Scores(loss)

    @torch.no_grad()
    def roughly(self, batches: Sequence[Batch]) -> Scores:
        """Scores whose means are right. Where scoring is slow, each row has its batch's loss."""
        if not self.has_only_loss:
            return self.score(batches)
        context = self._context
        losses = [
            context.loss(context.place(b)).cpu().double().expand(count_rows(b)) for b in batches
        ]
        return Scores(torch.cat(losses))

    def with_graph(self, batch: Batch) -> SampleScores:
        """The scores of a batch on the device, which can be differentiated."""
        return self._context.call(self.reading.score, batch)

    def log_probs(self, batch: Batch) -> Tensor:
        """For a batch on the device, the log-probability of each class, with its graph."""
        return self.log_probs_in(self.with_graph(batch))

    def log_probs_in(self, scores: SampleScores) -> Tensor:
        if scores.log_probs is None:
            raise UnlearnError(
                f"{type(self.reading).__name__}.score gives no log_probs, and this method needs "
                "each class's probability. Add them to its SampleScores, or use another method."
            )
        return scores.log_probs.flatten(1)

    def _answers(self, part: SampleScores) -> tuple[Tensor, Tensor, Tensor]:
        """Whether each row is right, its class, and the class that it was given or -1."""
        correct = torch.as_tensor(part.performance).cpu().double().flatten()
        wrong = torch.full((len(correct),), -1)
        if isinstance(part.classes, Tensor):
            classes = part.classes.cpu()
            if part.log_probs is not None:
                likeliest = part.log_probs.flatten(1).argmax(1).cpu()
                wrong = torch.where(likeliest == classes, wrong, likeliest)
        else:
            numbers, names = self._class_numbers, part.classes or ()
            classes = torch.tensor([numbers.setdefault(name, len(numbers)) for name in names])
        return correct, classes, torch.where(correct > 0.5, classes, wrong)


def _columns(values: Tensor | None, classes: Tensor, rows: int) -> Tensor:
    if values is None:
        return torch.zeros(rows, len(classes), dtype=torch.bool)
    return values[:, classes] if values.ndim == 2 else values[:, None] == classes


def _has_several_labels(part: SampleScores) -> bool:
    pair = (part.prediction, part.target)
    return (
        all(isinstance(x, Tensor) and x.ndim == 2 for x in pair) and pair[0].shape == pair[1].shape
    )


def _said_labels(part: SampleScores) -> Tensor:
    """Without log-probabilities, the predictions are taken for logits."""
    said = part.prediction > 0 if part.log_probs is None else part.log_probs.argmax(-1) > 0
    return said.cpu()


def _choose(context: Context, firsts: Sequence[Batch]) -> ScoringTask:
    """The first reading of the model's outputs that agrees with the task's own loss."""
    if isinstance(context.task, ScoringTask):
        # A task whose score is slow, as when it generates text, may offer a quick twin.
        return getattr(context.task, "quick", context.task)
    batches = [context.place(batch) for batch in firsts]
    context.loss(batches[0])
    for agrees in (equals_loss, follows_loss):
        for reading in _readings(context, batches):
            # Goals can do without predictions, and the loss is known to work.
            with suppress(Exception):
                if all(context.call(partial(agrees, reading), batch) for batch in batches):
                    return reading
    interact = any(context.call(partial(samples_interact, context.task), b) for b in batches)
    return Reading(context.task, "loss", in_company=interact)


def _readings(context: Context, batches: list[Batch]) -> Iterator[Reading]:
    for task, field in _ways_to_predict(context, batches[-1]):
        try:
            reading = reading_for(_InContext(context, task), nn.Module(), batches, field=field)
        except Exception:
            continue
        if reading.kind != "loss":
            yield replace(reading, task=task)


def _ways_to_predict(context: Context, batch: Batch) -> Iterator[tuple[Task, Hashable]]:
    yield context.task, None
    if type(context.task) is ModuleTask:
        yield ModuleTask(from_step=True), context.call(target_field, batch)


@dataclass
class _InContext:
    """A task that runs the context's model, at the Trainer's precision."""

    context: Context
    task: Task

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.context.call(self.task.loss, batch)

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        return self.context.call(self.task.predict, batch)
