"""Replaying a federation's receipt: all rounds behind its weights are played again."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.audit.checks import REPLAY_CHECKS, Check, Finding, run_check
from lightning_unlearn.audit.evidence import Evidence
from lightning_unlearn.errors import counted
from lightning_unlearn.federated.history import KIND, History
from lightning_unlearn.federated.round_replay import RoundReplay
from lightning_unlearn.federated.rounds import Clients
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import START


@dataclass
class ReceiptReplay:
    """What ``verify`` takes in place of a Trainer.

    Attributes:
        clients: Gives the clients, set up for that version of the model.
        given: The auditor's own weights, which may confirm the start.
        doubt: Says what could make an honest record give other bits, if anything could.
    """

    name: str
    clients: Callable[[Store, Model], Clients]
    given: State | None
    doubt: Callable[[Model], str]
    waive: Collection[str] = ()
    catch_probability: float | None = None
    notes: list[str] = field(default_factory=list)

    def unlearning_replay(
        self, stages: int | None, seed: int | None, waive: Collection[str]
    ) -> "ReceiptReplay":
        self.waive = waive
        return self

    def run_on_every_rank(self, evidence: Evidence) -> list[Check]:
        try:
            signed = self._signed_model(evidence)
            evidence.require_key("to find each client")
            start = self._start(evidence.now, signed)
        except Finding as finding:
            return [Check(name, "replay", finding.status, str(finding)) for name in REPLAY_CHECKS]
        history, findings = History(evidence.now), Findings(self.waive)
        clients, played = self.clients(evidence.now, signed), history.fitted(signed)
        rounds = RoundReplay.of(history, clients, played, evidence.now.erasures.all())
        is_whole = [each.parts for each in rounds.rounds] == [each.parts for each in played]
        inputs = run_check("inputs", "replay", partial(_check_inputs, rounds, is_whole, findings))
        replay = Check("replay", "replay", "not run", "It needs matching inputs.")
        if inputs.status == "passed":
            replay = run_check("replay", "replay", partial(self._play, rounds, start, signed))
        return [inputs, run_check("start", "replay", partial(self._check_start, signed)), replay]

    def _signed_model(self, evidence: Evidence) -> Model:
        models = [model for _, model in evidence.exact_services() if model.kind == KIND]
        if not (named := [model for model in models if model.name == self.name]):
            raise Finding(f"The receipt is for no federation named {self.name!r}.", "inconclusive")
        if named[-1].forgotten:
            raise Finding(f"An approximate method has edited {self.name!r}.", "inconclusive")
        return named[-1]

    def _start(self, store: Store, signed: Model) -> State:
        """Later rounds make a new version, which has the same starting file."""
        if self.given is not None and weights_hash(self.given) == signed.recipe["start"]:
            return self.given
        for model in store.lineage.live():
            if START in model.files and model.recipe.get("start") == signed.recipe["start"]:
                if (start := Start.of(store, model)).hash != signed.recipe["start"]:
                    raise Finding(f"The starting file of {model.label!r} is not the receipt's.")
                return start.state
        raise Finding("The store has given up the starting weights.", "not run")

    def _check_start(self, signed: Model) -> str:
        if self.given is None or weights_hash(self.given) != signed.recipe["start"]:
            raise Finding(
                "The starting weights are the store's, taken on trust. To check them, give a "
                "module built as for the fit, with the same seed or pretrained weights.",
                "not run",
            )
        return "Training began from the weights of the given module."

    def _play(self, rounds: RoundReplay, state: State, signed: Model) -> str:
        for recorded, outcome in zip(rounds.rounds, rounds.play(state, Findings()), strict=True):
            state = outcome.state
            if weights_hash(state) != recorded.run.weights:
                doubt = "a client dropped out" if outcome.left_out else self.doubt(signed)
                detail = f"Round {outcome.order.number} did not give the recorded weights."
                raise Finding.unless(detail, doubt)
        if weights_hash(state) != signed.weights:
            raise Finding("The recorded rounds do not end with the receipt's weights_after.")
        self.catch_probability = 1.0
        played = counted(len(rounds.rounds), "round")
        return f"Played {played} of {self.name!r}, and got the recorded weights, bit for bit."


def _check_inputs(rounds: RoundReplay, is_whole: bool, findings: Findings) -> str:
    if not is_whole:
        detail = "It would train on a client that is erased."
        raise Finding(f"{detail} Replay the receipt of the latest request.", "inconclusive")
    rounds.check(findings)
    if findings.refusals:
        raise Finding(" ".join(findings.refusals), "inconclusive")
    return "The clients and their settings match the record."
