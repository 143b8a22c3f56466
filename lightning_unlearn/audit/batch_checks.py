"""Whether the recorded training bears out an exact result."""

from collections.abc import Iterator

import numpy as np

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence, name_of, sha256
from lightning_unlearn.errors import counted
from lightning_unlearn.store import Erased, Model, Run, Store
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.numbers import (
    NO_NUMBERS,
    Numbers,
    contains,
    pack_batches,
    within,
)
from lightning_unlearn.store.records import Use

_AMENDABLE = {
    *("run", "members", "val_members", "steered"),
    *("finished", "trained", "validated", "weights", "checkpoint"),
}


def check_commitment(evidence: Evidence) -> str:
    """Each run trained on what it had committed to in the journal beforehand."""
    models = [model for _, model in evidence.exact_services()]
    _require_orderly_journal(evidence)
    lineage = evidence.then.lineage
    runs = {run.id: run for model in models for run in _runs_behind(evidence.then, model)}
    planned = [run for run in runs.values() if run.plan is not None]
    offered = [run for run in runs.values() if run.members is not None]
    for run in offered:
        for number, (_, batch) in enumerate(lineage.batches(run), 1):
            if not contains(lineage.members(run), batch).all():
                raise Finding(
                    f"Batch {number} of {name_of(run)} holds a sample that the run had not "
                    "committed to."
                )
    for run in planned:
        if sha256(pack_batches([batch for _, batch in lineage.batches(run)])) != run.plan:
            raise Finding(f"The batches of {name_of(run)} are not those that it had committed to.")
    if not (planned or offered):
        raise Finding("No run knew its samples before training, as with a stream.", "not run")
    return (
        f"Of {counted(len(runs), 'run')}, {len(offered)} kept to the samples and {len(planned)} to "
        "the very batches that they had committed to before training."
    )


def _require_orderly_journal(evidence: Evidence) -> None:
    """A later entry must not redefine a run or a model, which would hide what it was given."""
    begun: set[tuple[str, int]] = set()
    finished: set[int] = set()
    for entry in evidence.entries:
        data = entry.payload
        if entry.kind in ("run.begun", "model.begun", "request.received"):
            disorderly = (entry.kind, data["id"]) in begun
            begun.add((entry.kind, data["id"]))
        elif entry.kind in ("run.visited", "run.amended"):
            foreign = entry.kind == "run.amended" and not data.keys() <= _AMENDABLE
            disorderly = data["run"] in finished or foreign
            finished.update([data["run"]] if data.get("finished") else [])
        else:
            continue
        if disorderly:
            raise Finding(f"Journal entry {entry.sequence} ({entry.kind}) rewrites a settled fact.")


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
    later = f" or {counted(len(successors), 'later version')}" if successors else ""
    return (
        f"None of {counted(len(erased.samples), 'erased sample')} is in the {scanned:,} batches "
        f"behind the receipt's weights{later}."
    )


def _successors(evidence: Evidence, versions: list[Model]) -> list[Model]:
    """What later requests made of these versions, and later fits under their names."""
    lineage, names = evidence.now.lineage, {model.name for model in versions}
    latest = {lineage.latest(lineage.model(model.id)).id for model in versions}
    known = evidence.then.records.models
    fits = {(model.name, model.fit) for model in known.values()}
    newer = [model for model in lineage.live() if model.id not in known and model.name in names]
    return [model for model in newer if model.id in latest or (model.name, model.fit) not in fits]


def _runs_behind(store: Store, model: Model) -> Iterator[Run]:
    yield from store.lineage.runs(model)
    for parent in store.lineage.parents(model):
        yield from _runs_behind(store, parent)


def _scan(store: Store, model: Model, erased: Erased) -> int:
    """Search the batches themselves, since the journal's summaries of them could be false."""
    scanned = 0
    for run in _runs_behind(store, model):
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


def check_retrained(evidence: Evidence) -> str:
    """The weights are none that the journal knows to have been trained on an erased sample."""
    store = evidence.then
    erased = store.erasures.of(evidence.request)
    services = evidence.exact_services()
    tainted: dict[str | None, str] = {}
    for run in store.records.runs.values():
        if len(within(store.lineage.used(run), erased.tainting(run.id))):
            tainted[run.weights] = name_of(run)
            for model in store.records.models.values():
                if run.id in model.runs:
                    tainted.setdefault(model.weights, name_of(run))
    tainted.pop(None, None)
    for service, model in services:
        runs = store.lineage.runs(model)
        claims = [(repr(model.name), model.weights), *((name_of(r), r.weights) for r in runs)]
        for claimant, weights in claims:
            if weights in tainted:
                raise Finding(
                    f"The weights of {claimant} were never retrained: they are those that "
                    f"{tainted[weights]} reached with an erased sample."
                )
        if service["published"] and not runs and not model.recipe.get("sisa"):
            raise Finding(f"No training is recorded behind the weights of {model.name!r}.")
    return "The weights differ from all that were trained on an erased sample."
