"""What a method did on the first copy, so that it does the very same on the others.

Noise cancels only if each update is the same function of its copy. So the choices that a run makes
as it goes (batches, chance, step sizes, rollbacks, when to stop) are made once.
"""

import copy
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import global_state, restore_global_state
from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.methods._approximate.context import Context, Leg, Outcome
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor
from lightning_unlearn.methods._approximate.search import Direction, PreciseWeights
from lightning_unlearn.methods.approximate import StepMethod

RandomState = dict[str, Any]


@dataclass
class Schedule:
    """One run's choices.

    Attributes:
        monitor: The first copy's. Scoring the others would cost time and decide nothing.
        starts: The random states at which the search began and its rule was made.
    """

    monitor: Monitor | None = None
    starts: list[RandomState] = field(default_factory=list)
    steps: list[tuple[Any, Any, RandomState]] = field(default_factory=list)
    legs: list[Leg] = field(default_factory=list)


def calibrate(method: StepMethod, context: Context) -> tuple[Outcome, Schedule]:
    """Run the method as always, and take notes."""
    schedule, method = Schedule(), copy.copy(method)
    own_search, own_directions = method.search, method.directions

    def search(context: Context, monitor: Monitor) -> Assessment:
        schedule.monitor = monitor
        schedule.starts.append(global_state())
        return own_search(context, monitor)

    def directions(context: Context, monitor: Monitor) -> Direction:
        schedule.starts.append(global_state())
        rule = own_directions(context, monitor)

        def direction(forget: Any, retain: Any) -> Vector:
            schedule.steps.append((forget, retain, global_state()))
            return rule(forget, retain)

        return direction

    with patched(method, search=search, directions=directions):
        outcome = method.run(context)
    schedule.legs = outcome.legs
    return outcome, schedule


def repeat(method: StepMethod, context: Context, schedule: Schedule) -> Outcome:
    """Take the schedule's steps, inside whatever the method sets up: adapters, hooks, teachers."""
    if schedule.monitor is None or not schedule.steps:
        return Outcome(met=True)
    method = copy.copy(method)
    own_directions = method.directions

    def directions(context: Context, monitor: Monitor) -> Direction:
        restore_global_state(schedule.starts[1])
        rule = own_directions(context, monitor)
        _follow(schedule, rule, PreciseWeights(context.parameters))
        # The steps are taken, so the search that asked for this rule must add none.
        method.max_steps = 0
        return rule

    with context.attempt(method.seed, changes=context.model.parameters()) as outcome:
        method.check(context)
        restore_global_state(schedule.starts[0])
        with patched(method, directions=directions):
            method.search(context, schedule.monitor)
        outcome.met = True
    return outcome


def _follow(schedule: Schedule, rule: Direction, weights: PreciseWeights) -> None:
    steps = iter(schedule.steps)
    for leg in schedule.legs:
        start = None if leg.kept == 1 else weights.copy()
        # A leg that was rolled back is taken too, since the rule may remember its gradients.
        for size, step in zip(leg.sizes, islice(steps, len(leg.sizes)), strict=True):
            forget, retain, state = step
            restore_global_state(state)
            direction = rule(forget, retain)
            if size:
                weights.set(weights.values, direction, -size)
        if start is not None:
            change = {name: value - start[name] for name, value in weights.values.items()}
            weights.set(start, change if leg.kept else None, leg.kept)
