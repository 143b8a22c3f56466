"""When the forget set counts as forgotten."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from scipy import stats
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods._approximate.scorer import Scores

FEW = 50
"""With fewer forget samples than this, their accuracy says too little."""
_FALSE_ALARMS = 0.05


@dataclass(frozen=True)
class Standing:
    """Where the forget set stands.

    Attributes:
        distance: What is left to do, in the goal's own unit. The goal is met at 0 or less.
        overshot: The samples now stand out by being worse than unseen ones.
        pending: For each sample, whether it still needs a push.
    """

    distance: float
    overshot: bool = False
    pending: Tensor | None = None


Judge = Callable[[Scores, Scores | None], Standing]
"""From the scores of the forget set and the held-out set."""


@dataclass(frozen=True)
class Baseline:
    """What a goal may measure before the first step.

    Attributes:
        unseen: Scores each held-out sample.
        base: Scores each forget sample with the adapters switched off.
        blank_loss: The loss of a model that knows nothing.
        like_batches: Where only a batch has a loss: for each forget sample, that of an unseen
            batch as large as its own.
        is_text: Memorised texts all start with next to no loss, so their order says nothing.
    """

    forget: Scores
    unseen: Callable[[], Scores]
    base: Callable[[], Scores]
    blank_loss: Callable[[], float]
    like_batches: Callable[[], Tensor] | None = None
    is_text: bool = False


@dataclass(frozen=True)
class MatchUnseen:
    """The forget set behaves like held-out data of the same classes.

    With class labels and at least 50 samples, its accuracy falls to the held-out accuracy at the
    start, which is what a retrained model would score, and to within two standard errors of the
    held-out accuracy now. No single class may stay clearly better known than its unseen samples.

    Otherwise each sample gets a held-out loss to reach: the sample with the lowest loss a low one,
    and so on, so that together they look like a draw of unseen data. Texts are ranked anew at each
    check. Where only a batch has a loss, each batch must reach the median of unseen batches of its
    size.
    """

    def judge(self, start: Baseline) -> Judge:
        """From the scores at the start, the function that says how near the goal is."""
        if has_telling_accuracy(start.forget):
            return _match_accuracy(start)
        if start.like_batches:
            targets = start.like_batches()
            ceiling = float((targets + 0.1 * (targets - start.forget.loss).abs()).max())
        else:
            targets, ceiling = _matching_losses(start.forget, start.unseen())
            if start.is_text:
                first, targets = (values.sort().values for values in (start.forget.loss, targets))
                return _in_order_of_loss(_reach_losses(first, targets, 0.1, ceiling))
        return _reach_losses(start.forget.loss, targets, 0.1, ceiling)


@dataclass(frozen=True)
class MatchBase:
    """A goal: the samples are nearly as new to the model as to the base under its PEFT adapter.

    It needs no held-out data, and is only for samples that the base never saw.

    Attributes:
        share: Nine samples in ten must reach this share of their loss under the base. Fine-tuning
            on the retained samples alone would lower that loss too.

    Raises:
        UnlearnError: If ``share`` is not above 0 and at most 1.
    """

    share: float = 0.5

    def __post_init__(self) -> None:
        if not (isinstance(self.share, Real) and 0 < self.share <= 1):
            raise UnlearnError(f"share={self.share!r} is no share. Pass more than 0, at most 1.")

    def judge(self, start: Baseline) -> Judge:
        """From the scores at the start, the function that says how near the goal is."""
        losses, base = start.forget.loss, start.base().loss
        # With a base that knows the samples, the goal would be met without any forgetting.
        if not float((losses < self.share * base).double().mean()) > 0.5:
            raise UnlearnError(
                f"goal='match_base' cannot tell what the adapter learned: the samples' median loss "
                f"is {float(losses.median()):.3g} with it and {float(base.median()):.3g} without, "
                "so the base may know them. Use goal='match_unseen', or an exact method."
            )
        return _reach_losses(losses, self.share * base, 0.1, float(base.quantile(0.9)))


@dataclass(frozen=True)
class Suppress:
    """A goal: the model fails on the samples, as it should on a whole class or a speaker.

    Do not use it for one person's samples: a model that fails on exactly those gives them away.

    Attributes:
        remaining: The share of the samples that may stay known. With class labels, known means
            classified correctly.
        loss: The loss at which a sample no longer counts as known. Without class labels, it is by
            default halfway to the loss of a model that knows nothing.

    Raises:
        UnlearnError: If ``remaining`` is not at least 0 and below 1, or ``loss`` is not finite.
    """

    remaining: float = 0.01
    loss: float | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.remaining, Real) and 0 <= self.remaining < 1):
            raise UnlearnError(
                f"remaining={self.remaining!r} is no share. Pass 0 or more, below 1."
            )
        if not (self.loss is None or (isinstance(self.loss, Real) and math.isfinite(self.loss))):
            raise UnlearnError(f"loss={self.loss!r} cannot be reached. Pass a finite number.")

    def judge(self, start: Baseline) -> Judge:
        """From the scores at the start, the function that says how near the goal is."""
        if self.loss is None and start.forget.correct is not None:
            return self._by_accuracy
        losses = start.forget.loss
        target = (float(losses.mean()) + start.blank_loss()) / 2 if self.loss is None else self.loss
        if self.loss is None and not target > float(losses.mean()):
            raise UnlearnError(
                "goal='suppress' found no loss that means 'not known': this model does no better "
                "than one without weights. Name one, as in goal=Suppress(loss=4.0)."
            )
        return _reach_losses(losses, torch.full_like(losses, target), self.remaining, math.inf)

    def _by_accuracy(self, forget: Scores, held_out: Scores | None) -> Standing:
        assert forget.correct is not None
        return Standing(float(forget.correct.mean()) - self.remaining, pending=forget.correct > 0)


GoalFunction = Callable[[Any, dict[str, float]], bool]
SampleGoal = MatchUnseen | MatchBase | Suppress
"""The goals that judge each sample."""
Goal = str | SampleGoal | GoalFunction | None
_NAMED: dict[str, SampleGoal] = {
    "match_unseen": MatchUnseen(),
    "match_base": MatchBase(),
    "suppress": Suppress(),
}


def resolve_goal(goal: Goal) -> SampleGoal | GoalFunction | None:
    if goal is None or callable(goal) or isinstance(goal, SampleGoal):
        return goal
    if isinstance(goal, str) and goal in _NAMED:
        return _NAMED[goal]
    raise UnlearnError(
        f"goal={goal!r} is unknown. Use 'match_unseen', 'match_base', 'suppress', a function of "
        "(model, metrics) that says when to stop, or None."
    )


def has_telling_accuracy(scores: Scores) -> bool:
    return scores.correct is not None and len(scores) >= FEW


def _match_accuracy(start: Baseline) -> Judge:
    unseen = start.unseen()
    retrained, _ = _accuracy_of_like_samples(start.forget, unseen)
    classes = start.forget.present()
    members, most_hits = start.forget.have(classes), _most_hits(start.forget, unseen, classes)
    usual_hits = members.sum(0) * _accuracy_by_class(unseen, classes)

    def judge(forget: Scores, held_out: Scores | None) -> Standing:
        assert held_out is not None and forget.correct is not None
        level, count = _accuracy_of_like_samples(forget, held_out)
        error = math.sqrt(level * (1 - level) * (1 / len(forget) + 1 / count))
        # Chasing the held-out accuracy all the way down would only harm the model.
        target = min(max(retrained, level), level + 2 * error)
        distance = float(forget.correct.mean()) - target - 1e-9
        known = forget.correct > 0
        hits = (members & known[:, None]).sum(0)
        excess = (hits - most_hits).clamp(min=0)
        if distance <= 0 and excess.any():
            pending = known & members[:, excess > 0].any(1)
            return Standing(float(excess.sum()) / len(forget), pending=pending)
        # Hard classes give way first, and pushing them further would only harm them.
        pending = known & members[:, hits > usual_hits].any(1)
        overshot = distance < -max(error / 2, 1.5 / len(forget))
        return Standing(distance, overshot, pending if pending.any() else known)

    return judge


def _accuracy_by_class(scores: Scores, classes: Tensor) -> Tensor:
    """A class without samples gets the mean."""
    assert scores.correct is not None
    members = scores.have(classes).double()
    return (scores.correct @ members / members.sum(0)).nan_to_num(float(scores.correct.mean()))


def _most_hits(forget: Scores, unseen: Scores, classes: Tensor) -> Tensor:
    """For each class, the most forget samples that a retrained model might get right."""
    assert unseen.correct is not None
    alike = unseen.have(classes)
    hits = (alike & (unseen.correct > 0)[:, None]).sum(0)
    # The class's true accuracy is itself known only from a few held-out samples.
    chance = stats.betabinom(forget.have(classes).sum(0), hits + 1, alike.sum(0) - hits + 1)
    return torch.from_numpy(chance.ppf(1 - _FALSE_ALARMS / len(classes)))


def _accuracy_of_like_samples(forget: Scores, held_out: Scores) -> tuple[float, int]:
    """Held-out accuracy with the classes weighted as in the forget set, and the samples in it."""
    assert held_out.correct is not None and forget.classes is not None
    total, used = 0.0, 0
    for label, count in zip(*forget.classes.unique(return_counts=True), strict=True):
        alike = held_out.correct[held_out.classes == label]
        total += int(count) * float((alike if len(alike) else held_out.correct).mean())
        used += len(alike)
    return total / len(forget), used or len(held_out)


def _matching_losses(forget: Scores, unseen: Scores) -> tuple[Tensor, float]:
    """For each sample, the held-out loss of its own rank; and a mean loss that is too high."""
    everyone = unseen.loss[unseen.loss.isfinite()]
    pools = [everyone] * len(forget)
    if forget.classes is not None and unseen.classes is not None:
        alike = [unseen.loss[unseen.classes == label] for label in forget.classes]
        pools = [pool if len(pool) >= 10 else everyone for pool in alike]
    # Ranked within their own classes, since some classes have higher losses than others.
    shares = torch.stack([(p < x).double().mean() for p, x in zip(pools, forget.loss, strict=True)])
    by_loss = forget.loss.argsort()
    ranks = by_loss[shares[by_loss].argsort(stable=True)].argsort()
    levels = (ranks.double() + 1) / (len(forget) + 1)
    targets = torch.stack([p.quantile(level) for p, level in zip(pools, levels, strict=True)])
    return targets, float(everyone.quantile(0.9))


def _in_order_of_loss(sorted_judge: Judge) -> Judge:
    def judge(forget: Scores, held_out: Scores | None) -> Standing:
        order = forget.loss.argsort(stable=True)
        standing = sorted_judge(forget[order], held_out)
        assert standing.pending is not None
        return replace(standing, pending=standing.pending[order.argsort()])

    return judge


def _reach_losses(first: Tensor, targets: Tensor, remaining: float, ceiling: float) -> Judge:
    """Met when all but a share of the samples have a loss of at least their target."""
    spared = int(remaining * len(first))
    # A memorised sample's loss rises by factors, not by amounts.
    scale = torch.log if bool((first > 0).all() and (targets > 0).all()) else torch.clone
    lengths = (scale(targets) - scale(first)).abs()
    lengths = lengths.clamp(min=max(float(lengths.mean()), 1e-300))
    limit = torch.maximum(targets, first).clamp(min=ceiling)

    def judge(forget: Scores, held_out: Scores | None) -> Standing:
        left = ((scale(targets) - scale(forget.loss)) / lengths).nan_to_num(0.0).clamp(0, 2)
        distance = left.sort().values[: len(left) - spared].mean()
        overshot = bool((forget.loss > limit).double().mean() > 0.5)
        return Standing(float(distance), overshot, forget.loss < targets)

    return judge
