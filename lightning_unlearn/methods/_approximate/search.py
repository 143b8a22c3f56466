"""Moving the weights until the goal is met, with no step size given."""

import math
from collections.abc import Callable, Iterator, Mapping

from torch import Tensor

from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import Vector, length, widened
from lightning_unlearn.methods._approximate.context import Context, Leg
from lightning_unlearn.methods._approximate.goals import SampleGoal, Standing
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor

Direction = Callable[[Batch, Batch], Vector]
"""From a forget batch and a retain batch to a vector of about unit length to move against."""

_FIRST_EFFECT = 0.01
"""The first step changes the loss by about this share of what the model knows."""
_PLANNED_STEPS = 20
_MOST_ROLLBACKS = 4
_HALVINGS = 7


class PreciseWeights:
    """The trainable parameters, with 32-bit copies where small steps would round away."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self.values = {name: widened(p.detach()) for name, p in parameters.items()}

    def copy(self) -> Vector:
        return {name: value.clone() for name, value in self.values.items()}

    def set(self, point: Vector, direction: Vector | None = None, size: float = 0.0) -> None:
        """Go to ``point + size * direction``."""
        for name, value in self.values.items():
            value.copy_(point[name])
            if direction is not None:
                value.add_(direction[name], alpha=size)
            if value.dtype != self._parameters[name].dtype:
                self._parameters[name].detach().copy_(value)


def along(
    monitor: Monitor,
    move: Callable[[float], None],
    low: float,
    high: float,
    check: Assessment,
    step: int,
) -> tuple[float, Assessment]:
    """Bisect between a point that falls short and one that goes too far, which ``check`` is of.

    Leaves the weights at the first point that is just right, else the least that met the goal,
    else the furthest that did no harm.
    """
    best = (high, check)
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        move(middle)
        check = monitor.check(step)
        if check.met and not check.standing.overshot:
            return middle, check
        if check.met or not (check.fault or best[1].met):
            best = (middle, check)
        low, high = (low, middle) if check.met or check.fault else (middle, high)
    move(best[0])
    return best


def widen(
    context: Context, monitor: Monitor, move: Callable[[float], None], first: float, most: float
) -> tuple[float, Assessment]:
    """For a method that is one move of some strength: double it until it suffices, then bisect."""
    low, strength = 0.0, first
    for trial in range(1, 64):
        move(strength)
        check = monitor.check(1)
        context.log(check.metrics | {"strength": strength}, trial)
        if check.fault or check.met or strength >= most or monitor.goal is None:
            break
        low, strength = strength, min(2 * strength, most)
    if monitor.goal is not None and (check.fault or check.standing.overshot):
        if check.fault:
            context.outcome.details["guard"] = check.fault
        return along(monitor, move, low, strength, check, 1)
    return strength, check


class Descent:
    """Steps against a direction, and checks every few steps.

    A trial of the first step sets the size. It then grows while the goal comes nearer too slowly,
    and shrinks when the goal recedes. After a check that finds harm, the weights go back to the
    last good ones and the size is halved.
    """

    def __init__(
        self, context: Context, monitor: Monitor, direction: Direction, *, uses_retain: bool
    ) -> None:
        self._context, self._monitor, self._direction = context, monitor, direction
        self._weights = PreciseWeights(context.parameters)
        self._retain: Iterator[Batch] | None = context.retain.endless() if uses_retain else None
        self._start, self._turn = monitor.first, 0
        self._samples_before = context.outcome.samples
        self._size: float | None = None
        self._first_size = 0.0

    def run(
        self,
        max_steps: int,
        fixed_size: float | None,
        start: Assessment | None = None,
        taken: int = 0,
    ) -> Assessment:
        """Returns the check of the weights that it ends on.

        Args:
            start: The check of the present weights, if ``taken`` steps have already moved them.
        """
        context, monitor, weights = self._context, self._monitor, self._weights
        details = context.outcome.details
        self._start = start or monitor.first
        good, good_weights = self._start, weights.copy()
        self._size, ceiling, kept, rollbacks = fixed_size, math.inf, taken, 0
        while self._turn < max_steps and not good.met:
            context.outcome.legs.append(leg := Leg())
            fault = self._walk(leg, good.standing, max_steps)
            step = kept + len(leg.sizes)
            check = Assessment(good.standing, {}, fault) if fault else monitor.check(step)
            if check.fault:
                details["guard"] = check.fault
            passed = check.standing.distance <= 0 and (check.fault or check.standing.overshot)
            if passed and monitor.goal and not fixed_size:
                leg.kept, check = self._shortened(good_weights, check, step)
            context.log(check.metrics | {"step_size": self._size or 0.0}, taken + self._turn)
            if check.fault:
                weights.set(good_weights)
                leg.kept, rollbacks = 0.0, rollbacks + 1
                if fixed_size or not self._size or rollbacks > _MOST_ROLLBACKS:
                    good = Assessment(good.standing, good.metrics, check.fault)
                    break
                self._size = ceiling = self._size / 2
                continue
            if self._size and not (fixed_size or check.met):
                share = len(leg.sizes) / min(_PLANNED_STEPS, max_steps / 2)
                self._size = min(self._next_size(self._size, good, check, share), ceiling)
            good, good_weights, kept = check, weights.copy(), step
        details.update(steps=kept, step_size=self._size, rollbacks=rollbacks)
        return good

    def _walk(self, leg: Leg, standing: Standing, max_steps: int) -> str | None:
        """Take the steps up to the next check. Returns a fault that cut them short."""
        monitor, weights = self._monitor, self._weights
        batches = monitor.pending_batches(standing)
        while len(leg.sizes) < self._steps_between_checks() and self._turn < max_steps:
            direction = self._next_direction(batches)
            leg.sizes.append(0.0)
            if not math.isfinite(reach := length(direction)):
                return "the gradient was no longer finite"
            if not reach:
                continue
            leg.sizes[-1] = self._size = self._size or self._calibrated(direction)
            weights.set(weights.values, direction, -self._size)
            # Each step pushes every sample of a small set, and would push some too far.
            if monitor.can_glance:
                if (standing := monitor.glance()).distance <= 0:
                    break
                batches = monitor.pending_batches(standing)
        return None

    def _next_direction(self, batches: list[Batch]) -> Vector:
        forget = self._context.place(batches[self._turn % len(batches)])
        retain = None if self._retain is None else next(self._retain)
        self._turn += 1
        return self._direction(forget, retain)

    def _steps_between_checks(self) -> int:
        """So that checking costs less than stepping, and a tenth of it where it only logs."""
        samples = self._context.outcome.samples - self._samples_before
        if not (self._turn and samples):
            return 1
        ratio = self._monitor.cost * self._turn / samples
        return min(max(round(ratio / 2), 1), 5) if self._monitor.steers else math.ceil(4 * ratio)

    def _calibrated(self, direction: Vector) -> float:
        """The largest size, to a factor of two, at which this step has only a slight effect."""
        weights, monitor = self._weights, self._monitor
        start, before, allowed = weights.copy(), monitor.probe(), _FIRST_EFFECT * monitor.knowledge

        def is_slight(size: float) -> bool:
            weights.set(start, direction, -size)
            return bool(((monitor.probe() - before).abs() <= allowed).all())

        scale = (length(start) or 1.0) / length(direction)
        size = 1e-3 * scale
        if is_slight(size):
            while size < 0.05 * scale and is_slight(2 * size):
                size *= 2
        else:
            while size > 1e-9 * scale and not is_slight(size := size / 2):
                pass
        weights.set(start)
        self._first_size = size
        return size

    def _next_size(self, size: float, before: Assessment, after: Assessment, share: float) -> float:
        """``share`` is how much of the planned number of steps lies between the two checks."""
        monitor = self._monitor
        if monitor.goal is None:
            return size
        if isinstance(monitor.goal, SampleGoal):
            whole, left = self._start.standing.distance, before.standing.distance
            gained = left - after.standing.distance
        else:
            whole = left = monitor.knowledge
            gained = after.metrics["forget_loss"] - before.metrics["forget_loss"]
        # The last samples' losses always rise slowly, and longer steps would only end in harm.
        homing_in = not monitor.has_classes and left < 0.9 * whole
        if homing_in and gained < 0:
            return max(0.7 * size, min(size, self._first_size))
        if gained / (left if homing_in else whole) < 0.5 * share:
            return 1.5 * size
        return 0.7 * size if gained / whole > 2 * share else size

    def _shortened(
        self, good_weights: Vector, check: Assessment, step: int
    ) -> tuple[float, Assessment]:
        """The last steps went past the goal, so keep only a share of them."""
        weights = self._weights
        change = {name: value - good_weights[name] for name, value in weights.values.items()}
        move = lambda share: weights.set(good_weights, change, share)  # noqa: E731
        return along(self._monitor, move, 0.0, 1.0, check, step)
