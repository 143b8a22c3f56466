"""One pass over a set of samples, in which every model scores every batch.

All models see the same batch, so their scores pair up even under shuffling and augmentation.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.functional.regression import jensen_shannon_divergence

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.evaluation.batches import prepared, row_digests
from lightning_unlearn.evaluation.models import RETRAINED, Models
from lightning_unlearn.evaluation.scores import Performance, SampleScores, ScoringTask
from lightning_unlearn.functional.batches import Batch


@dataclass(frozen=True)
class SetScores:
    """Scores on one set. Arrays have a row a model and a column a sample."""

    loss: np.ndarray
    performance: np.ndarray | None
    metric: Performance | None
    weight: np.ndarray
    classes: np.ndarray | None
    attacks: Mapping[str, np.ndarray]
    divergence: np.ndarray | None
    """From the retrained models' outputs. NaN for a lone reference, which has no peer."""
    likelihood: bool
    digests: Sequence[bytes]
    extra: Mapping[str, np.ndarray]
    """The caller's TorchMetrics: a value a model."""

    @property
    def headline(self) -> np.ndarray:
        """The task's own metric where it has one, else the loss."""
        return self.loss if self.performance is None else self.performance

    def __len__(self) -> int:
        return self.loss.shape[1]


@torch.no_grad()
def collect(
    name: str,
    batches: Iterable[Batch],
    models: Models,
    scorer: ScoringTask,
    metrics: Mapping[str, Metric] | None = None,
) -> SetScores:
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    classes: list[Hashable] = []
    digests: list[bytes] = []
    extra = {key: [_fresh(m) for _ in models.modules] for key, m in (metrics or {}).items()}
    first = None
    for batch in batches:
        scores = [_score(scorer, models, row, batch, name) for row in range(len(models.modules))]
        first, size = scores[0], len(scores[0].loss)
        _require_same_shapes(scores, models)
        for key, rows in _numbers(scores).items():
            columns[key].append(_stacked(key, rows, size, models, name))
        if (divergence := _divergence(scores, models.rows(RETRAINED))) is not None:
            columns["divergence"].append(divergence)
        if first.classes is not None:
            classes += (
                first.classes.tolist() if isinstance(first.classes, Tensor) else first.classes
            )
        digests += row_digests(batch, size)
        for key, copies in extra.items():
            _update(key, copies, scores)
    if first is None:
        raise empty_set(name)
    joined = {key: np.concatenate(parts, axis=1) for key, parts in columns.items()}
    loss, performance = joined["loss"], joined.get("performance")
    return SetScores(
        loss=loss,
        performance=performance,
        metric=None if performance is None else first.metric,
        weight=joined["weight"][0] if "weight" in joined else np.ones(loss.shape[1]),
        classes=np.array([str(label) for label in classes]) if classes else None,
        attacks={key: joined[f"{key} score"] for key in first.attacks},
        divergence=joined.get("divergence"),
        likelihood=first.likelihood,
        digests=digests,
        extra={key: _computed(key, copies) for key, copies in extra.items()},
    )


def empty_set(name: str) -> UnlearnError:
    return UnlearnError(
        f"{name}= yields no samples. Pass at least one; a loader with drop_last=True yields "
        "none when it has fewer than a batch, and a generator none once it has been used."
    )


@contextmanager
def scoring(model: str, data: str) -> Iterator[None]:
    """Say which model and which data a failure in the user's own code belongs to."""
    place = f"A batch of {data} could not be scored by {model}"
    try:
        yield
    except UnlearnError as error:
        raise UnlearnError(f"{place}. {error}") from error
    except (RuntimeError, TypeError) as error:
        raise UnlearnError(
            f"{place}: {str(error).rstrip('.')}. Check that they fit each other, or pass task= "
            "to say how the model is called."
        ) from error


def _score(scorer: ScoringTask, models: Models, row: int, batch: Batch, name: str) -> SampleScores:
    model = models.modules[row]
    with scoring(models.describe(row), f"{name}="):
        scores = scorer.score(model, prepared(model, batch, models.datamodule))
    if not isinstance(scores, SampleScores) or getattr(scores.loss, "ndim", None) != 1:
        raise UnlearnError(
            f"{type(scorer).__name__}.score must return SampleScores whose loss is a tensor "
            "with one number a sample. Compute the loss with reduction='none'."
        )
    return scores


def _numbers(scores: Sequence[SampleScores]) -> dict[str, list[Tensor]]:
    numbers = {key: [getattr(s, key) for s in scores] for key in ("loss", "performance", "weight")}
    numbers |= {f"{key} score": [s.attacks[key] for s in scores] for key in scores[0].attacks}
    return {key: rows for key, rows in numbers.items() if rows[0] is not None}


def _stacked(key: str, rows: Sequence[Tensor], size: int, models: Models, name: str) -> np.ndarray:
    arrays = [torch.as_tensor(row).detach().cpu().double().numpy() for row in rows]
    for row, array in enumerate(arrays):
        if array.shape != (size,):
            raise UnlearnError(
                f"The task's {key} has the shape {array.shape} for a batch of "
                f"{counted(size, 'sample')}. Return one number a sample."
            )
        if broken := int((~np.isfinite(array)).sum()):
            raise UnlearnError(
                f"The {key} of {models.describe(row)} is NaN or infinite for "
                f"{counted(broken, 'sample')} in a batch of {name}=. Either its weights have "
                "diverged or the data holds NaN: check both before judging what it forgot."
            )
    return np.stack(arrays)


def _comparable(scores: SampleScores) -> Tensor | None:
    outputs = scores.prediction if scores.log_probs is None else scores.log_probs
    if isinstance(outputs, Tensor) and outputs.is_floating_point():
        return outputs.detach().cpu().double()
    return None


def _require_same_shapes(scores: Sequence[SampleScores], models: Models) -> None:
    shapes = [tuple(getattr(_comparable(each), "shape", ())) for each in scores]
    for row, shape in enumerate(shapes):
        if shape != shapes[0]:
            raise UnlearnError(
                f"The outputs of {models.describe(row)} have the shape {shape}, those of "
                f"{models.describe(0)} {shapes[0]}. Compare models with the same outputs."
            )


def _divergence(scores: Sequence[SampleScores], references: Sequence[int]) -> np.ndarray | None:
    outputs = [output for output in map(_comparable, scores) if output is not None]
    if not references or not outputs:
        return None
    size = len(outputs[0])

    def between(one: Tensor, other: Tensor) -> Tensor:
        if scores[0].log_probs is None:
            return (one - other).square().reshape(size, -1).mean(1)
        one, other = (x.flatten(0, -2).clamp_min(-700) for x in (one, other))
        return jensen_shannon_divergence(one, other, True, "none").reshape(size, -1).mean(1)

    total = np.full((len(scores), size), np.nan)
    for row, own in enumerate(outputs):
        # Comparing each reference with the next only keeps the cost linear in their number.
        following = [other for other in references if other > row] or references
        peers = following[:1] if row in references else references
        if peers != [row]:
            total[row] = torch.stack([between(own, outputs[p]) for p in peers]).mean(0).numpy()
    return total.clip(min=0)


def _fresh(metric: Metric) -> Metric:
    copy = metric.clone().cpu()
    copy.reset()
    return copy


def _update(key: str, copies: Sequence[Metric], scores: Sequence[SampleScores]) -> None:
    for metric, each in zip(copies, scores, strict=True):
        if each.prediction is None:
            raise UnlearnError(
                f"metrics[{key!r}] needs predictions and targets, but this task gives only a "
                "loss. Pass task= with score(model, batch), and fill in those two fields."
            )
        pair = [x.cpu() if isinstance(x, Tensor) else x for x in (each.prediction, each.target)]
        try:
            metric.update(*pair)
        except (RuntimeError, ValueError) as error:
            raise UnlearnError(f"metrics[{key!r}] does not fit these outputs: {error}") from error


def _computed(key: str, copies: Sequence[Metric]) -> np.ndarray:
    values = [metric.compute() for metric in copies]
    if not isinstance(values[0], Tensor) or values[0].numel() != 1:
        raise UnlearnError(f"metrics[{key!r}] gives more than one number. Set its average=.")
    return np.array([float(value) for value in values])
