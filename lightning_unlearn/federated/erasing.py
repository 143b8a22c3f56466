"""A request to remove clients, on the common life cycle, and retraining that records nothing."""

from collections.abc import Collection
from typing import Any, Literal

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.arguments import whole
from lightning_unlearn.federated.history import History
from lightning_unlearn.federated.memprune import FedMemPrune
from lightning_unlearn.federated.methods import FederatedMethod, FedFineTune, ProjectedAscent
from lightning_unlearn.federated.retraining import Replay
from lightning_unlearn.federated.rounds import Clients, derived_seed
from lightning_unlearn.federated.work import Approximation, Retraining, Site
from lightning_unlearn.functional.weights import State
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests import Service, UnlearnResult, open_request
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Erased
from lightning_unlearn.store.id_files import did_you_mean
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.inheritance import Heritage
from lightning_unlearn.training.stored_weights import published_state

_METHODS: dict[str, Any] = {m.name: m for m in (Retrain, FedMemPrune, FedFineTune, ProjectedAscent)}
_LIMITS = (
    "The record shows whose updates were averaged, not what each client trained on, and verify "
    "cannot replay federated rounds.",
    "Clients were sent earlier global models, and their copies are beyond the store's reach.",
)


def erase(
    site: Site,
    leaving: Any,
    method: Any,
    *,
    unknown: Literal["raise", "record"],
    dry_run: bool,
    purge: bool,
    waive: Collection[str],
) -> tuple[UnlearnResult, State | None]:
    """Serve the request. Returns its result and, unless it is a dry run, the model's weights."""
    store, findings = site.history.store, Findings(waive)
    names, chosen = distinct_ids(leaving, "clients"), _resolve(method)
    if not names:
        raise UnlearnError("The request names no client. Pass the names of those that leave.")
    if unknown == "raise":
        _refuse_unknown(site.history, names)
    with open_request(store, subjects=names, unknown=unknown, dry_run=dry_run) as cycle:
        model = site.history.require(site.name)
        service = Service(
            model.label,
            chosen.name,
            chosen.guarantee,
            plain(chosen),
            weights_before=model.weights,
            weights_after=model.weights,
            notes=findings.notes,
        )
        if needed := cycle.needs(model, chosen.guarantee):
            kind = Retraining if isinstance(chosen, Retrain) else Approximation
            work = kind(site, cycle, model, chosen, service, findings)
            site.check(model, chosen, findings)
            findings.notes += _LIMITS
            findings.settle()
            if dry_run:
                service.weights_after = None
                cycle.leave_unchanged(service, model)
            else:
                draft = work.execute(cycle.record())
                cycle.publish(service, draft)
                model = draft
        result = cycle.finish([] if needed else [service], purge=purge)
        state = None if dry_run else published_state(store, model)
    findings.settle()
    return result, state


def retrained_state(
    history: History, name: str, clients: Clients, without: Any, seed: int | None
) -> State:
    """The weights from all recorded rounds, less the erased clients and ``without``."""
    store, model, findings = history.store, history.require(name), Findings()
    names = distinct_ids(without, "without")
    own = None if seed is None else derived_seed("reference", whole("seed", seed, least=0))
    _refuse_unknown(history, names)
    tokens = store.registry.tokens("sample", []), store.registry.tokens("subject", names)
    erased = Erased.combined([store.erasures.all(), store.erasures.of_tokens(*tokens)])
    state = Heritage(store, model, erased, findings).start.state
    replay = Replay.of(history, clients, history.fitted(model), erased)
    replay.check(findings)
    findings.settle()
    for outcome in replay.play(state, findings, own):
        state = outcome.state
    findings.settle()
    return state


def _resolve(method: Any) -> Any:
    if isinstance(method, Retrain | FederatedMethod):
        return method
    if method is None or (isinstance(method, str) and method in _METHODS):
        return _METHODS[method or Retrain.name]()
    raise UnlearnError(
        f"method={method!r} does not serve a federation. Use one of {some(_METHODS)}, or an "
        "instance such as FedMemPrune() from lightning_unlearn.federated."
    )


def _refuse_unknown(history: History, names: list[str]) -> None:
    store = history.store
    store.journal.refresh()
    if strangers := [name for name, number in history.numbers(names).items() if number == UNKNOWN]:
        raise UnlearnError(
            f"Unknown client {some(strangers)}: no federation in the store at {store.path} had it, "
            "so nothing was erased. Check the spelling, or pass unknown='record' to go on and "
            f"refuse it in later rounds. {did_you_mean(store, [], strangers)}".rstrip()
        )
