"""A store as it is now, and as it was when a receipt was signed."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_unlearn.audit.checks import MALFORMED, Finding
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.journal import KEY_NAME, LEDGER_NAME
from lightning_unlearn.store.ledger import Entry
from lightning_unlearn.store.numbers import without
from lightning_unlearn.store.records import Records, RequestRecord
from lightning_unlearn.store.signatures import is_signed

LIGHTNING_KINDS = ("fit", "sisa")
REPLAYED_KINDS = (*LIGHTNING_KINDS, "transformers", "transformers_sisa", "federation")


@dataclass
class Evidence:
    """``now`` and ``then`` share their files. Reading either needs no key."""

    receipt: dict[str, Any]
    entries: list[Entry]
    now: Store
    then: Store

    @property
    def head(self) -> int:
        return self.then.records.sequence

    @property
    def request(self) -> RequestRecord:
        return self.then.records.requests[self.receipt["request"]]

    def exact_services(self) -> list[tuple[dict[str, Any], Model]]:
        """The models that the receipt calls exact. With none, the check at hand is not run."""
        services = [
            service
            for service in self.receipt["models"]
            if service["guarantee"] == "exact" and not service["target_missed"]
        ]
        if not services:
            raise Finding("The receipt claims no exact result.", "not run")
        if unrecorded := [service["name"] for service in services if not service["model"]]:
            raise Finding(f"It calls {some(unrecorded)} exact, but names no recorded version.")
        return [(service, self.then.lineage.model(service["model"])) for service in services]

    def successors(self) -> list[Model]:
        """What has taken the exact versions' place: by a request, a new fit or a rollback."""
        if self.now.records.requests[self.request.id].cancelled:
            return []
        lineage, known = self.now.lineage, self.then.records.models
        services = self.exact_services()
        names = {model.name for _, model in services}
        latest = {lineage.latest(lineage.model(model.id)).id for _, model in services}
        fits = {(model.name, model.fit) for model in known.values()}
        labels = {label for service, model in services for label in (service["name"], model.label)}
        signed = [(model.id, model.runs, model.parents, model.weights) for _, model in services]

        def follows(model: Model) -> bool:
            # Whatever is in service counts, even an old version that was put back.
            if model.state == "current" and model.name in labels:
                return (model.id, model.runs, model.parents, model.weights) not in signed
            is_new = model.id not in known and model.name in names
            return is_new and (model.id in latest or (model.name, model.fit) not in fits)

        return list(filter(follows, lineage.live()))

    @property
    def was_readmitted(self) -> bool:
        """Whether some of the request's samples have been readmitted since the signing."""
        now = self.now.erasures.of(self.now.records.requests[self.request.id])
        return bool(len(without(self.then.erasures.of(self.request).barred, now.barred)))

    def require_key(self, purpose: str) -> None:
        if not self.now.journal.has_key:
            raise Finding(f"It needs the store's {KEY_NAME} {purpose}.", "inconclusive")


def open_evidence(receipt: dict[str, Any], folder: Path) -> Evidence:
    """Check the journal's chain, and that it still leads through every head that was signed."""
    _require_plain_ledger(folder / LEDGER_NAME)
    now, then = Store(folder), Store(folder)
    now.journal.home.distrust_cache()
    entries = now.journal.ledger.entries()[: now.records.sequence]
    if now.records.identity["id"] != receipt["store"]:
        raise Finding(
            f"The store at {now.location} has the id {now.records.identity['id']}, and the "
            f"receipt is from the store {receipt['store']}."
        )
    _require_head(entries, receipt, "the receipt")
    for path in sorted((folder / "receipts").glob("*.json")):
        if other := _sibling(path, receipt):
            try:
                _require_head(entries, other, path.name)
            except (Finding, *MALFORMED):
                # A signature takes long to check, and matters only here.
                if is_signed(other):
                    raise
    then.journal.records = Records()
    for entry in entries[: receipt["journal"]["sequence"]]:
        then.records.apply(entry)
    return Evidence(receipt, entries, now, then)


def _require_plain_ledger(path: Path) -> None:
    if path.is_symlink():
        raise Finding(f"{path} is a link, which may lead outside the store. Put the file there.")
    if not path.is_file():
        raise Finding(f"{path} is missing.")
    # A view or a trigger is a program, and could show each reader another journal.
    try:
        # Read-only, so that SQLite does not play back a rollback file that came with the store.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            query = "SELECT type, name FROM sqlite_master WHERE type NOT IN ('table', 'index')"
            program = database.execute(query).fetchone()
    except sqlite3.Error as error:
        if error.sqlite_errorname == "SQLITE_READONLY_ROLLBACK":
            raise Finding(
                f"{path}-journal shows an interrupted write. Have the operator run "
                "'lightning-unlearn status' on the store, which undoes it.",
                "inconclusive",
            ) from error
        locked = error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))
        status: Any = "inconclusive" if locked else "failed"
        raise Finding(f"{path} cannot be read: {error}.", status) from error
    if program:
        raise Finding(f"{path} holds the {program[0]} {program[1]!r}. A ledger has only tables.")


def _require_head(entries: list[Entry], receipt: dict[str, Any], name: str) -> None:
    sequence = receipt["journal"]["sequence"]
    if not 1 <= sequence <= len(entries):
        raise Finding(
            f"The journal was truncated: it ends at entry {len(entries)}, and {name} was signed "
            f"at entry {sequence}."
        )
    if entries[sequence - 1].hash != receipt["journal"]["hash"]:
        raise Finding(
            f"The journal was rewritten at or before entry {sequence}: that entry's hash is not "
            f"the one in {name}."
        )


def _sibling(path: Path, receipt: dict[str, Any]) -> dict[str, Any] | None:
    """Another receipt of the same store and signer: one more head that the journal must reach."""
    if path.is_symlink() or path.parent.is_symlink() or not path.is_file():
        return None
    try:
        other = read_receipt(path)
    except UnlearnError:
        return None
    same = all(other.get(name) == receipt.get(name) for name in ("signer", "store", "version"))
    return other if same else None


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def runs_behind(store: Store, model: Model) -> Iterator[RunRecord]:
    yield from store.lineage.runs(model)
    for parent in store.lineage.parents(model):
        yield from runs_behind(store, parent)


def name_of(run: RunRecord) -> str:
    place = "" if run.shard is None else f" (shard {run.shard}, slice {run.slice})"
    return f"run {run.id}{place}"
