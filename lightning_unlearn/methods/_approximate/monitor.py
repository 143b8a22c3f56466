"""Measuring a model as it changes: how near the goal is, and whether it is still of use."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.functional.batches import Batch, count_rows, pick_rows
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.goals import (
    FEW,
    Baseline,
    Goal,
    MatchUnseen,
    SampleGoal,
    Standing,
    Suppress,
    has_telling_accuracy,
    resolve_goal,
)
from lightning_unlearn.methods._approximate.scorer import Scorer, Scores

_WATCHED_SAMPLES = 2000
_SAMPLES_WITHOUT_LABELS = 256


@dataclass(frozen=True)
class Assessment:
    """One measurement. ``fault`` says why these weights must not be kept, if they must not."""

    standing: Standing
    metrics: dict[str, float]
    fault: str | None = None

    @property
    def met(self) -> bool:
        return self.fault is None and self.standing.distance <= 0


def require_finite(*losses: Tensor) -> None:
    if not all(loss.isfinite().all() for loss in losses):
        raise UnlearnError(
            "The model's loss is not finite before the first step, so nothing can be measured. "
            "Look for NaN in the weights and samples, and for samples without any label."
        )


class Monitor:
    """Holds the forget set and a sample of the held-out set (else of the retain set).

    Attributes:
        forget: Every forget sample, in batches that are not yet on the device.
        matches_losses: Whether the goal gives each sample a held-out loss to reach.
        first: The check of the starting weights.
    """

    def __init__(self, context: Context, goal: Goal, max_utility_drop: float | None) -> None:
        self.goal, self._context, self._allowed = resolve_goal(goal), context, max_utility_drop
        self.forget = list(context.forget.read())
        source = context.held_out or (context.retain if context.has_retain else None)
        self._name = "held_out" if context.held_out else "retain"
        firsts = [self.forget[0], *(source.read(1) if source else ())]
        self.scorer = Scorer(context, firsts)
        forget = self._score_forget()
        self.has_classes = forget.classes is not None
        self.matches_losses = isinstance(self.goal, MatchUnseen) and not has_telling_accuracy(
            forget
        )
        limit = _WATCHED_SAMPLES if self.has_classes else _SAMPLES_WITHOUT_LABELS
        self._watched = list(source.read(limit)) if source else []
        self._guarded: slice | Tensor = slice(None)
        watched = self.scorer.roughly(self._watched) if source else None
        require_finite(*(scores.loss for scores in (forget, watched) if scores is not None))
        if source is None and max_utility_drop is not None:
            context.outcome.notes.append(
                "There was no held-out or retain data, so harm to the model was not measured."
            )
        self._spare_erased_classes(forget, watched)
        self._before = None if watched is None else watched[self._guarded]
        if isinstance(self.goal, SampleGoal):
            unseen = partial(self._by_sample, watched)
            start = Baseline(forget, unseen, self._score_by_base, lambda: self.blank_loss)
            self._judge = self.goal.judge(start)
        self.first = self._check(forget, watched, step=0)
        self.cost = len(forget) + (len(watched) if watched else 0)

    def check(self, step: int) -> Assessment:
        watched = self.scorer.roughly(self._watched) if self._watched else None
        return self._check(self._score_forget(), watched, step)

    @property
    def steers(self) -> bool:
        """Whether there is a goal to stop at or a guard to keep."""
        return self.goal is not None or self._allowed is not None

    @property
    def can_glance(self) -> bool:
        """Whether the forget set is so small that scoring it costs less than a step."""
        by_sample = isinstance(self.goal, SampleGoal)
        return by_sample and len(self.forget) == 1 and not self.scorer.is_slow

    def glance(self) -> Standing:
        """Where the forget set stands, if the watched samples are as they were last seen."""
        return self._judge(self.scorer.score(self.forget), self._last_watched)

    def pending_batches(self, standing: Standing) -> list[Batch]:
        """The forget batches without the samples that have gone far enough."""
        pending = standing.pending
        if pending is None or not pending.any():
            return self.forget
        masks = pending.split([count_rows(batch) for batch in self.forget])
        pairs = zip(self.forget, masks, strict=True)
        return [pick_rows(b, mask.nonzero().flatten().tolist()) for b, mask in pairs if mask.any()]

    def probe(self) -> Tensor:
        """The mean losses of one forget batch and one watched batch: a cheap look at a step."""
        batches = (self.forget[0], *self._watched[:1])
        return torch.stack([self.scorer.roughly([batch]).loss.mean() for batch in batches])

    @cached_property
    def blank_loss(self) -> float:
        """The loss of a model that knows nothing. It gives any task's loss a scale."""
        batches, context = (self._watched or self.forget)[:2], self._context
        zeros = {p: torch.zeros_like(p) for p in context.model.parameters()}
        with context.wearing(zeros):
            blank = float(self.scorer.roughly(batches).loss.mean())
        # Targets far from zero would make a model without weights look worse than any guess.
        pairs = [b for b in batches if isinstance(b, list | tuple) and len(b) == 2]
        pairs = [b for b in pairs if isinstance(b[1], Tensor) and len(b[1]) >= 8]
        if pairs and not self.has_classes and not self.scorer.is_slow:
            with context.original():
                mismatched = self.scorer.roughly([(x, y.roll(1, 0)) for x, y in pairs])
            blank = min(blank, float(mismatched.loss.mean()))
        return blank

    @cached_property
    def knowledge(self) -> float:
        """By how much the model's loss is better than knowing nothing."""
        loss = self.first.metrics.get(f"{self._name}_loss", self.first.metrics["forget_loss"])
        known = self.blank_loss - loss
        return max(known if math.isfinite(known) else 0.0, abs(loss)) or 1.0

    def _by_sample(self, watched: Scores | None) -> Scores:
        if watched is None or self.scorer.is_slow:
            return self.scorer.score(self._watched)
        return watched

    def _score_by_base(self) -> Scores:
        self._context.outcome.notes.append(
            "The goal took the base under the adapter for a model that never saw the samples. It "
            "judges each one's mean loss, so parts of an answer may remain."
        )
        with self._context.base():
            return self.scorer.score(self.forget)

    def _score_forget(self) -> Scores:
        by_sample = isinstance(self.goal, SampleGoal)
        return (self.scorer.score if by_sample else self.scorer.roughly)(self.forget)

    def _check(self, forget: Scores, watched: Scores | None, step: int) -> Assessment:
        self._last_watched = watched
        guarded = None if watched is None else watched[self._guarded]
        metrics = forget.metrics("forget") | (guarded.metrics(self._name) if guarded else {})
        if not all(map(math.isfinite, metrics.values())):
            return Assessment(Standing(math.inf), metrics, "the loss was no longer finite")
        if isinstance(self.goal, SampleGoal):
            standing = self._judge(forget, watched)
        else:
            reached = self.goal and self.goal(self._context.model, {"step": step, **metrics})
            standing = Standing(0.0 if reached else 1.0)
        return Assessment(standing, metrics, self._harm(guarded) if step else None)

    def _harm(self, now: Scores | None) -> str | None:
        before, name = self._before, self._name.replace("_", "-")
        if now is None or before is None or self._allowed is None:
            return None
        if now.correct is not None and before.correct is not None:
            what, was, became = "accuracy", float(before.correct.mean()), float(now.correct.mean())
            drop = was - became
        else:
            what, was, became = "loss", float(before.loss.mean()), float(now.loss.mean())
            drop = (became - was) / self.knowledge
        if drop <= self._allowed + 1e-9:
            return None
        mend = "Allow more, keep more retain data, or use another method"
        if isinstance(self.goal, Suppress) and not self.has_classes:
            mend += f". If the {name} set has samples of the suppressed kind, take those out"
        return (
            f"the {name} {what} went from {was:.3g} to {became:.3g}, beyond "
            f"max_utility_drop={self._allowed}. {mend}"
        )

    def _spare_erased_classes(self, forget: Scores, watched: Scores | None) -> None:
        """Failing on a class that is being erased is no harm."""
        if forget.classes is None or watched is None or watched.classes is None:
            return
        labels, counts = forget.classes.unique(return_counts=True)
        suppressing = isinstance(self.goal, Suppress)
        # Among a few samples, a class may be missing from the retain set by chance.
        labels = labels if suppressing else labels[counts >= FEW / 2]
        if self._context.has_retain:
            for batch in self._context.retain.read(_WATCHED_SAMPLES):
                if len(labels):
                    labels = labels[~torch.isin(labels, self.scorer.score([batch]).classes)]  # type: ignore[arg-type]
                if not len(labels):
                    return
        elif isinstance(self.goal, MatchUnseen):
            return
        kept = ~torch.isin(watched.classes, labels)
        if isinstance(self.goal, MatchUnseen):
            self._context.outcome.notes.append(
                f"No retained sample has class {some(labels.tolist())}, but goal='match_unseen' "
                "leaves a class recognisable. To erase a whole class, use goal='suppress'."
            )
        elif kept.any():
            self._guarded = kept
