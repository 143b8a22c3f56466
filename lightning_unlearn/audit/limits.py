"""What a reader should know about a receipt, even when every check passes."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning_unlearn.audit.batch_checks import tainted_runs
from lightning_unlearn.audit.checks import MALFORMED, Finding
from lightning_unlearn.audit.evidence import REPLAYED_KINDS, Evidence
from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.store.registry import UNKNOWN


def limits_of(receipt: dict[str, Any], evidence: Evidence | None) -> list[str]:
    notes: list[str] = []
    sources = [_guarantee(receipt), _remains(receipt), _operators_notes(receipt)]
    if evidence is not None:
        sources += [_unknown_names(evidence), _late_starts(evidence), _since(evidence)]
    for source in sources:
        # The checks report any damage.
        with suppress(Finding, UnlearnError, *MALFORMED):
            notes.extend(source)
    return list(dict.fromkeys(notes))


def why_no_replay(receipt: dict[str, Any]) -> str | None:
    """The cause, if no module and no data would let this receipt replay."""
    with suppress(*MALFORMED):
        exact = [s for s in receipt["models"] if s["guarantee"] == "exact"]
        kinds = sorted({service["lineage"]["kind"] for service in exact})
        if not exact:
            return "The receipt claims no exact result: only the procedure is attested."
        if "yolo" in kinds:
            return "It needs a sound record, and YOLOProject.verify() or the option --replay."
        if set(kinds).isdisjoint(REPLAYED_KINDS):
            return f"A {some(kinds)} model cannot be replayed: the records are all there is."
    return None


def _guarantee(receipt: dict[str, Any]) -> Iterator[str]:
    if receipt.get("guarantee") == "approximate":
        yield (
            "The method is approximate: only the procedure is attested. Nothing here shows that "
            "the samples' influence is gone."
        )
    elif receipt.get("models") == []:
        yield "The receipt serves no model: it attests only that samples were barred or purged."
    elif receipt.get("guarantee") != "exact":
        yield "The receipt claims no erasure: it attests only that an attempt was made."


def _remains(receipt: dict[str, Any]) -> Iterator[str]:
    if outstanding := receipt["outstanding"]:
        yield f"When it was signed, these models still held the data: {some(outstanding)}."
    if leftovers := receipt["leftovers"]:
        yield f"It lists {counted(len(leftovers), 'file')} that still held the data."


def _operators_notes(receipt: dict[str, Any]) -> Iterator[str]:
    for service in receipt["models"]:
        yield from (f"The receipt notes: {note}" for note in service["notes"])


def _unknown_names(evidence: Evidence) -> Iterator[str]:
    registry, request = evidence.then.registry, evidence.request
    count = sum(registry.lookup("sample", registry.tokens_in(request.samples)) == UNKNOWN)
    count += sum(registry.lookup("subject", registry.tokens_in(request.subjects)) == UNKNOWN)
    if count:
        yield (
            f"The store had never recorded {count:,} of the request's ids and subjects. If they "
            "are misspelt, their rows stay."
        )


def _late_starts(evidence: Evidence) -> Iterator[str]:
    """Tainted weights, slightly changed, would pass for a start and replay perfectly."""
    exposed = [run.model for run in tainted_runs(evidence)]
    for _, model in evidence.exact_services() if exposed else ():
        # A parent's own weights are explained by its runs, which the checks have searched.
        inherited = [parent.weights for parent in evidence.then.lineage.parents(model)]
        if (start := model.recipe.get("start")) and start not in inherited:
            versions = evidence.then.records.models.values()
            if min(v.id for v in versions if v.recipe.get("start") == start) > min(exposed):
                yield (
                    f"The starting weights of {model.name!r} were first recorded after training "
                    "on the samples had begun, so they could carry them. Find out where they "
                    "came from."
                )


def _since(evidence: Evidence) -> Iterator[str]:
    now, request = evidence.now, evidence.now.records.requests[evidence.request.id]
    if request.cancelled:
        yield "The request was cancelled since, so its samples may be used again."
        return
    erased = now.erasures.of(request)
    if evidence.was_readmitted:
        yield "Some of its samples were readmitted since, and may be used again."
    for service in evidence.receipt["models"]:
        current = now.lineage.find(service["name"])
        if current and service["weights_after"] not in (None, current.weights):
            yield f"The weights of {current.label!r} are no longer the receipt's."
    known = evidence.then.records.models
    newer = [
        m for m in now.lineage.live() if m.id not in known and len(now.lineage.held(m, erased))
    ]
    if newer:
        yield f"These models, made since, hold the data: {some([m.label for m in newer])}."
