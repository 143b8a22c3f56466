"""Measuring a model as it changes: how near the goal is, and whether it is still of use."""

import math
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.goals import (
    Baseline,
    Goal,
    MatchUnseen,
    SampleGoal,
    Standing,
    Suppress,
    has_telling_accuracy,
    resolve_goal,
)
from lightning_unlearn.methods._approximate.guard import Guard
from lightning_unlearn.methods._approximate.ignorance import with_rows_mixed_up, without_weights
from lightning_unlearn.methods._approximate.scorer import Scorer, Scores
from lightning_unlearn.methods._approximate.watched import (
    Watched,
    choose_watched,
    cut,
    losses_of_like_batches,
    removed_classes,
    rows_where,
)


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
        watched: The same for the sample that shows harm.
        removed: The classes that no retained sample has.
        matches_losses: Whether the goal gives each sample a held-out loss to reach.
        first: The check of the starting weights.
    """

    def __init__(
        self,
        context: Context,
        goal: Goal,
        max_utility_drop: float | None,
        mend: str = "Allow more, keep more retain data",
    ) -> None:
        self.goal, self._context, self._allowed = resolve_goal(goal), context, max_utility_drop
        self._mend = mend
        self.forget = list(context.forget.read())
        source = context.held_out or (context.retain if context.has_retain else None)
        self._name = "held_out" if context.held_out else "retain"
        self.scorer = scorer = Scorer(
            context, [self.forget[0], *(source.read(1) if source else ())]
        )
        forget = self._score_forget()
        self.has_classes = forget.classes is not None
        by_losses = not has_telling_accuracy(forget)
        self.matches_losses = by_losses and isinstance(self.goal, MatchUnseen)
        costly = self._is_text or (scorer.has_only_loss and not scorer.samples_interact)
        sample = choose_watched(source, scorer, forget, costly=costly) if source else Watched([], 0)
        self.watched = sample.batches
        if scorer.samples_interact and source:
            # Such a loss grows with the batch, so only batches of one size compare.
            self.forget = cut(self.forget, max(map(count_rows, self.watched)))
            forget = self._score_forget()
        watched = scorer.roughly(self.watched) if source else None
        require_finite(*(scores.loss for scores in (forget, watched) if scores is not None))
        self.removed = removed_classes(context, scorer, forget, meant=self._suppresses)
        self._guard = self._guard_for(sample, watched)
        if isinstance(self.goal, SampleGoal):
            self._judge = self.goal.judge(self._baseline(forget, watched))
        self.first = self._check(forget, watched, step=0)
        self.cost = len(forget) + (len(watched) if watched else 0)

    def check(self, step: int, *, anew: bool = False) -> Assessment:
        """With ``anew``, the forget set must from now on match the unseen samples as they are."""
        self._context.hold_reset_rows()
        watched = self.scorer.roughly(self.watched) if self.watched else None
        forget = self._score_forget()
        is_finite = watched and torch.cat([forget.loss, watched.loss]).isfinite().all()
        if anew and is_finite and isinstance(self.goal, MatchUnseen):
            self._judge = self.goal.judge(self._baseline(forget, watched))
        return self._check(forget, watched, step)

    def last_drop(self) -> float:
        """How much worse the watched samples' mean was at the last check than at the start."""
        guard, watched = self._guard, self._last_watched
        return guard.drop(watched)[0] if guard and watched else 0.0

    @property
    def steers(self) -> bool:
        """Whether there is a goal to stop at or a guard to keep."""
        return self.goal is not None or self._allowed is not None

    @property
    def can_glance(self) -> bool:
        """Whether the forget set is so small that scoring it costs less than a step."""
        by_sample = isinstance(self.goal, SampleGoal)
        return by_sample and len(self.forget) == 1 and not self.scorer.has_only_loss

    def glance(self) -> Standing:
        """Where the forget set stands, if the watched samples are as they were last seen."""
        self._context.hold_reset_rows()
        return self._judge(self.scorer.score(self.forget), self._last_watched)

    def pending_batches(self, standing: Standing) -> list[Batch]:
        """The forget batches without the samples that have gone far enough."""
        pending = standing.pending
        return (
            self.forget
            if pending is None or not pending.any()
            else rows_where(self.forget, pending)
        )

    def probe(self) -> Tensor:
        """The mean losses of one forget batch and one watched batch: a cheap look at a step."""
        batches = (self.forget[0], *self.watched[:1])
        return torch.stack([self.scorer.roughly([batch]).loss.mean() for batch in batches])

    @cached_property
    def blank_loss(self) -> float:
        """The loss of a model that knows nothing. It gives any task's loss a scale."""
        batches = (self.watched or self.forget)[:2]
        with without_weights(self._context):
            blank = float(self.scorer.roughly(batches).loss.mean())
        if self.has_classes or self._is_text:
            return blank
        # Targets far from zero would make a model without weights look worse than any guess.
        with self._context.original():
            own = float(self.scorer.roughly(batches).loss.mean())
        with with_rows_mixed_up(self._context):
            mixed_up = float(self.scorer.roughly(batches).loss.mean())
        if math.isclose(mixed_up, own, rel_tol=1e-4) or not math.isfinite(mixed_up):
            return blank
        return blank if blank < mixed_up else mixed_up

    @cached_property
    def knowledge(self) -> float:
        """By how much the model's loss is better than knowing nothing."""
        loss = self.first.metrics.get(f"{self._name}_loss", self.first.metrics["forget_loss"])
        known = self.blank_loss - loss
        return max(known if math.isfinite(known) else 0.0, abs(loss)) or 1.0

    @property
    def _is_text(self) -> bool:
        return hasattr(self._context.task, "answer_tokens")

    @property
    def _suppresses(self) -> bool:
        return isinstance(self.goal, Suppress)

    def _guard_for(self, sample: Watched, watched: Scores | None) -> Guard | None:
        notes = self._context.outcome.notes
        if watched is None:
            if self._allowed is not None:
                notes.append(
                    "There was no held-out or retain data, so harm to the model was not measured."
                )
            return None
        if len(self.removed) and isinstance(self.goal, MatchUnseen):
            notes.append(
                f"No retained sample has class {some(self.removed.tolist())}, but "
                "goal='match_unseen' may leave a class recognisable. To erase a whole class, use "
                "goal='suppress'."
            )
        # Failing on a class that is being erased is no harm.
        kept = ~watched.have(self.removed).any(1)
        kept = kept if kept[: sample.drawn].any() else torch.ones_like(kept)
        context, scorer = self._context, self.scorer
        return Guard(context, scorer, sample, watched, kept, self._allowed, lambda: self.knowledge)

    def _baseline(self, forget: Scores, watched: Scores | None) -> Baseline:
        def unseen() -> Scores:
            if watched is None or self.scorer.has_only_loss:
                return self.scorer.score(self.watched)
            return watched

        alike = partial(losses_of_like_batches, self.scorer, self.forget, self.watched)
        by_batch = alike if self.scorer.samples_interact else None
        base, is_text = self._score_by_base, self._is_text
        return Baseline(forget, unseen, base, lambda: self.blank_loss, by_batch, is_text)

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
        self._last_watched, guard = watched, self._guard
        metrics = forget.metrics("forget")
        if guard and watched:
            metrics |= guard.averaged(watched).metrics(self._name)
        if not all(map(math.isfinite, metrics.values())):
            return Assessment(Standing(math.inf), metrics, "the loss was no longer finite")
        if isinstance(self.goal, SampleGoal):
            standing = self._judge(forget, watched)
        else:
            reached = self.goal and self.goal(self._context.model, {"step": step, **metrics})
            standing = Standing(0.0 if reached else 1.0)
        harm = self._harm(watched) if step else None
        may_be_published = step and (standing.distance <= 0 or self.goal is None)
        if guard and watched and may_be_published and not harm:
            harm = self._with_mend(guard.harm_if_published(watched))
        return Assessment(standing, metrics, harm)

    def _harm(self, now: Scores | None) -> str | None:
        return self._with_mend(self._guard.harm(now)) if self._guard and now else None

    def _with_mend(self, harm: str | None) -> str | None:
        name = self._name.replace("_", "-")
        mend = f"{self._mend}, or use another method"
        if self._suppresses and not self.has_classes:
            mend += f". If the {name} set has samples of the suppressed kind, take those out"
        return harm and f"the {name} {harm}, beyond max_utility_drop={self._allowed}. {mend}"
