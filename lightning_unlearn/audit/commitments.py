"""Whether each run trained on what it had committed to in the journal beforehand."""

from collections.abc import Sequence

import numpy as np

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import LIGHTNING_KINDS, Evidence, name_of, runs_behind, sha256
from lightning_unlearn.store import RunRecord, Store
from lightning_unlearn.store.ledger import Entry
from lightning_unlearn.store.numbers import (
    NO_NUMBERS,
    Numbers,
    contains,
    pack_batches,
    pack_set,
    unpack_batches,
)


def check_commitment(evidence: Evidence) -> str:
    store, services = evidence.then, evidence.exact_services()
    runs = {run.id: run for _, model in services for run in runs_behind(store, model)}
    fit_plans = _fit_plans(store, evidence.entries[: evidence.head])
    committed = [
        run for run in runs.values() if run.plan and (run.shard is not None or run.id in fit_plans)
    ]
    planned = {run.id for run in committed}
    for service, model in services:
        if service["published"] and model.kind in LIGHTNING_KINDS:
            for run in store.lineage.runs(model):
                if run.id not in planned:
                    raise Finding(f"No plan was recorded before {name_of(run)} was trained.")
    if not committed:
        raise Finding("No run committed to a plan of its batches.", "not run")
    for run in committed:
        batches = [batch for _, batch in store.lineage.batches(run)]
        if run.shard is not None:
            _require_planned_batches(store, run, batches)
        elif run.plan != fit_plans[run.id]:
            raise Finding(f"The samples or random state of {name_of(run)} are not its plan's.")
        members = store.lineage.members(run)
        if run.members and not contains(members, np.concatenate([NO_NUMBERS, *batches])).all():
            number = next(n for n, b in enumerate(batches, 1) if not contains(members, b).all())
            raise Finding(f"Batch {number} of {name_of(run)} holds a sample outside its plan.")
    return f"Runs that kept to a plan made before training: {len(committed)} of {len(runs)}."


def first_departure(batches: Sequence[Numbers], others: Sequence[Numbers]) -> int | None:
    """The number, from 1, of the first batch that both have and that differs."""
    pairs = enumerate(zip(batches, others, strict=False), 1)
    return next((number for number, (a, b) in pairs if not np.array_equal(a, b)), None)


def _require_planned_batches(store: Store, run: RunRecord, batches: list[Numbers]) -> None:
    assert run.plan is not None
    if sha256(pack_batches(batches)) == run.plan:
        return
    if not store.journal.ledger.has(run.plan):
        raise Finding(f"The batches of {name_of(run)} are not those of its plan.")
    planned = unpack_batches(store.journal.ledger.get(run.plan))
    # Early stopping cuts a plan short, and weight averaging repeats its last epoch.
    extra = len(batches) - len(planned)
    expected = [*planned, *planned[-extra:]] if extra > 0 else planned
    if extra > len(planned) or first_departure(batches, expected):
        number = first_departure(batches, expected) or len(expected) + 1
        raise Finding(f"Batch {number} of {name_of(run)} is not that of its plan.")


def _fit_plans(store: Store, entries: list[Entry]) -> dict[int, str]:
    """For plain fits, the hash of the samples on offer and the random state as each run began."""
    random: dict[int, str] = {}
    plans = {}
    for entry in entries:
        data = entry.payload
        if entry.kind in ("model.begun", "files.set") and "random" in data["files"]:
            random[data.get("model") or data["id"]] = data["files"]["random"] or ""
        elif entry.kind == "run.begun" and store.lineage.model(data["model"]).kind == "fit":
            members = pack_set(store.journal.set(data["members"]))
            plans[data["id"]] = sha256(members + random.get(data["model"], "").encode())
    return plans
