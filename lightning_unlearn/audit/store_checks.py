"""Whether a store bears out a receipt: its record of the request, and its files."""

from collections.abc import Iterator
from typing import Any

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence, name_of, sha256
from lightning_unlearn.errors import counted
from lightning_unlearn.requests.receipts import journalled_fields, objects_on_disk
from lightning_unlearn.requests.signing import canonical
from lightning_unlearn.store.ledger import Entry
from lightning_unlearn.store.records import Records


def check_record(evidence: Evidence) -> str:
    receipt, head = evidence.receipt, evidence.head
    for name, recorded in journalled_fields(evidence.then, evidence.request).items():
        if place := _first_difference(receipt.get(name), recorded, name):
            raise Finding(f"The receipt's field {place} is not what the journal says.")
    for service in receipt["models"]:
        if service["model"] and service["weights_after"] and service["published"]:
            model = evidence.then.lineage.model(service["model"])
            if model.weights != service["weights_after"]:
                raise Finding(f"The weights published for {model.name!r} are not the receipt's.")
    if len(evidence.entries) == head:
        raise Finding(
            f"The journal ends before entry {head + 1}, which closes the request. It was "
            "truncated, or the request was interrupted and has to be repeated."
        )
    closing = evidence.entries[head]
    expected = {"request": receipt["request"], "digest": sha256(canonical(receipt))}
    if (closing.kind, closing.payload) != ("request.closed", expected):
        raise Finding(f"Journal entry {head + 1} does not hold this receipt's hash.")
    return f"The receipt agrees with the journal, and entry {head + 1} holds its hash."


def _first_difference(claimed: Any, recorded: Any, place: str) -> str | None:
    if canonical(claimed) == canonical(recorded):
        return None
    inner: Iterator[str | None] = iter(())
    if isinstance(claimed, dict) and isinstance(recorded, dict):
        inner = (_first_difference(claimed.get(k), v, f"{place}.{k}") for k, v in recorded.items())
    elif isinstance(claimed, list) and isinstance(recorded, list):
        pairs = enumerate(zip(claimed, recorded, strict=False))
        inner = (_first_difference(a, b, f"{place}[{i}]") for i, (a, b) in pairs)
    return next(filter(None, inner), place)


def check_files(evidence: Evidence) -> str:
    store = evidence.now
    blobs = set(_blobs(store.records)) - {None}
    for digest in sorted(map(str, blobs)):
        store.journal.ledger.get(digest)
    objects = store.journal.objects
    uses = {d: (m, role) for m in store.records.models.values() for role, d in m.files.items()}
    for digest, (model, role) in uses.items():
        if not objects.intact(digest):
            cause = "does not match its hash" if objects.path(digest).exists() else "is missing"
            runs = [run for run in store.lineage.runs(model) if run.checkpoint == digest]
            what = f"the checkpoint of {name_of(runs[0])}" if runs else f"the file {role!r}"
            raise Finding(f"objects/{digest}.safetensors, {what} of {model.label!r}, {cause}.")
    return f"{counted(len(uses), 'file')} and {counted(len(blobs), 'blob')} match their hashes."


def _blobs(records: Records) -> Iterator[str | None]:
    yield from (*records.tokens["sample"], *records.tokens["subject"], *records.links)
    for run in records.runs.values():
        yield from (run.members, run.val_members, run.trained, run.validated)
        yield from (visits.blob for visits in run.visits)
    for listing in (*records.requests.values(), *records.readmissions):
        yield from (vars(listing)["samples"], vars(listing)["subjects"])
    for sighting in records.sightings:
        yield from (sighting.fingerprints, sighting.names)
    yield from (model.forgotten for model in records.models.values())


def check_purge(evidence: Evidence) -> str:
    earlier, later = evidence.entries[: evidence.head], evidence.entries[evidence.head :]
    kept = {d for model in evidence.then.records.models.values() for d in model.files.values()}
    given_up = {*_named_files(earlier), *evidence.receipt["purged"]["store_files"]} - kept
    # The same bits can be trained again, for example after a readmission.
    given_up -= set(_named_files(later))
    if remaining := sorted(given_up & objects_on_disk(evidence.now)):
        raise Finding(f"objects/{remaining[0]}.safetensors was to be deleted, and is in the store.")
    return f"The store holds none of the {counted(len(given_up), 'file')} that it had given up."


def _named_files(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        if entry.kind in ("model.begun", "files.set"):
            yield from filter(None, entry.payload["files"].values())
