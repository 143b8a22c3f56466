"""What waits in a store, which models it waits for, and what serving it would cost."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from lightning_unlearn.errors import counted
from lightning_unlearn.store.records import Model, RunRecord
from lightning_unlearn.store.request_queue import Request
from lightning_unlearn.store.store import Store


@dataclass(frozen=True)
class ModelLoad:
    """The requests that wait for one model, and an estimate of the retraining from its records.

    ``visits`` and ``full`` count sample visits. A set-up that differs without the rows, say in a
    scaler, makes it cost up to ``full``.
    """

    model: Model
    requests: list[int]
    visits: int
    full: int
    seconds: float | None

    @property
    def cost(self) -> str:
        if not (self.visits and self.full):
            return ""
        time = "" if self.seconds is None else f", about {duration(max(self.seconds, 1))}"
        share = f"{self.visits / self.full:.0%} of a full retrain"
        return f"{counted(self.visits, 'sample visit')}, {share}{time}"


class Backlog:
    """A store's queue at one moment.

    Attributes:
        requests: All of them, oldest first.
        waiting: Those that are pending or open, the most urgent first.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self.requests: list[Request] = store.requests()
        waiting = (request for request in self.requests if request.waits)
        self.waiting = sorted(waiting, key=lambda request: (request.due, request.id))

    @cached_property
    def loads(self) -> list[ModelLoad]:
        """For each model that some request waits for, parents first."""
        store = self._store
        waits_for: dict[str, list[int]] = {}
        for request in self.requests:
            for label in request.outstanding:
                waits_for.setdefault(label, []).append(request.id)
        models = (model for model in self.family(store.lineage.live()) if model.live)
        return [self._load(m, waits_for[m.label]) for m in models if m.label in waits_for]

    def parents(self, model: Model) -> list[Model]:
        """The latest versions of the models that it started from."""
        lineage = self._store.lineage
        latest = {p.id: p for p in map(lineage.latest, lineage.parents(model))}
        return [parent for parent in latest.values() if parent.id != model.id]

    def family(self, models: Iterable[Model]) -> list[Model]:
        """These models and their ancestors, with parents first, and otherwise the oldest fit.

        A recipe may load its parent by name, so all fits of that name come before it.
        """
        ordered: dict[int, Model] = {}
        seen: set[int] = set()

        def add(model: Model) -> None:
            if model.id not in seen:
                seen.add(model.id)
                for parent in self.parents(model):
                    add(parent)
                ordered[model.id] = model

        models = list(models)
        descents = {(p.name, m.name) for m in models for p in self.parents(m) if p.name != m.name}
        depths = Counter[str]()
        for _ in descents:
            for parent, child in descents:
                depths[child] = max(depths[child], depths[parent] + 1)
        for model in sorted(models, key=lambda m: (depths[m.name], m.name, m.fit)):
            add(model)
        return list(ordered.values())

    def _load(self, model: Model, requests: list[int]) -> ModelLoad:
        lineage, erased = self._store.lineage, self._store.erasures.all()
        runs = lineage.runs(model)
        everything = len(lineage.inherited(model, erased)) or lineage.gap(model)
        redone: list[RunRecord] = []
        for run in sorted(runs, key=lambda run: (run.slice or 0, run.id)):
            follows = any(earlier.shard == run.shard for earlier in redone)
            if everything or follows or len(lineage.held_by_run(run, erased, offered=True)):
                redone.append(run)
        visits, full = (sum(run.samples_trained for run in part) for part in (redone, runs))
        own = sum(run.samples_trained for run in runs if run.model == model.id)
        seconds = None
        if own and model.published:
            took = datetime.fromisoformat(model.published) - datetime.fromisoformat(model.began)
            seconds = took.total_seconds() * visits / own
        return ModelLoad(model, requests, visits, full, seconds)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days} d {hours} h" if days else f"{hours} h {minutes} min"
    return f"{minutes} min" if minutes else f"{seconds} s"
