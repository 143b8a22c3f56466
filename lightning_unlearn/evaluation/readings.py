"""Scores for tasks that only have ``loss`` and ``predict``, read from outputs and targets."""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torchmetrics.functional.classification import multiclass_accuracy

from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.agreement import (
    equals_loss,
    follows_loss,
    losses_in_company,
    samples_interact,
)
from lightning_unlearn.evaluation.batches import prepared, target_of
from lightning_unlearn.evaluation.default_task import DefaultTask, own_task
from lightning_unlearn.evaluation.scores import ABSOLUTE_ERROR, SampleScores, ScoringTask
from lightning_unlearn.functional.batches import Batch, copied_batch, count_rows, pick_rows

Kind = Literal["classes", "binary", "values", "loss"]

DESCRIPTIONS = {
    "classes": "Outputs were read as scores for classes; the loss is the cross-entropy.",
    "binary": "Outputs were read as scores for yes-or-no labels; the loss is the cross-entropy.",
    "values": "Outputs were read as predicted values; the loss is the squared error.",
    "loss": "Each sample was scored by the task's own loss.",
}
_ROUNDING = 0.01
_LEAST_LOG_PROB = -1e4
_LEAST_PROB = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Reading:
    """A way to turn a task's outputs into per-sample scores."""

    task: Task
    kind: Kind
    probabilities: bool = False
    """Whether the first outputs all lay from 0 to 1. A later, small batch alone cannot tell."""
    field: Hashable = None
    """Where a batch holds its target, if not in a usual place."""
    in_company: bool = False
    """Whether a sample has a loss only beside others, as under a contrastive loss."""

    def score(self, model: nn.Module, batch: Batch) -> SampleScores:
        if self.in_company:
            return SampleScores(losses_in_company(self.task, model, batch), likelihood=False)
        if self.kind == "loss":
            rows = (pick_rows(batch, [row]) for row in range(count_rows(batch)))
            losses = [self.task.loss(model, row).mean() for row in rows]
            return SampleScores(torch.stack(losses), likelihood=False)
        outputs, target = _outputs(self.task, model, batch), target_of(batch, self.field)
        if outputs is None or not isinstance(target, Tensor):
            raise self._misfit(f"the target is a {type(target).__name__} or the output no tensor")
        outputs, target = outputs.cpu().double(), target.cpu()
        if self.kind == "classes":
            return self._classes(outputs, target)
        if len(outputs) != len(target) or outputs.numel() != target.numel():
            raise self._misfit(_shapes(outputs, target))
        read = self._binary if self.kind == "binary" else _values
        return read(outputs.reshape(len(target), -1), target.reshape(len(target), -1))

    def _classes(self, outputs: Tensor, target: Tensor) -> SampleScores:
        if outputs.ndim == 2 and target.shape == outputs.shape:
            target = target.argmax(1)
        if outputs.ndim != 2 or outputs.shape[1] < 2 or target.numel() != len(outputs):
            raise self._misfit(_shapes(outputs, target))
        labels, width = target.flatten().long(), outputs.shape[1]
        if (stray := labels[(labels < 0) | (labels >= width)]).numel():
            raise self._misfit(f"the label {int(stray[0])} is not among the {width} outputs")
        # A row of logits adds up to about 1 now and then, but hardly ever to exactly 1.
        are_shares = _are_distributions(outputs, _ROUNDING if self.probabilities else 1e-6)
        logits = outputs.clamp_min(_LEAST_PROB).log() if are_shares else outputs
        logits = torch.where(logits == -torch.inf, _LEAST_LOG_PROB, logits)
        prediction = logits.argmax(1)
        correct = multiclass_accuracy(
            prediction[:, None], labels[:, None], width, "micro", 1, "samplewise", None, False
        )
        return SampleScores(
            loss=-F.logsigmoid(_log_odds(logits, labels)),
            performance=correct,
            classes=labels,
            attacks={"confidence": _log_odds(logits, prediction)},
            log_probs=logits.log_softmax(1),
            prediction=logits.softmax(1),
            target=labels,
        )

    def _binary(self, outputs: Tensor, target: Tensor) -> SampleScores:
        if not _is_zero_or_one(target):
            raise self._misfit("a target is neither 0 nor 1")
        if self.probabilities and ((outputs < 0) | (outputs > 1)).any():
            raise self._misfit("the first outputs were probabilities, and these are not")
        logits = outputs.logit(eps=1e-12) if self.probabilities else outputs
        labels = target.long()
        return SampleScores(
            loss=-F.logsigmoid(logits * (2 * labels - 1)).mean(1),
            performance=((logits > 0) == labels).double().mean(1),
            classes=labels[:, 0] if labels.shape[1] == 1 else None,
            attacks={"confidence": logits.abs().mean(1)},
            log_probs=torch.stack([F.logsigmoid(-logits), F.logsigmoid(logits)], -1),
            prediction=logits.sigmoid().squeeze(1),
            target=labels.squeeze(1),
        )

    def _misfit(self, cause: str) -> UnlearnError:
        return UnlearnError(
            f"A batch cannot be read as kind={self.kind!r}: {cause}. Pass kind= (one of "
            f"{', '.join(get_args(Kind))}), or task= with score(model, batch)."
        )


def check_task(task: object, kind: object) -> None:
    if kind is not None and kind not in get_args(Kind):
        raise UnlearnError(f"kind={kind!r} is unknown. Use one of {', '.join(get_args(Kind))}.")
    if task is not None and not isinstance(task, Task | ScoringTask):
        raise UnlearnError(
            f"task={task!r} is not a task. Pass an object with loss(model, batch) and "
            "predict(model, batch), or with score(model, batch)."
        )


def scorer_for(
    task: Task | ScoringTask | None,
    kind: Kind | None,
    model: nn.Module,
    batches: Sequence[Batch],
    datamodule: LightningDataModule | None = None,
) -> ScoringTask:
    """The task itself if it scores samples, else the reading that fits these first batches."""
    task = task or own_task(model)
    if isinstance(task, ScoringTask):
        return task
    batches = [prepared(model, batch, datamodule) for batch in batches]
    reading = reading_for(task or DefaultTask(), model, batches, kind)
    reading = reading if task else _forward_or_step(reading, model, batches)
    if kind is None and _is_contradicted(reading, model, batches):
        reading = Reading(reading.task, "loss")
    if reading.kind != "loss":
        return reading
    interact = any(samples_interact(reading.task, model, batch) for batch in batches)
    return replace(reading, in_company=interact)


def reading_for(
    task: Task,
    model: nn.Module,
    batches: list[Batch],
    kind: Kind | None = None,
    field: Hashable = None,
) -> Reading:
    """What the shapes and values of the outputs and targets suggest."""
    targets = [target_of(batch, field) for batch in batches]
    if kind == "loss" or not all(isinstance(target, Tensor) for target in targets):
        return Reading(task, kind or "loss")
    try:
        outputs = [_outputs(task, model, batch) for batch in batches]
    except NotImplementedError:  # A LightningModule need not have a forward.
        return Reading(task, "loss")
    tensors = [output for output in outputs if output is not None]
    kinds = set(map(_kind_of, tensors, targets)) if len(tensors) == len(outputs) else {"loss"}
    # One batch of regression targets may hold only 0 and 1 by chance, so the widest kind wins.
    order: tuple[Kind, ...] = ("loss", "values", "binary", "classes")
    chosen: Kind = kind or next(candidate for candidate in order if candidate in kinds)
    return Reading(task, chosen, all(map(_are_probabilities, tensors)), field)


def _forward_or_step(reading: Reading, model: nn.Module, batches: list[Batch]) -> Reading:
    """A step that scales its inputs before ``forward`` would make every sample look forgotten."""
    if reading.kind == "loss":
        return reading
    try:
        plain = [reading.score(model, copied_batch(batch)) for batch in batches]
        if not all(map(_is_poor, plain)):
            return reading
        stepped = replace(reading, task=DefaultTask(from_step=True))
        losses = [stepped.score(model, copied_batch(batch)).loss for batch in batches]
    except Exception:
        # The step is only a second opinion, and a fault in forward is reported when it is scored.
        return reading
    is_better = any(
        new.mean() < old.loss.mean() / 2 for new, old in zip(losses, plain, strict=True)
    )
    return stepped if is_better else reading


def _is_poor(scores: SampleScores) -> bool:
    """Whether the loss is even a fifth of a guess's. The step is not run without such a cause."""
    if scores.log_probs is None:
        return bool(scores.loss.mean() > scores.target.double().var(correction=0) / 5)
    return bool(scores.loss.mean() > math.log(scores.log_probs.shape[-1]) / 5)


def _kind_of(outputs: Tensor, target: Tensor) -> Kind:
    if outputs.ndim == 2 and outputs.shape[1] > 1:
        if target.numel() == len(outputs) and not target.is_floating_point():
            return "classes"
        if target.shape == outputs.shape and _are_distributions(target):
            return "classes"
    if outputs.numel() != target.numel() or len(outputs) != len(target):
        return "loss"
    return "binary" if _is_zero_or_one(target) else "values"


def _is_contradicted(reading: Reading, model: nn.Module, batches: list[Batch]) -> bool:
    """Whether outputs that look like scores for classes are something else, such as embeddings."""
    if reading.kind != "classes":
        return False
    try:
        scores = [reading.score(model, copied_batch(batch)) for batch in batches]
    except UnlearnError:
        # There may be more labels than an embedding has dimensions.
        scores = []
    if not all(map(_is_poor, scores)):
        return False
    try:
        reading.task.loss(model, copied_batch(batches[0]))
    except Exception:
        # The loss is only a second opinion, and a model need not have one.
        return False
    for agrees in (equals_loss, follows_loss):
        with suppress(Exception):
            if all(agrees(reading, model, batch) for batch in batches):
                return False
    return True


def _outputs(task: Task, model: nn.Module, batch: Batch) -> Tensor | None:
    outputs = task.predict(model, batch)
    if isinstance(outputs, Mapping):
        outputs = outputs.get("logits")
    elif isinstance(outputs, list | tuple) and outputs:
        outputs = outputs[0]
    return torch.atleast_1d(outputs) if isinstance(outputs, Tensor) else None


def _values(outputs: Tensor, target: Tensor) -> SampleScores:
    error = outputs - target
    return SampleScores(
        loss=error.square().mean(1),
        performance=error.abs().mean(1),
        metric=ABSOLUTE_ERROR,
        prediction=outputs.squeeze(1),
        target=target.squeeze(1),
        likelihood=False,
    )


def _log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log p/(1-p) of each row's label. Unlike p, it does not round to 1 for memorised rows."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return own - logits.scatter(1, labels[:, None], -torch.inf).logsumexp(1)


def _is_zero_or_one(target: Tensor) -> bool:
    return bool(((target == 0) | (target == 1)).all())


def _are_probabilities(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _are_distributions(values: Tensor, tolerance: float = _ROUNDING) -> bool:
    excess = (values.double().sum(-1) - 1).abs()
    return _are_probabilities(values) and bool((excess < tolerance).all())


def _shapes(outputs: Tensor, target: Tensor) -> str:
    return f"the outputs have the shape {tuple(outputs.shape)}, the target {tuple(target.shape)}"
