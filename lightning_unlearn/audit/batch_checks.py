"""Whether the recorded training bears out an exact result."""

from typing import Any

import numpy as np

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence, name_of, runs_behind
from lightning_unlearn.errors import counted
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, within
from lightning_unlearn.store.records import Use


def check_batches(evidence: Evidence) -> str:
    """No erased sample is behind the receipt's weights, or behind those that followed them."""
    then, now = evidence.then, evidence.now
    versions = [model for _, model in evidence.exact_services()]
    erased, successors = then.erasures.of(evidence.request), evidence.successors()
    erased_now = now.erasures.of(now.records.requests[evidence.request.id])
    scanned = sum(_scan(then, model, erased) for model in versions)
    scanned += sum(_scan(now, model, erased_now) for model in successors)
    for store, models, sought in ((then, versions, erased), (now, successors, erased_now)):
        for model in models:
            if cause := _blind_spot(store, model, sought):
                detail = f"The records cannot answer for {model.label!r}: {cause}."
                raise Finding(detail, "inconclusive")
    if not len(erased.samples):
        raise Finding("The request names no sample that the store had recorded.", "not run")
    later = f" and {counted(len(successors), 'later version')}" if successors else ""
    return (
        f"Searched the batches ({scanned:,}) behind the receipt's weights{later} for "
        f"{counted(len(erased.samples), 'erased sample')}, and found none."
    )


def _blind_spot(store: Store, model: Model, erased: Erased) -> str | None:
    """Why finding nothing in the batches behind ``model`` would show nothing."""
    if gap := store.lineage.gap(model):
        return gap
    if model.weights and not any(run.samples_trained for run in runs_behind(store, model)):
        return "no batch is recorded behind its weights"
    if len(erased.subject_tokens) and store.lineage.lacks_subjects(model):
        return "they do not say whose rows it was trained on"
    return None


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


def tainted_runs(evidence: Evidence) -> list[RunRecord]:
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
    versions = [(store, model) for _, model in services]
    versions += [(evidence.now, model) for model in evidence.successors()]
    for owner, model in versions:
        # After a readmission, the same rows may honestly give the same bits again.
        if owner is not store and evidence.was_readmitted:
            continue
        claims = [(name_of(run), run.weights) for run in owner.lineage.runs(model)]
        claims += [(repr(model.name), model.weights), ("its start", model.recipe.get("start"))]
        for claimant, weights in claims:
            if weights in tainted:
                raise Finding(
                    f"The weights of {claimant} were never retrained: they are those that "
                    f"{tainted[weights]} reached with an erased sample."
                )
    for service, model in services:
        if service["published"]:
            _require_retraining(store, service, model)
    return "The weights differ from all that were trained on an erased sample."


def _require_retraining(store: Store, service: dict[str, Any], model: Model) -> None:
    if not model.runs or model.replaces is None:
        raise Finding(f"No retraining is recorded behind the weights of {model.name!r}.")
    if model.forgotten:
        raise Finding(f"{model.name!r} is called exact, but an approximate method edited it.")
    replaced = store.lineage.model(model.replaces)
    starts = (service["settings"].get("start"), service.get("compared", {}).get("start"))
    declared = "given" in starts or _has_rebuilt_parent(store, model)
    # Otherwise the old weights, slightly changed, could be passed off as a start and replay.
    if model.recipe.get("start") != replaced.recipe.get("start") and not declared:
        raise Finding(
            f"{model.name!r} was retrained from other starting weights than were recorded, "
            "which the receipt's settings do not declare."
        )


def _has_rebuilt_parent(store: Store, model: Model) -> bool:
    """Whether a parent of the version before gave way to a retrained version of itself."""
    assert model.replaces is not None
    lineage = store.lineage
    dropped = set(lineage.model(model.replaces).parents) - set(model.parents)
    kept = {lineage.latest(parent).id for parent in lineage.parents(model)}
    return any(lineage.latest(lineage.model(number)).id in kept for number in dropped)
