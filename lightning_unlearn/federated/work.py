"""What a request does to a federation's model: retraining, or an approximate method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.federated.history import KIND, History, Recorder
from lightning_unlearn.federated.methods import Departure
from lightning_unlearn.federated.retraining import Replay, clean_rounds
from lightning_unlearn.federated.rounds import Clients, Outcome, Round, derived_seed
from lightning_unlearn.functional.tree import to_bytes
from lightning_unlearn.functional.weights import State, weights_hash
from lightning_unlearn.requests import LifeCycle, Service
from lightning_unlearn.requests.sweep import START, WEIGHTS, stage_role
from lightning_unlearn.store import Model
from lightning_unlearn.store.numbers import union
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.guard import refuse_tainted, sources_of
from lightning_unlearn.training.inheritance import Heritage, describe_inheritance
from lightning_unlearn.training.stored_weights import Start, read_weights, save_weights


@dataclass
class Site:
    """Where a request is served: this process, or a Flower server.

    Attributes:
        new_module: Builds the architecture, where the server has it.
        given: Starting weights for ``Retrain(start="given")``.
        check: Adds the site's own findings on the model and the method, when there is work to do.
        on_round: Is told of each round, with its weights.
    """

    history: History
    name: str
    clients: Clients
    new_module: Callable[[], nn.Module] | None
    given: State | None
    check: Callable[[Model, Any, Findings], None]
    on_round: Callable[[Round, State], object] | None = None


@dataclass
class Work(ABC):
    """Making one checks the request and estimates its cost. Only ``execute`` writes."""

    site: Site
    cycle: LifeCycle
    model: Model
    method: Any
    service: Service
    findings: Findings

    def __post_init__(self) -> None:
        history, clients, erased = self.site.history, self.site.clients, self.cycle.erased
        self.store, self.fitted = history.store, history.fitted(self.model)
        self.replay = Replay.of(history, clients, self.fitted, erased)
        present = self.replay.present
        self.remaining = sorted(set(present) - history.refused(present, erased, self.model))
        if not self.remaining:
            raise UnlearnError(
                "No other client is in reach, and a federation cannot unlearn its last one. Pass "
                "or connect the remaining clients; if there are none, delete the model with "
                f"Store.retire({self.model.label!r})."
            )
        self.service.samples_full = self.replay.visits
        self.prepare()

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def execute(self, request: int) -> Model:
        """Build the draft, and complete the service."""

    def record(self, recorder: Recorder, draft: Model, outcome: Outcome) -> None:
        recorder.enrol(outcome)
        recorder.add(draft, outcome, final=False)
        self.store.journal.collect_garbage()
        self.service.samples_retrained += outcome.visits
        self.service.details["updates_left_out"] += len(outcome.left_out)
        if self.site.on_round:
            self.site.on_round(outcome.round, outcome.state)

    def count_anew(self) -> None:
        self.service.samples_retrained = self.service.details["updates_left_out"] = 0


class Retraining(Work):
    def prepare(self) -> None:
        renewed = self._choose_start()
        self.kept = (
            [] if renewed else clean_rounds(self.site.history, self.model, self.cycle.erased)
        )
        self.replay.rounds = self.replay.rounds[len(self.kept) :]
        self.replay.check(self.findings, compare_setups=self.method.start == "recorded")
        if not (self.service.samples_full or self.replay.absent):
            self.findings.warn("No remaining client took part, so the model is untrained again.")
        self.service.samples_retrained = self.replay.visits
        self.service.details |= {"rounds_kept": len(self.kept), "rounds": len(self.replay.rounds)}

    def execute(self, request: int) -> Model:
        store, old, kept = self.store, self.model, self.kept
        roles = [stage_role(played.run.id) for played in kept]
        files = {role: old.files[role] for role in roles if role in old.files}
        with store.journal.transaction():
            draft = store.recording.begin_model(
                old.name,
                KIND,
                recipe=old.recipe | {"start": self.start.hash, "inherited": self.inherited},
                parents=self.parents,
                runs=[played.run.id for played in kept],
                files=files | ({WEIGHTS: files[roles[-1]]} if kept else {}),
                replaces=old,
                request=request,
            )
            store.recording.add_file(draft, to_bytes(self.start.state), START)
        state = read_weights(store, draft, self.start) if kept else self.start.state
        recorder = Recorder(self.site.history, self.site.clients, self.start, kept)
        self.count_anew()
        for outcome in self.replay.play(state, self.findings):
            self.record(recorder, draft, outcome)
            state = outcome.state
        self.service.weights_after = save_weights(store, draft, state, self.start)
        return draft

    def _choose_start(self) -> bool:
        """Whether the start is another than the recorded rounds had."""
        store, erased, given = self.store, self.cycle.erased, self.site.given
        if self.method.start == "recorded":
            heritage = Heritage(store, self.model, erased, self.findings)
            self.start, self.parents = heritage.start, heritage.parents
            self.inherited = heritage.inherited
            return heritage.renewed
        if given is None:
            raise UnlearnError(
                "Retrain(start='given') needs the new starting weights. Pass model=."
            )
        sources = sources_of(store, given)
        self.start, self.inherited = Start(given), describe_inheritance(given, sources)
        self.parents = sorted({source.model for source in sources.values()})
        refuse_tainted(store, self.parents, "The given weights", erased, exact=True)
        return True


class Approximation(Work):
    def prepare(self) -> None:
        site, model, last = self.site, self.model, self.fitted[-1]
        self.start = Start.of(self.store, model)
        numbers = site.history.numbers(self.cycle.subjects)
        self.held = self.store.lineage.held(model, self.cycle.own)
        holding = site.history.owners(numbers.values(), self.held)
        rows = {part.client: part.rows for each in self.fitted for part in each.parts}
        self.departure = Departure(
            state=read_weights(self.store, model, self.start),
            start=self.start.state,
            order=replace(last.order, seed=derived_seed(last.order.seed, len(model.runs))),
            clients=site.clients,
            leaving={n: rows.get(numbers[n], 1) for n in sorted(numbers) if numbers[n] in holding},
            remaining=self.remaining,
            new_module=site.new_module,
            findings=self.findings,
            details=self.service.details,
            record=self._record,
        )
        self.method.check(self.departure)
        if self.replay.absent:
            self.findings.warn(
                f"The rounds lack {counted(self.replay.absent, 'client')} that took part and did "
                "not leave, so the model may also forget what they taught it."
            )
        numbers = site.history.numbers(self.remaining)
        total = sum(site.clients.rows(name) or rows.get(numbers[name], 0) for name in numbers)
        rounds = 1 + self.method.rounds * last.order.participation
        self.service.samples_retrained = round(total * last.order.epochs * rounds)
        self.service.details["rounds"] = 1 + self.method.rounds

    def execute(self, request: int) -> Model:
        store, old = self.store, self.model
        stages = {stage_role(run) for run in old.runs}
        clean = {
            stage_role(p.run.id) for p in clean_rounds(self.site.history, old, self.cycle.erased)
        }
        self.draft = store.recording.begin_model(
            old.name,
            KIND,
            recipe=old.recipe,
            parents=old.parents,
            runs=old.runs,
            files={role: file for role, file in old.files.items() if role not in stages - clean},
            replaces=old,
            request=request,
            forgotten=union([store.journal.set(old.forgotten), self.held]),
            gap=old.gap,
        )
        self.recorder = Recorder(self.site.history, self.site.clients, self.start, [])
        self.count_anew()
        self.method.run(self.departure)
        state = self.departure.state
        if weights_hash(state) == old.weights:
            raise UnlearnError(
                f"{self.service.method!r} left the weights as they were, so nothing was published "
                "and the request is pending. Check the learning rate, or use another method."
            )
        self.service.weights_after = save_weights(store, self.draft, state, self.start)
        return self.draft

    def _record(self, outcome: Outcome) -> None:
        self.record(self.recorder, self.draft, outcome)
