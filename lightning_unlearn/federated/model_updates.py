"""What a request does to a federation's model: retraining, or an approximate method."""

from abc import abstractmethod
from dataclasses import replace

from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.inheritance import Origin, given_origin, recorded_origin
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, read_weights, save_weights
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.federated.history import KIND, RoundRecorder
from lightning_unlearn.federated.methods import Departure, FederatedMethod
from lightning_unlearn.federated.round_replay import RoundReplay, clean_rounds
from lightning_unlearn.federated.rounds import RoundOutcome, derived_seed
from lightning_unlearn.federated.site import RemovalMethod, Site
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests import LifeCycle, ModelUpdate, Service
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model
from lightning_unlearn.store.numbers import union
from lightning_unlearn.store.roles import START, WEIGHTS, stage_role

_LIMITS = (
    "The record shows whose updates were averaged, not what each client trained on, and verify "
    "cannot replay federated rounds.",
    "Clients were sent earlier global models, and their copies are beyond the store's reach.",
)


class FederatedUpdate(ModelUpdate):
    """Making one checks the request and estimates its cost. Only ``run`` writes."""

    model: Model

    def __init__(
        self, site: Site, cycle: LifeCycle, method: RemovalMethod, findings: Findings
    ) -> None:
        self.site, self.cycle, self.method, self.findings = site, cycle, method, findings
        self.store, self.model = cycle.store, site.history.require(site.name)
        self.service = Service(
            self.model.label,
            method.name,
            method.guarantee,
            plain(method),
            weights_before=self.model.weights,
            weights_after=self.model.weights,
            notes=findings.notes,
        )
        self.needed = cycle.needs(self.model, method.guarantee)
        if self.needed:
            self._find_clients()
            self.prepare()
            site.check(self.model, method, findings)
            findings.notes += _LIMITS
            findings.settle()

    def _find_clients(self) -> None:
        history, clients, erased = self.site.history, self.site.clients, self.cycle.erased
        self.fitted = history.fitted(self.model)
        self.replay = RoundReplay.of(history, clients, self.fitted, erased)
        present = self.replay.present
        self.remaining = sorted(set(present) - history.refused(present, erased, self.model))
        if not self.remaining:
            raise UnlearnError(
                "No other client is in reach, and a federation cannot unlearn its last one. Pass "
                "or connect the remaining clients; if there are none, delete the model with "
                f"Store.retire({self.model.label!r})."
            )
        self.service.samples_full = self.replay.visits

    @abstractmethod
    def prepare(self) -> None:
        """The method's own checks and estimate."""

    def record(self, recorder: RoundRecorder, draft: Model, outcome: RoundOutcome) -> None:
        recorder.enrol(outcome)
        recorder.add(draft, outcome, final=False)
        self.store.journal.collect_garbage()
        self.service.samples_retrained += outcome.visits
        self.service.details["updates_left_out"] += len(outcome.left_out)
        if self.site.on_round:
            self.site.on_round(outcome.round, outcome.state)

    def count_anew(self) -> None:
        self.service.samples_retrained = self.service.details["updates_left_out"] = 0


class RoundRetrain(FederatedUpdate):
    """Plays the recorded rounds again, from the first that an erased client took part in."""

    method: Retrain

    def prepare(self) -> None:
        self.origin = self._origin()
        clean = clean_rounds(self.site.history, self.model, self.cycle.erased)
        self.kept = [] if self.origin.renewed else clean
        self.replay.rounds = self.replay.rounds[len(self.kept) :]
        self.replay.check(self.findings, compare_setups=self.method.start == "recorded")
        if not (self.service.samples_full or self.replay.absent):
            self.findings.warn("No remaining client took part, so the model is untrained again.")
        self.service.samples_retrained = self.replay.visits
        self.service.details |= {"rounds_kept": len(self.kept), "rounds": len(self.replay.rounds)}

    def run(self, request: int) -> Model:
        store, old, kept, start = self.store, self.model, self.kept, self.origin.start
        roles = [stage_role(played.run.id) for played in kept]
        files = {role: old.files[role] for role in roles if role in old.files}
        with store.journal.transaction():
            draft = store.recording.begin_model(
                old.name,
                KIND,
                recipe=old.recipe | {"start": start.hash, "inherited": self.origin.inherited},
                parents=self.origin.parents,
                runs=[played.run.id for played in kept],
                files=files | ({WEIGHTS: files[roles[-1]]} if kept else {}),
                replaces=old,
                request=request,
            )
            store.recording.add_file(draft, to_bytes(start.state), START)
        state = read_weights(store, draft, start) if kept else start.state
        recorder = RoundRecorder(self.site.history, self.site.clients, start, kept)
        self.count_anew()
        for outcome in self.replay.play(state, self.findings):
            self.record(recorder, draft, outcome)
            state = outcome.state
        self.service.weights_after = save_weights(store, draft, state, start)
        return draft

    def _origin(self) -> Origin:
        if self.method.start == "recorded":
            return recorded_origin(self.store, self.model, self.cycle.erased, self.findings)
        if self.site.given is None:
            raise UnlearnError(
                "Retrain(start='given') needs the new starting weights. Pass model=."
            )
        return given_origin(self.store, self.site.given, self.cycle.erased, self.findings)


class Approximation(FederatedUpdate):
    """Adds the rounds of an approximate method to the recorded ones."""

    method: FederatedMethod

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

    def run(self, request: int) -> Model:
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
        self.recorder = RoundRecorder(self.site.history, self.site.clients, self.start, [])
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

    def _record(self, outcome: RoundOutcome) -> None:
        self.record(self.recorder, self.draft, outcome)
