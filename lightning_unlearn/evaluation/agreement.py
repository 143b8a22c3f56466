"""Whether a way of scoring samples says the same as the task's own loss."""

import math
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.evaluation.batches import target_of, with_target
from lightning_unlearn.evaluation.scores import SampleScores
from lightning_unlearn.functional.batches import Batch, copied_batch, count_rows, pick_rows

if TYPE_CHECKING:
    from lightning_unlearn.evaluation.readings import Reading

_ROWS_TRIED_ALONE = 16


def equals_loss(reading: "Reading", model: nn.Module, batch: Batch) -> bool:
    read = float(reading.score(model, copied_batch(batch)).loss.mean())
    return abs(_loss(reading.task, model, batch) - read) <= 1e-3 + 0.01 * read


def follows_loss(reading: "Reading", model: nn.Module, batch: Batch) -> bool:
    """Whether the loss is lowest when the targets are what the outputs were read to say.

    That holds with class weights, smoothing, focal and robust losses, and penalties. It fails for
    embeddings, and where the step scales the inputs or the targets.
    """
    target = target_of(batch, reading.field)
    said, *others = (
        _loss(reading.task, model, with_target(batch, new.to(target), reading.field))
        for new in _said_and_others(reading, reading.score(model, copied_batch(batch)), target)
    )
    excess = said - _loss(reading.task, model, batch)
    return all(other - said > 1e-3 * abs(said) and other - said > 4 * excess for other in others)


def samples_interact(task: Task, model: nn.Module, batch: Batch) -> bool:
    """Whether a sample has no loss on its own, as under a contrastive loss."""
    rows = range(min(count_rows(batch), _ROWS_TRIED_ALONE))
    together = _loss(task, model, pick_rows(batch, rows))
    if not math.isfinite(together):
        return False
    try:
        alone = torch.tensor([_loss(task, model, pick_rows(batch, [row])) for row in rows])
    except (RuntimeError, ValueError, IndexError):
        return True
    if (alone == alone[0]).all():
        return abs(float(alone[0]) - together) > 1e-4 * abs(together)
    # A mean over tokens is only near the mean over samples, and some losses are sums.
    gaps = (abs(float(joined) - together) for joined in (alone.nanmean(), alone.nansum()))
    return not any(gap <= abs(together) / 2 for gap in gaps)


def losses_in_company(task: Task, model: nn.Module, batch: Batch) -> Tensor:
    """What each sample adds to its batch's summed loss: the jackknife's pseudo-values."""
    count = count_rows(batch)
    whole = task.loss(model, copied_batch(batch)).mean()
    if count <= 2:
        return whole.expand(count)
    rests = (pick_rows(batch, [*range(row), *range(row + 1, count)]) for row in range(count))
    return count * whole - (count - 1) * torch.stack([task.loss(model, r).mean() for r in rests])


def _loss(task: Task, model: nn.Module, batch: Batch) -> float:
    # Each call draws the same numbers, so a step that augments its batch compares fairly.
    with isolated():
        return float(task.loss(model, copied_batch(batch)).mean())


def _said_and_others(reading: "Reading", scores: SampleScores, target: Tensor) -> list[Tensor]:
    outputs = scores.prediction
    if reading.kind == "classes":
        width, said = outputs.shape[1], outputs.argmax(1)
        targets = [said, (said + 1) % width]
        if target.shape == outputs.shape:
            targets = [F.one_hot(labels, width) for labels in targets]
    elif reading.kind == "binary":
        targets = [outputs > 0.5, outputs <= 0.5]
    else:
        spread = float(scores.target.double().std(correction=0)) or 1.0
        targets = [outputs, outputs + 2 * spread, outputs - 2 * spread]
    return [each.reshape(target.shape) for each in targets]
