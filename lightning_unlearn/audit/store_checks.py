"""Whether a store bears out a receipt: its record of the request, and its files."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from lightning_unlearn.audit.batch_checks import tainted_runs
from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence, name_of, sha256
from lightning_unlearn.errors import counted
from lightning_unlearn.requests.receipts import journalled_fields, objects_on_disk
from lightning_unlearn.store import Model
from lightning_unlearn.store.ledger import Entry
from lightning_unlearn.store.records import INPUTS, Records
from lightning_unlearn.store.roles import stage_role
from lightning_unlearn.store.signatures import canonical


def check_record(evidence: Evidence) -> str:
    receipt, head = evidence.receipt, evidence.head
    for name, recorded in journalled_fields(evidence.then, evidence.request).items():
        if place := _first_difference(receipt.get(name), recorded, name):
            raise Finding(f"The receipt's field {place} is not what the journal says.")
    for service in receipt["models"]:
        if service["published"] or (service["model"] and service["guarantee"] == "exact"):
            _require_version(service, evidence.then.lineage.model(service["model"]))
    if len(evidence.entries) == head:
        raise Finding(
            f"The journal ends before entry {head + 1}, which closes the request. It was "
            "truncated, or the request was interrupted and has to be repeated."
        )
    # Requests that were served together are signed at one head, and closed one after another.
    expected = {"request": receipt["request"], "digest": sha256(canonical(receipt))}
    for closing in takewhile(lambda entry: entry.kind == "request.closed", evidence.entries[head:]):
        if closing.payload == expected:
            entry = closing.sequence
            return f"The receipt agrees with the journal, and entry {entry} holds its hash."
    raise Finding(f"Journal entry {head + 1} does not hold this receipt's hash.")


def _require_version(service: dict[str, Any], model: Model) -> None:
    if model.name != service["name"].partition("@")[0]:
        raise Finding(f"The receipt's {service['name']!r} is a version of {model.name!r}.")
    if model.weights != service["weights_after"] or (service["published"] and not model.weights):
        raise Finding(f"The weights published for {model.name!r} are not the receipt's.")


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
    yield from (*records.tokens["sample"], *records.tokens["subject"])
    yield from (*records.links, *records.packs)
    for run in records.runs.values():
        yield from (run.members, run.val_members, run.trained, run.validated, *run.reads)
        yield from (visits.blob for visits in run.visits)
    for listing in (*records.requests.values(), *records.readmissions):
        yield from (vars(listing)["samples"], vars(listing)["subjects"])
    for sighting in records.sightings:
        yield from (sighting.fingerprints, sighting.names, sighting.sketches)
    for model in records.models.values():
        yield from (model.forgotten, model.recipe.get(INPUTS))


def check_purge(evidence: Evidence) -> str:
    earlier, later = evidence.entries[: evidence.head], evidence.entries[evidence.head :]
    versions = evidence.then.records.models.values()
    kept = {digest for model in versions for digest in model.files.values()}
    given_up = {*_named_files(earlier), *evidence.receipt["purged"]["store_files"]} - kept
    # The same bits can be trained again, for example after a readmission.
    given_up -= set(_named_files(later))
    if remaining := sorted(given_up & objects_on_disk(evidence.now)):
        raise Finding(f"objects/{remaining[0]}.safetensors was to be deleted, and is in the store.")
    # After a missed target nothing is deleted.
    for run in tainted_runs(evidence) if evidence.receipt["guarantee"] != "none" else ():
        if any(stage_role(run.id) in model.files for model in versions):
            raise Finding(f"The store kept the checkpoint of {name_of(run)}, which is tainted.")
    return f"Every file that the store had given up ({len(given_up):,}) is gone."


def _named_files(entries: list[Entry]) -> Iterator[str]:
    for entry in entries:
        if entry.kind in ("model.begun", "files.set"):
            yield from filter(None, entry.payload["files"].values())
