"""A signed answer for one person, which shows nothing of anyone else.

docs/queue.md describes each field.
"""

from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.answers import Answers
from lightning_unlearn.store.artifacts import Artifacts
from lightning_unlearn.store.erasures import Erased, Erasures
from lightning_unlearn.store.files import write_atomically
from lightning_unlearn.store.ids import canonical_id, hex_tokens
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.keys import signing_key
from lightning_unlearn.store.ledger import now
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.pages import (
    PAGE_SUFFIXES,
    destination,
    has_content,
    render,
    write_page,
)
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.registry import Registry
from lightning_unlearn.store.request_queue import RequestQueue
from lightning_unlearn.store.signatures import parse, seal
from lightning_unlearn.store.text import decode

FORMAT = "lightning-unlearn-certificate"
VERSION = 1
_LARGEST = 16 * 2**20
_LIMITS = (
    "It speaks of the models whose training was recorded, and not of ready-made models or files "
    "that they were built from.",
    "It does not cover the original data, backups, copies of a model that were deployed or passed "
    "on, or the same data under another name.",
)


@dataclass
class Certifier:
    journal: Journal
    registry: Registry
    erasures: Erasures
    queue: RequestQueue
    answers: Answers
    artifacts: Artifacts

    def write(
        self, request: RequestRecord, path: Any, page: Any, id: Any, subject: Any
    ) -> dict[str, Any]:
        """Sign a certificate, write it, and return its fields."""
        path = destination(path)
        is_page = path.suffix.lower() in PAGE_SUFFIXES
        if not is_page and has_content(path) and not _is_certificate_file(path):
            raise UnlearnError(
                f"{path} exists and is not a certificate, so it was not written over. Give another "
                "name."
            )
        signed = seal(self._fields(request, id, subject), signing_key(self.journal.folder))
        fields: dict[str, Any] = parse(signed)
        for target in filter(None, (page, path if is_page else None)):
            write_page(target, render("lightning_unlearn.store", "certificate.html", signed=fields))
        if not is_page:
            write_atomically(path, signed)
        return fields

    def _fields(self, request: RequestRecord, id: Any, subject: Any) -> dict[str, Any]:
        if request.cancelled:
            raise UnlearnError(f"Request {request.id} was cancelled, so it has no certificate.")
        person, erased = self._person(request, id, subject)
        answer, records = self.answers.about(request, erased), self.journal.records
        return {
            "format": FORMAT,
            "version": VERSION,
            "store": records.identity["id"],
            "request": request.id,
            "ticket": self.queue.ticket(request),
            "person": person,
            "received": request.received,
            "due": self.queue.due(request).isoformat(),
            "issued": now(),
            "outcome": answer.outcome,
            "statement": answer.statement,
            "isolation": answer.isolation,
            "samples": len(erased.samples),
            "models": [asdict(model) | {"statement": model.statement} for model in answer.models],
            "copies": self._copies(request, erased),
            "limits": _LIMITS,
            "journal": {"sequence": records.sequence, "hash": records.hash},
        }

    def _person(
        self, request: RequestRecord, id: Any, subject: Any
    ) -> tuple[dict[str, str] | None, Erased]:
        """Whom it is for, and their part of the request."""
        registry, whole = self.registry, self.erasures.of(request)
        samples, subjects = map(registry.tokens_in, (request.samples, request.subjects))
        if id is None and subject is None and len(samples) + len(subjects) == 1:
            return None, whole
        if (id is None) == (subject is None):
            raise UnlearnError(
                f"A certificate is for one person. Give either the id or the subject of one whom "
                f"request {request.id} names."
            )
        word = "subject" if id is None else "id"
        name = canonical_id(subject if id is None else id, word)
        token = registry.tokens("subject" if id is None else "sample", [name])
        if id is None:
            is_named, samples, subjects = contains(subjects, token)[0], samples[:0], token
        else:
            # The row of a subject whom the request names counts too.
            is_owned = contains(whole.samples, registry.lookup("sample", token))[0]
            is_named, samples, subjects = is_owned or contains(samples, token)[0], token, token[:0]
        if not is_named:
            raise UnlearnError(
                f"Request {request.id} does not name the {word} {name!r}. Check the request's "
                "number and the spelling, and whether it was recorded as an id or as a subject."
            )
        later = [r for r in self.journal.records.readmissions if r.after_request >= request.id]
        own = self.erasures.of_tokens(samples, subjects, later)
        # A row is also readmitted with its subject.
        until = np.minimum(own.until, whole.until[np.searchsorted(whole.samples, own.samples)])
        return {word: name}, Erased(own.samples, until, own.sample_tokens, own.subject_tokens)

    def _copies(self, request: RequestRecord, erased: Erased) -> dict[str, int]:
        """Counts alone, since a file's name may be somebody's."""
        if not len(erased.samples):
            return {"files": 0, "unconfirmed": 0}
        names = {model.name for model in self.journal.records.models.values()}
        found = [leftover.path for leftover in self.artifacts.leftovers(erased, names)]
        listed: set[str] = set()
        for path in self.queue.receipts(request)[-1:]:
            with suppress(FileNotFoundError):
                listed = set(parse(path.read_bytes())["leftovers"])
        # The receipt also lists what an integration found, which cannot be looked for from here.
        sought = self.registry.tokens("path", map(str, (*found, *self.artifacts.paths())))
        return {"files": len(found), "unconfirmed": len(listed - set(hex_tokens(sought)))}


def is_certificate(document: dict[str, Any]) -> bool:
    """By either of two fields, so that one whose format was altered still fails as what it is."""
    return document.get("format") == FORMAT or "person" in document


def _is_certificate_file(path: Path) -> bool:
    with suppress(OSError, ValueError, UnlearnError):
        if path.is_file() and path.stat().st_size <= _LARGEST:
            document = parse(decode(path.read_bytes())[0])
            return isinstance(document, dict) and is_certificate(document)
    return False
