"""The bases of the approximate methods."""

import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.functional.gradients import trainable
from lightning_unlearn.methods._approximate.adam import Adam
from lightning_unlearn.methods._approximate.adapters import (
    adaptable_layers,
    merged_adapters,
    require_only_adapters,
)
from lightning_unlearn.methods._approximate.context import Context, Outcome
from lightning_unlearn.methods._approximate.goals import (
    Goal,
    MatchBase,
    MatchUnseen,
    SampleGoal,
    resolve_goal,
)
from lightning_unlearn.methods._approximate.ignorance import require_telling_batch
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor, require_finite
from lightning_unlearn.methods._approximate.private_rows import private_rows, reset_rows
from lightning_unlearn.methods._approximate.scorer import Scorer
from lightning_unlearn.methods._approximate.search import Descent, Direction
from lightning_unlearn.methods.base import Method


@dataclass
class GuidedMethod(Method, ABC):
    """Changes the weights until a goal is met, or leaves them as they were.

    Attributes:
        goal: ``"match_unseen"``, ``"match_base"``, ``"suppress"``, a function of
            ``(model, metrics)`` that says when to stop, or ``None`` to apply the method once in
            full, with no claim about its effect.
        max_utility_drop: How much held-out accuracy may be lost; for a task without accuracy, the
            share of the way from its loss to that of a model that knows nothing. The limits for
            a single class, and for the metrics that the module logs, are multiples of it.
            ``None``: any.
        batch_size: By default, that of the loaders.
        seed: For the order of the batches and all other chance.
    """

    guarantee = "approximate"
    needs_retain: ClassVar[bool] = True
    needs_classes: ClassVar[bool] = False
    divides_rows: ClassVar[bool] = False
    """Whether it takes its gradients from ``context.gradient_of``, which ranks can share."""

    _: KW_ONLY
    goal: Goal = "match_unseen"
    max_utility_drop: float | None = 0.05
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        resolve_goal(self.goal)
        self.expect("max_utility_drop", 0, optional=True)
        self.expect("batch_size", 1, whole=True, optional=True)
        self.expect("seed", 0, 2**63, whole=True)

    @property
    def trusts_base(self) -> bool:
        return isinstance(resolve_goal(self.goal), MatchBase)

    def most_samples(self, context: Context) -> int:
        """Roughly the most sample visits that a run may spend, for a dry run."""
        return context.forget.size() + (context.retain.size() if self.needs_retain else 0)

    @abstractmethod
    def search(self, context: Context, monitor: Monitor) -> Assessment:
        """Move the weights, and return the check of those that it ends on."""

    def check(self, context: Context) -> None:
        """Raise if the method cannot run. Changes nothing."""
        context.keep_apart()
        if not self.changes_frozen_weights():
            trainable(context.model)
        if (
            isinstance(resolve_goal(self.measurable_goal(context)), MatchUnseen)
            and context.held_out is None
        ):
            raise UnlearnError(
                "goal='match_unseen' compares the forget set with held-out data, and there is "
                "none. Pass val_dataloaders=, or choose goal='suppress' or a function."
            )
        if self.trusts_base:
            require_only_adapters(context.model, "goal='match_base'")
        if self.needs_retain:
            next(context.retain.read(1))
        with torch.no_grad():
            self._check_scores(context)

    def _check_scores(self, context: Context) -> None:
        loss = context.loss(next(iter(context.forget)))
        other = context.held_out or (context.retain if context.has_retain else context.forget)
        with isolated():
            firsts = [next(data.read(1)) for data in (context.forget, other)]
            scorer = Scorer(context, firsts)
            if scorer.samples_interact and isinstance(resolve_goal(self.goal), SampleGoal):
                require_telling_batch(context, firsts[0])
            require_finite(loss)
            if self.needs_classes and scorer.score(firsts[:1]).classes is None:
                raise UnlearnError(
                    f"{type(self).__name__} needs class labels, and this task has none: it takes "
                    "batches of (inputs, labels) and one score a class from the model. Use a "
                    "method that needs only the loss, or pass task=."
                )
            self.check_outputs(context, scorer, context.place(firsts[0]))

    def check_outputs(self, context: Context, scorer: Scorer, batch: Batch) -> None:
        """Raise if the model or a batch lacks something that this method reads."""

    def run(self, context: Context) -> Outcome:
        everything = self.changes_frozen_weights()
        changes = context.model.parameters() if everything else context.parameters.values()
        with context.attempt(self.seed, changes=changes) as outcome:
            self.check(context)
            monitor = self._start(context)
            idle = monitor.first.met and not self.is_certain(context)
            last = monitor.first if idle else self.search(context, monitor)
            context.hold_reset_rows()
            outcome.after = last.metrics
            if last is monitor.first and last.met:
                when = "after that" if context.reset_rows else "at the start"
                outcome.notes.append(f"The goal was met {when}, so no step was taken.")
            elif miss := self._miss(context, last):
                outcome.notes.append(miss)
                return outcome
            elif self.goal is None and not last.met:
                outcome.notes.append("No goal was set, so nothing shows that the model forgot.")
            outcome.details.pop("guard", None)
            outcome.met = True
        return outcome

    def _start(self, context: Context) -> Monitor:
        """Measure the model, and reset what belongs to the erased samples alone."""
        outcome, goal = context.outcome, self.measurable_goal(context)
        monitor = Monitor(context, goal, self.max_utility_drop)
        outcome.before, outcome.details["steps"] = monitor.first.metrics, 0
        context.log(outcome.before, 0)
        of_monitor = len(outcome.notes)
        if not (private := private_rows(context)):
            return monitor
        del outcome.notes[:of_monitor]
        reset_rows(context, private)
        # Retraining too would fail on held-out samples that need these rows, so that is no harm.
        return Monitor(context, goal, self.max_utility_drop)

    def shortfall(self, context: Context) -> str:
        """What to say when the search did no harm, and still ended short of the goal."""
        return "The goal was not met at any strength that was tried. Use another method."

    def measurable_goal(self, context: Context) -> Goal:
        return None if context.held_out is None and self.is_certain(context) else self.goal

    def is_certain(self, context: Context) -> bool:
        """Whether it can solve for the retrained weights, which is better than any goal."""
        return False

    def changes_frozen_weights(self) -> bool:
        return False

    def expect(
        self,
        name: str,
        least: float,
        most: float = math.inf,
        *,
        whole: bool = False,
        optional: bool = False,
    ) -> None:
        """Raise unless the setting of this name is a number in this range."""
        value: Any = getattr(self, name)
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        if not (
            least <= value <= most and value < math.inf if is_number else optional and value is None
        ):
            span = f"of at least {least:g}" if most == math.inf else f"from {least:g} to {most:g}"
            raise UnlearnError(
                f"{type(self).__name__} cannot use {name}={value!r}. "
                f"Pass a {'whole ' * whole}number {span}{', or None' * optional}."
            )

    def _miss(self, context: Context, last: Assessment) -> str | None:
        """Why the weights cannot be published, if they cannot."""
        harm = last.fault or context.outcome.details.get("guard")
        if not all(parameter.isfinite().all() for parameter in context.model.parameters()):
            return "Rolled back: a weight was no longer finite."
        if last.fault or (harm and not last.met and self.goal is not None):
            return f"Rolled back: {harm}."
        if not context.has_moved():
            return "The method found no way to change the weights. Use another method."
        if self.goal is not None and not last.met:
            return self.shortfall(context)
        return None


@dataclass
class StepMethod(GuidedMethod):
    """Takes steps of a calibrated size.

    Attributes:
        max_steps: When to give up. With ``goal=None``, the number of steps.
        step_size: A fixed length for every step, in place of the calibration.
        lora_rank: Step in PEFT adapters of this rank, and merge them at the end.
        lora_targets: The ends of the names of the layers to adapt. By default, all that can be.
    """

    _: KW_ONLY
    max_steps: int = 200
    step_size: float | None = None
    lora_rank: int | None = None
    lora_targets: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("max_steps", 1, whole=True)
        self.expect("step_size", 1e-30, optional=True)
        self.expect("lora_rank", 1, whole=True, optional=True)
        if isinstance(self.lora_targets, str):
            self.lora_targets = [self.lora_targets]

    @abstractmethod
    def directions(self, context: Context, monitor: Monitor) -> Direction:
        """The rule for one run's steps. It may keep state between them."""

    def check(self, context: Context) -> None:
        super().check(context)
        if self.lora_rank:
            adaptable_layers(context.model, self.lora_targets)

    def most_samples(self, context: Context) -> int:
        sets = [context.forget, *([context.retain] if self.needs_retain else [])]
        return self.max_steps * sum(count_rows(next(data.read(1))) for data in sets)

    def shortfall(self, context: Context) -> str:
        steps = counted(self.max_steps, "step")
        return f"The goal was not met in {steps}. Allow more steps, or use another method."

    def changes_frozen_weights(self) -> bool:
        return self.lora_rank is not None

    def search(self, context: Context, monitor: Monitor) -> Assessment:
        rank = self.lora_rank
        with merged_adapters(context.model, rank, self.lora_targets) if rank else nullcontext():
            direction = self.directions(context, monitor)
            descent = Descent(context, monitor, direction, uses_retain=self.needs_retain)
            last = descent.run(self.max_steps, self.step_size)
        # Merging rounds, and it is the merged weights that get published.
        return monitor.check(context.outcome.details["steps"]) if rank and last.met else last


@dataclass
class LossMethod(StepMethod):
    """A method that is only its loss.

    Attributes:
        optimizer: ``"adam"`` takes Adam's direction at unit length. ``"sgd"`` takes the plain
            gradient, so that a ``step_size`` is a learning rate.
    """

    divides_rows = True

    _: KW_ONLY
    optimizer: Literal["adam", "sgd"] = "adam"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer not in ("adam", "sgd"):
            raise UnlearnError(f"optimizer={self.optimizer!r} is unknown. Use 'adam' or 'sgd'.")

    @abstractmethod
    def loss(self, context: Context, forget: Any, retain: Any) -> Tensor:
        """What one step lowers. ``retain`` is None for a method that does not need it."""

    def new_adam(self) -> Adam:
        return Adam()

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        shaped = self.new_adam() if self.optimizer == "adam" else dict
        loss = partial(self.loss, context)
        return lambda forget, retain: shaped(context.gradient_of(loss, forget, retain))
