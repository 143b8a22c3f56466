"""Whether a journal with a whole chain is also one that honest use could have written."""

from collections import Counter
from typing import Any

import numpy as np

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence
from lightning_unlearn.store import Store
from lightning_unlearn.store.erasures import FOREVER
from lightning_unlearn.store.ids import Kind
from lightning_unlearn.store.ledger import Entry

_NUMBERED = ("run.begun", "model.begun", "request.received")
_AMENDABLE = {
    *("run", "members", "val_members", "steered"),
    *("finished", "trained", "validated", "weights", "checkpoint"),
    *("first_steps", "hooks_acted", "seconds"),
}


def check_history(evidence: Evidence) -> str:
    _require_order(evidence.entries)
    _require_distinct_tokens(evidence.now, "sample")
    _require_distinct_tokens(evidence.now, "subject")
    request = evidence.request
    # Either would let the very training that the receipt vouches for use the samples.
    if request.cancelled or (evidence.then.erasures.of(request).until != FOREVER).any():
        raise Finding(
            f"Request {request.id} was cancelled, or its samples readmitted, before the receipt "
            "was signed."
        )
    return "No entry rewrites an earlier one, and the request was in force at signing."


def _require_order(entries: list[Entry]) -> None:
    counts: Counter[str] = Counter()
    finished: set[int] = set()
    published: set[int] = set()
    starts: dict[int, Any] = {}
    for entry in entries:
        data = entry.payload
        counts[entry.kind] += 1
        orderly = entry.kind not in _NUMBERED or data["id"] == counts[entry.kind]
        match entry.kind:
            case "model.begun":
                starts[data["id"]] = data["recipe"].get("start")
            case "model.amended":
                start = starts[data["model"]]
                orderly = data.get("recipe", {}).get("start", start) == start
            case "run.visited":
                orderly = data["run"] not in finished
            case "run.amended":
                orderly = data["run"] not in finished and data.keys() <= _AMENDABLE
                finished.update([data["run"]] if data.get("finished") else [])
            case "request.served":
                served = (data["request"], *data.get("also", ()))
                published.update(served if data["service"]["published"] else ())
            case "request.cancelled":
                orderly = data["request"] not in published
            case "samples.readmitted":
                so_far = counts["request.received"], counts["run.begun"]
                orderly = (data["after_request"], data["after_run"]) == so_far
        if not orderly:
            raise Finding(f"Journal entry {entry.sequence} ({entry.kind}) rewrites a settled fact.")


def _require_distinct_tokens(store: Store, kind: Kind) -> None:
    """A second number for a sample, or a block out of order, would hide it from a search."""
    numbers = np.arange(store.registry.count(kind))
    found = store.registry.lookup(kind, store.registry.tokens_at(kind, numbers))
    if len(lost := numbers[found != numbers]):
        raise Finding(f"The token of {kind} {lost[0]} stands twice, or out of order.")
