"""Whether the recorded training bears out an exact result."""

from typing import Any

import numpy as np

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence, name_of, runs_behind
from lightning_unlearn.errors import counted
from lightning_unlearn.store import Erased, Model, Run, Store
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, within
from lightning_unlearn.store.records import Use


def check_batches(evidence: Evidence) -> str:
    """No erased sample is behind the receipt's weights, or behind those that followed them."""
    then, now = evidence.then, evidence.now
    versions = [model for _, model in evidence.exact_services()]
    request = now.records.requests[evidence.request.id]
    erased = then.erasures.of(evidence.request)
    scanned = sum(_scan(then, model, erased) for model in versions)
    successors = [] if request.cancelled else _successors(evidence, versions)
    scanned += sum(_scan(now, model, now.erasures.of(request)) for model in successors)
    for store, models in ((then, versions), (now, successors)):
        for model in models:
            if gap := store.lineage.gap(model):
                detail = f"Not all batches behind {model.label!r} are recorded: {gap}."
                raise Finding(detail, "inconclusive")
    if not len(erased.samples):
        raise Finding("The request names no sample that the store had recorded.", "not run")
    later = f" and {counted(len(successors), 'later version')}" if successors else ""
    return (
        f"Searched the batches ({scanned:,}) behind the receipt's weights{later} for "
        f"{counted(len(erased.samples), 'erased sample')}, and found none."
    )


def _successors(evidence: Evidence, versions: list[Model]) -> list[Model]:
    """What later requests made of these versions, and later fits under their names."""
    lineage, names = evidence.now.lineage, {model.name for model in versions}
    latest = {lineage.latest(lineage.model(model.id)).id for model in versions}
    known = evidence.then.records.models
    fits = {(model.name, model.fit) for model in known.values()}
    in_service = {model.name for model in versions if model.state == "current"}
    scanned = [(model.id, model.runs, model.parents) for model in versions]

    def follows(model: Model) -> bool:
        # Whatever is in service counts, even an old version that was put back.
        if model.state == "current" and model.name in in_service:
            return (model.id, model.runs, model.parents) not in scanned
        is_new = model.id not in known and model.name in names
        return is_new and (model.id in latest or (model.name, model.fit) not in fits)

    return list(filter(follows, lineage.live()))


def _scan(store: Store, model: Model, erased: Erased) -> int:
    """Search the batches themselves, since the journal's summaries of them could be false."""
    scanned = 0
    for run in runs_behind(store, model):
        suspects = erased.tainting(run.id)
        uses: list[Use] = ["train", "validate"] if run.steered else ["train"]
        for use in uses:
            batches = [batch for _, batch in store.lineage.batches(run, use)]
            scanned += len(batches)
            where = f"{name_of(run)}, behind {model.label!r},"
            if len(within(np.concatenate([NO_NUMBERS, *batches]), suspects)):
                number, found = next(
                    (n, hits) for n, b in enumerate(batches, 1) if len(hits := within(b, suspects))
                )
                kind = "Batch" if use == "train" else "Validation batch"
                raise Finding(f"{kind} {number} of {where} holds {_erased(store, found)}.")
            if not run.finished and len(found := within(store.lineage.members(run, use), suspects)):
                raise Finding(f"The unfinished {where} was given {_erased(store, found)}.")
    return scanned


def _erased(store: Store, numbers: Numbers) -> str:
    return f"the erased sample {hex_tokens(store.registry.tokens_at('sample', numbers[:1]))[0]}"


def tainted_runs(evidence: Evidence) -> list[Run]:
    """Those that had trained on one of the request's samples when the receipt was signed."""
    store, erased = evidence.then, evidence.then.erasures.of(evidence.request)
    runs = store.records.runs.values()
    return [run for run in runs if len(within(store.lineage.used(run), erased.tainting(run.id)))]


def check_retrained(evidence: Evidence) -> str:
    """The weights are none that the journal knows to have been trained on an erased sample."""
    store, services = evidence.then, evidence.exact_services()
    tainted: dict[str | None, str] = {}
    for run in tainted_runs(evidence):
        tainted[run.weights] = name_of(run)
        for model in store.records.models.values():
            if run.id in model.runs:
                tainted.setdefault(model.weights, name_of(run))
    tainted.pop(None, None)
    for service, model in services:
        claims = [(name_of(run), run.weights) for run in store.lineage.runs(model)]
        claims += [(repr(model.name), model.weights), ("its start", model.recipe.get("start"))]
        for claimant, weights in claims:
            if weights in tainted:
                raise Finding(
                    f"The weights of {claimant} were never retrained: they are those that "
                    f"{tainted[weights]} reached with an erased sample."
                )
        if service["published"]:
            _require_retraining(store, service, model)
    return "The weights differ from all that were trained on an erased sample."


def _require_retraining(store: Store, service: dict[str, Any], model: Model) -> None:
    if not model.runs or model.replaces is None:
        raise Finding(f"No retraining is recorded behind the weights of {model.name!r}.")
    if model.forgotten:
        raise Finding(f"{model.name!r} is called exact, but an approximate method edited it.")
    replaced = store.lineage.model(model.replaces)
    declared = service["settings"].get("start") == "given" or model.parents != replaced.parents
    # Otherwise the old weights, slightly changed, could be passed off as a start and replay.
    if model.recipe.get("start") != replaced.recipe.get("start") and not declared:
        raise Finding(
            f"{model.name!r} was retrained from other starting weights than were recorded, "
            "which the receipt's settings do not declare."
        )
