"""What a request does to a federation's model: retraining, or an approximate method."""

from abc import abstractmethod
from dataclasses import replace

from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.inheritance import Origin, given_origin, recorded_origin
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, read_weights, save_weights
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.history import KIND, RoundRecorder
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.progress import Progress
from lightning_unlearn.federated.residuals import Residuals, residual_role
from lightning_unlearn.federated.round_replay import RoundReplay, clean_rounds
from lightning_unlearn.federated.rounds import RoundOutcome, derived_seed
from lightning_unlearn.federated.site import RemovalMethod, Site
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests import LifeCycle, ModelUpdate, Service
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model
from lightning_unlearn.store.roles import START, WEIGHTS, stage_role

_LIMITS = (
    "The record shows whose updates were averaged, not what each client trained on.",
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

    def record(
        self, recorder: RoundRecorder, draft: Model, before: State, outcome: RoundOutcome
    ) -> None:
        recorder.enrol(outcome)
        self.service.samples_retrained += outcome.visits
        self.service.details["updates_left_out"] += len(outcome.left_out)
        with self.store.journal.transaction():
            recorder.add(draft, before, outcome, final=False)
            # After a retraining that went otherwise, a new start can still give the twin's bits.
            (self.progress.save if self.replay.is_as_recorded else self.progress.discard)(draft)
        self.store.journal.collect_garbage()
        if self.site.on_round:
            self.site.on_round(outcome.round, outcome.state)

    def resume(self, *plan: object) -> tuple[Model | None, int]:
        """The draft of an interrupted call with this plan and these clients, and its rounds."""
        numbers = self.site.history.numbers(self.remaining)
        setups = [[number, self.site.clients.setup(name)] for name, number in numbers.items()]
        self.progress = Progress(self.store, self.service, [*plan, setups])
        return self.progress.resume(self.model)

    def complete(self, draft: Model, state: State, start: Start) -> Model:
        with self.store.journal.transaction():
            # A method may have changed the weights since their last round.
            self.progress.discard(draft)
            self.service.weights_after = save_weights(self.store, draft, state, start)
        return draft


class RoundRetrain(FederatedUpdate):
    """Plays the recorded rounds again, from the first that an erased client took part in."""

    method: Retrain

    def prepare(self) -> None:
        self.origin = self._origin()
        clean = clean_rounds(self.site.history, self.model, self.cycle.erased)
        # The sums of updates cannot be wound back to a round.
        self.keeps_residuals = Residuals(self.store, self.model).are_kept
        self.kept = [] if self.origin.renewed or self.keeps_residuals else clean
        self.replay.rounds = self.replay.rounds[len(self.kept) :]
        self.replay.check(self.findings, compare_setups=self.method.start == "recorded")
        if not (self.service.samples_full or self.replay.absent):
            self.findings.warn("No remaining client took part, so the model is untrained again.")
        self.service.samples_retrained = self.replay.visits
        self.service.details |= {"rounds_kept": len(self.kept), "rounds": len(self.replay.rounds)}

    def run(self, request: int) -> Model:
        store, start, history = self.store, self.origin.start, self.site.history
        parts = [[part.client for part in each.parts] for each in self.replay.rounds]
        draft, played = self.resume(start.hash, parts)
        draft = draft or self._begin(request)
        self.replay.rounds = self.replay.rounds[played:]
        state = read_weights(store, draft, start) if draft.runs else start.state
        recorder = RoundRecorder(history, self.site.clients, start, history.played(draft))
        for outcome in self.replay.play(state, self.findings, keep_updates=self.keeps_residuals):
            self.record(recorder, draft, state, outcome)
            state = outcome.state
        return self.complete(draft, state, start)

    def _begin(self, request: int) -> Model:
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
            residuals=Residuals(self.store, model),
            numbers=numbers,
        )
        self.method.check(self.departure)
        site.acceptance.check(self.departure)
        if self.replay.absent:
            self.findings.warn(
                f"The rounds lack {counted(self.replay.absent, 'client')} that took part and did "
                "not leave, so the model may also forget what they taught it."
            )
        numbers = site.history.numbers(self.remaining)
        total = sum(site.clients.rows(name) or rows.get(numbers[name], 0) for name in numbers)
        opening = self.method.opening_rounds(self.departure)
        rounds = opening + self.method.rounds * last.order.participation
        self.service.samples_retrained = round(total * last.order.epochs * rounds)
        self.service.details["rounds"] = opening + self.method.rounds
        if self.departure.residuals.are_kept:
            self.findings.note(
                "The store keeps the remaining clients' summed updates, from which the leaving "
                "clients' can be estimated. An exact request deletes them."
            )

    def run(self, request: int) -> Model | None:
        store, departure = self.store, self.departure
        draft, played = self.resume(sorted(departure.numbers.values()))
        self.draft = draft or self._begin(request)
        if played:
            departure.resume(played, read_weights(store, self.draft, self.start))
        self.recorder = RoundRecorder(self.site.history, self.site.clients, self.start, [])
        self.method.run(departure)
        if weights_hash(departure.state) == self.model.weights:
            self.progress.discard(self.draft)
            raise UnlearnError(
                f"{self.service.method!r} left the weights as they were, so nothing was published "
                "and the request is pending. Check the learning rate, or use another method."
            )
        metrics, expects_harm = self.service.metrics, self.method.is_left_unrepaired
        if not self.site.acceptance.allows(departure, metrics, expects_harm=expects_harm):
            self.progress.discard(self.draft)
            self.service.target_missed = True
            return None
        return self.complete(self.draft, departure.state, self.start)

    def _begin(self, request: int) -> Model:
        store, old = self.store, self.model
        clean = clean_rounds(self.site.history, old, self.cycle.erased)
        tainted = set(map(stage_role, old.runs)) - {stage_role(each.run.id) for each in clean}
        tainted |= set(map(residual_role, self.departure.numbers.values()))
        with store.journal.transaction():
            draft = store.recording.begin_treated(old, request, self.held)
            store.recording.set_files(draft, dict.fromkeys(tainted & old.files.keys()))
        return draft

    def _record(self, outcome: RoundOutcome) -> None:
        self.record(self.recorder, self.draft, self.departure.original, outcome)
