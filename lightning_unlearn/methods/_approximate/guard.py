"""Whether a model still works: in the mean, for its worst class, and by its own metrics."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from scipy import stats
from torch import Tensor

from lightning_unlearn._lightning.logged_metrics import has_usable_validation, logged_metrics
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.evaluation.scores import ScoringTask
from lightning_unlearn.evaluation.side_effects import in_eval_mode, own_randomness
from lightning_unlearn.functional.batches import count_rows
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.ignorance import with_rows_mixed_up
from lightning_unlearn.methods._approximate.scorer import Scorer, Scores
from lightning_unlearn.methods._approximate.watched import Watched, rows_where

_LEEWAY = 2
"""One class or metric swings more than the mean, so it may lose this many times as much."""
_LEEWAY_OF_A_COMMON_CLASS = 3
"""The mean already counts much of its harm, and training trades like classes against each other."""
_LEEWAY_BESIDE_ACCURACY = 10
"""Where accuracy tells how good a model is, its loss mostly tells how sure it is of its errors."""
_FALSE_ALARMS = 0.05
_OWN_LOSS = "loss of the training step"


class Guard:
    """Compares the watched samples' scores with those at the start.

    Args:
        kept: Which watched rows count. Those of a class that is being erased do not.
        knowledge: By how much the loss is better than knowing nothing.
    """

    def __init__(
        self,
        context: Context,
        scorer: Scorer,
        watched: Watched,
        start: Scores,
        kept: Tensor,
        allowed: float | None,
        knowledge: Callable[[], float],
    ) -> None:
        self._context, self._allowed, self._knowledge = context, allowed, knowledge
        self._start, self._kept = start, kept
        self._averaged = kept & (torch.arange(len(kept)) < watched.drawn)
        self._batches = rows_where(watched.batches, kept)
        scores_are_own = scorer.has_only_loss or isinstance(context.task, ScoringTask)
        self._adds_loss = start.correct is not None or not scores_are_own
        self._step = _logging_step(context)
        self._figures = {} if allowed is None else self._usable_figures()
        if self._figures.keys() <= {_OWN_LOSS}:
            self._step = None

    def averaged(self, scores: Scores) -> Scores:
        """The rows that count in a mean."""
        return scores[self._averaged]

    def harm(self, now: Scores) -> str | None:
        """What has become too bad for a run to go on from."""
        if self._allowed is None:
            return None
        drop, change = self.drop(now)
        return self._to_a_class(now, rare=True) if drop <= self._allowed + 1e-9 else change

    def harm_if_published(self, now: Scores) -> str | None:
        """What comes and goes during a run, or costs further passes to measure."""
        return self._to_a_class(now, rare=False) or self._to_own_figures()

    def _to_a_class(self, now: Scores, *, rare: bool) -> str | None:
        if self._allowed is None:
            return None
        return _to_a_class(self._start[self._kept], now[self._kept], self._allowed, rare=rare)

    def _to_own_figures(self) -> str | None:
        """A model that knows nothing shows which way each figure gets worse, and by how much."""
        if not self._figures or self._allowed is None:
            return None
        now = self._own_figures()
        for name, was in self._figures.items():
            became, limit = now.get(name, was), self._leeway(name) * self._allowed
            if abs(became - was) <= limit * abs(was) or (name == _OWN_LOSS and became < was):
                continue
            way = self._figures_of_ignorance.get(name, was) - was
            # A learning rate or a batch size says nothing about the model's answers.
            is_telling = abs(way) > 0.05 * abs(was)
            if is_telling and not (became - was) / way <= limit:
                return _change(name if name == _OWN_LOSS else repr(name), was, became)
        return None

    def _leeway(self, figure: str) -> float:
        start, own = self._start[self._kept], self._figures.get(_OWN_LOSS, math.nan)
        is_loss = "loss" in figure.lower() or math.isclose(self._figures[figure], own, rel_tol=0.01)
        accuracy_tells = start.correct is not None and not _are_rare(start).any()
        return _LEEWAY_BESIDE_ACCURACY if is_loss and accuracy_tells else _LEEWAY

    def drop(self, now: Scores) -> tuple[float, str]:
        """How much worse the mean is, in the unit of ``allowed``, and that change in words."""
        start, now = self.averaged(self._start), self.averaged(now)
        if now.correct is not None and start.correct is not None:
            was, became = float(start.correct.mean()), float(now.correct.mean())
            return was - became, _change("accuracy", was, became)
        was, became = float(start.loss.mean()), float(now.loss.mean())
        return (became - was) / self._knowledge(), _change("loss", was, became)

    def _usable_figures(self) -> dict[str, float]:
        try:
            figures = self._own_figures()
        except Exception as error:
            if self._step is None:
                raise
            cause = str(error).partition("\n")[0]
            self._context.outcome.notes.append(
                f"The metrics of {self._step} were not guarded, because outside Lightning's loop "
                f"it raised {type(error).__name__}: {cause}"
            )
            self._step = None
            figures = self._own_figures()
        return {name: value for name, value in figures.items() if math.isfinite(value)}

    @cached_property
    def _figures_of_ignorance(self) -> dict[str, float]:
        with with_rows_mixed_up(self._context):
            return self._usable_figures()

    @torch.no_grad()
    def _own_figures(self) -> dict[str, float]:
        context, figures = self._context, {}
        # The same draws each time, so that a random loss changes only with the weights.
        with own_randomness(0):
            if self._adds_loss:
                sums = (
                    float(context.loss(context.place(b))) * count_rows(b) for b in self._batches
                )
                figures[_OWN_LOSS] = sum(sums) / int(self._kept.sum())
            if self._step is not None:
                with context.precision(), in_eval_mode([context.model]):
                    placed = map(context.place, self._batches)
                    figures |= logged_metrics(context.model, self._step, placed)
        return figures


def _logging_step(context: Context) -> str | None:
    if context.held_out is not None and has_usable_validation(context.model):
        return "validation_step"
    is_the_loss = type(context.task) is ModuleTask and hasattr(context.model, "training_step")
    return "training_step" if is_the_loss else None


def _are_rare(scores: Scores) -> Tensor:
    """For each class or label that is present, whether it has under half of an even share."""
    sizes = scores.have(scores.present()).sum(0)
    return 2 * sizes < len(scores) / (max(len(sizes), 2) if scores.labels is None else 2)


def _to_a_class(start: Scores, now: Scores, allowed: float, *, rare: bool) -> str | None:
    """A fall in a class's recall or F1 score that is both large and more than chance."""
    classes = start.present()
    if not len(classes):
        return None
    members, answers = start.have(classes), [scores.are_given(classes) for scores in (start, now)]
    size = members.sum(0)
    recalls = [(members & given).sum(0) / size for given in answers]
    f1_scores = [2 * (members & given).sum(0) / (size + given.sum(0)) for given in answers]
    was_right, is_right = (given == members for given in answers)
    counts = _are_rare(start) == rare
    clearly = stats.norm.isf(_FALSE_ALARMS / len(classes))
    for what, (was, became), rows in (("recall", recalls, members), ("F1 score", f1_scores, True)):
        # McNemar's test, on the samples whose answer changed.
        lost, won = (was_right & ~is_right & rows).sum(0), (is_right & ~was_right & rows).sum(0)
        noise = (lost + won).sqrt()
        drops = torch.where(counts & (lost - won > clearly * noise), was - became, 0)
        limits = _LEEWAY * allowed if rare else _LEEWAY_OF_A_COMMON_CLASS * allowed + noise / size
        if (drops - limits)[worst := int((drops - limits).argmax())] > 1e-6:
            name = f"{what} of {'class' if start.labels is None else 'label'} {int(classes[worst])}"
            return _change(name, float(was[worst]), float(became[worst]))
    return None


def _change(what: str, was: float, became: float) -> str:
    return f"{what} went from {was:.3g} to {became:.3g}"
