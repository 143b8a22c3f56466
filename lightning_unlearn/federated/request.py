"""A request to remove clients, and retraining that records nothing."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from lightning_unlearn._arguments import whole_number
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.inheritance import recorded_origin
from lightning_unlearn._weights.stored import published_state
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.history import History
from lightning_unlearn.federated.model_updates import Approximation, RoundRetrain
from lightning_unlearn.federated.registry import resolve_method
from lightning_unlearn.federated.round_replay import RoundReplay
from lightning_unlearn.federated.rounds import Clients, derived_seed
from lightning_unlearn.federated.site import RemovalMethod, Site
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests import (
    Erasure,
    LifeCycle,
    ModelUpdate,
    UnlearnResult,
    Work,
    serve,
)
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased
from lightning_unlearn.store.id_files import did_you_mean
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.registry import UNKNOWN


@dataclass
class _ClientRemoval(Work):
    """``state`` is the model's weights afterwards. A dry run has none."""

    site: Site
    method: RemovalMethod
    findings: Findings
    state: State | None = None

    @contextmanager
    def planned(self, cycle: LifeCycle) -> Iterator[Sequence[ModelUpdate]]:
        kind = RoundRetrain if isinstance(self.method, Retrain) else Approximation
        update = kind(self.site, cycle, self.method, self.findings)
        yield [update]
        if not cycle.dry_run:
            lineage = cycle.store.lineage
            self.state = published_state(
                cycle.store, lineage.latest(lineage.model(update.model.id))
            )


def erase(
    site: Site, erasure: Erasure, method: str | RemovalMethod | None, waive: Collection[str]
) -> tuple[UnlearnResult, State | None]:
    """Remove the clients that are the erasure's subjects.

    Returns the result and, unless it is a dry run, the model's weights.
    """
    findings, names = Findings(waive), distinct_ids(erasure.subjects, "clients")
    removal = _ClientRemoval(site, resolve_method(method), findings)
    if not names:
        raise UnlearnError("The request names no client. Pass the names of those that leave.")
    if erasure.unknown == "raise":
        _refuse_unknown(site.history, names)
    result = serve(site.history.store, replace(erasure, subjects=names), removal)
    findings.settle()
    return result, removal.state


def retrained_state(
    history: History, name: str, clients: Clients, without: object, seed: int | None
) -> State:
    """The weights from all recorded rounds, less the erased clients and ``without``."""
    store, model, findings = history.store, history.require(name), Findings()
    names = distinct_ids(without, "without")
    own = None if seed is None else derived_seed("reference", whole_number("seed", seed, least=0))
    _refuse_unknown(history, names)
    tokens = store.registry.tokens("sample", []), store.registry.tokens("subject", names)
    erased = Erased.combined([store.erasures.all(), store.erasures.of_tokens(*tokens)])
    state = recorded_origin(store, model, erased, findings).start.state
    replay = RoundReplay.of(history, clients, history.fitted(model), erased)
    replay.check(findings)
    findings.settle()
    for outcome in replay.play(state, findings, own):
        state = outcome.state
    findings.settle()
    return state


def _refuse_unknown(history: History, names: list[str]) -> None:
    store = history.store
    store.journal.refresh()
    if strangers := [name for name, number in history.numbers(names).items() if number == UNKNOWN]:
        raise UnlearnError(
            f"Unknown client {some(strangers)}: no federation in the store at {store.location} had "
            "it, so nothing was erased. Check the spelling, or pass unknown='record' to go on and "
            f"refuse it in later rounds. {did_you_mean(store, [], strangers)}".rstrip()
        )
