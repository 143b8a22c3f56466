"""Sharing stages among ranks, and how long they will take."""

from collections import defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from statistics import median

from lightning_unlearn.sisa.restarts import Restart
from lightning_unlearn.store import RunRecord


@dataclass
class Task:
    """One of the stages that a restart has to train."""

    restart: Restart
    place: int

    @cached_property
    def stage(self) -> int:
        return self.restart.stages[self.place]

    @cached_property
    def visits(self) -> int:
        return self.restart.plan.visits(self.stage)


Turn = list[list[Task]]
"""What each rank trains before they all meet."""


def turns_of(restarts: list[Restart], ranks: int) -> list[Turn]:
    """A rank keeps its shards. While another has a long stage, it takes several short ones."""
    queues, loads = [deque[Task]() for _ in range(ranks)], [0] * ranks
    for restart in sorted(restarts, key=lambda restart: -restart.visits * (ranks > 1)):
        rank = loads.index(min(loads))
        queues[rank] += (Task(restart, place) for place in range(len(restart.stages)))
        loads[rank] += restart.visits
    turns = []
    while any(queues):
        longest = max(queue[0].visits for queue in queues if queue)
        turns.append([_take(queue, longest) for queue in queues])
    return turns


def _take(queue: deque[Task], visits: int) -> list[Task]:
    tasks: list[Task] = []
    while queue and (not tasks or 2 * visits > queue[0].visits):
        tasks.append(queue.popleft())
        visits -= tasks[-1].visits
    return tasks


def expected_seconds(turns: list[Turn], recorded: list[RunRecord]) -> float | None:
    """From the pace of the ``recorded`` stages. None if they were not timed."""
    timed: dict[int | None, list[float]] = defaultdict(list)
    for run in recorded:
        if run.seconds and run.samples_trained:
            for key in (run.slice, None):
                timed[key].append(run.seconds / run.samples_trained)
    if not timed:
        return None
    # A stage's fixed cost weighs more in an early slice, and a process's first stage is slow.
    pace = {key: median(paces) for key, paces in timed.items()}
    return sum(
        max(sum(task.visits * pace.get(task.stage, pace[None]) for task in tasks) for tasks in turn)
        for turn in turns
    )
