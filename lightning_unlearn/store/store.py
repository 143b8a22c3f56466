"""The store as users and integrations see it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.artifacts import Artifacts
from lightning_unlearn.store.erasures import Erased, Erasures
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.numbers import contains, within
from lightning_unlearn.store.recording import Recording
from lightning_unlearn.store.records import Model, Records, RequestRecord
from lightning_unlearn.store.registry import Registry
from lightning_unlearn.store.sightings import Sightings
from lightning_unlearn.store.tracing import Exposure, Tracer

_log = logging.getLogger("lightning_unlearn")


@dataclass(frozen=True)
class Request:
    """``samples`` counts the recorded samples that it covers; ``outstanding`` still hold some."""

    id: int
    status: Literal["pending", "open", "done", "cancelled"]
    received: datetime
    receipts: list[Path]
    samples: int
    outstanding: list[str]


class Store:
    """The lineage, models and requests of one dataset and its versions.

    Args:
        path: The store's folder.
        create: Start an empty store if there is none. Without it, a mistyped path is an error
            and never an answer of "nothing recorded".
    """

    def __init__(self, path: "str | os.PathLike[str] | Store", *, create: bool = False) -> None:
        self.path: Path = store_path(path)
        self.journal = Journal(self.path, create=create)
        self.registry = Registry(self.journal)
        self.erasures = Erasures(self.journal, self.registry)
        self.lineage = Lineage(self.journal, self.registry)
        self.recording = Recording(self.journal, self.lineage)
        self.sightings = Sightings(self.journal)
        self.artifacts = Artifacts(self.journal, self.lineage)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    @property
    def records(self) -> Records:
        return self.journal.records

    def trace(self, ids: Any = (), subjects: Any = ()) -> list[Exposure]:
        """A verdict for each id and subject, from each model that is not retired."""
        self.journal.refresh()
        tracer = Tracer(self.journal, self.registry, self.lineage)
        return tracer.trace(distinct_ids(ids), distinct_ids(subjects, "subjects"))

    def models(self) -> list[Model]:
        """Current models, earlier fits that are not retired, and unfinished fits."""
        self.journal.refresh()
        return self.lineage.live()

    def requests(self) -> list[Request]:
        """Every request, oldest first."""
        self.journal.refresh()
        everything = self.erasures.all()
        held = [(model, self.lineage.held(model, everything)) for model in self.lineage.live()]
        requests = []
        for record in self.records.requests.values():
            erased = self.erasures.of(record)
            suspects = [m for m, numbers in held if len(within(numbers, erased.samples))]
            holders = [] if record.cancelled else self.holders(erased, record, suspects)
            status: Any = "pending" if record.pending else "open" if holders else "done"
            requests.append(
                Request(
                    record.id,
                    "cancelled" if record.cancelled else status,
                    datetime.fromisoformat(record.received),
                    self.receipts(record),
                    len(erased.samples),
                    [model.label for model in holders],
                )
            )
        return requests

    def cancel(self, request: Request | int) -> None:
        """Withdraw a request that has published nothing. Its samples may be trained on again."""
        number = request.id if isinstance(request, Request) else request
        with self.serving(), self.journal.transaction():
            record = self.records.requests.get(number)
            if record is None:
                raise UnlearnError(
                    f"The store at {self.path} has no request {number!r}. It has "
                    f"{some(list(self.records.requests)) or 'none'}; see Store.requests()."
                )
            if any(service["published"] for service in record.services):
                raise UnlearnError(
                    f"Request {number} cannot be cancelled: it has published new weights. To "
                    "train on its samples again, call readmit(ids, reason=...)."
                )
            if not record.cancelled:
                self.journal.append("request.cancelled", request=number)

    def readmit(self, ids: Any = (), *, reason: str, subjects: Any = ()) -> None:
        """Let later fits use erased rows again. Weights that saw them before stay tainted."""
        if not isinstance(reason, str) or not reason.strip():
            raise UnlearnError(f"reason={reason!r} says nothing. The journal needs to know why.")
        ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
        registry = self.registry
        samples, owners = registry.tokens("sample", ids), registry.tokens("subject", subjects)
        with self.serving(), self.journal.transaction():
            erased = self.erasures.all()
            barred = contains(erased.sample_tokens, samples)
            barred |= contains(erased.barred, registry.lookup("sample", samples))
            flags = [*barred, *contains(erased.subject_tokens, owners)]
            free = [text for text, flag in zip(ids + subjects, flags, strict=True) if not flag]
            if free or not flags:
                raise UnlearnError(
                    f"Cannot readmit {some(free) or 'an empty list'}: not erased in the store at "
                    f"{self.path}. Name only erased ids and subjects; nothing was readmitted."
                )
            self.journal.append(
                "samples.readmitted",
                samples=registry.put_tokens(samples),
                subjects=registry.put_tokens(owners),
                after_request=len(self.records.requests),
                after_run=len(self.records.runs),
                # Free text may name a person, so it stays out of the journal itself.
                reason=self.journal.put_private(reason),
            )

    def retire(self, name: str) -> None:
        """Record that a model is deleted, and delete the store's copies of its weights.

        ``"model"`` retires every fit of that name, and ``"model@1"`` only its first.
        """
        with self.serving():
            with self.journal.transaction():
                named = [
                    model for model in self.lineage.live() if name in (model.name, model.label)
                ]
                for model in named or [self.lineage.require(name)]:
                    self.journal.append("model.ended", model=model.id, state="retired")
            self.journal.collect_garbage()

    def receipts(self, request: RequestRecord) -> list[Path]:
        count = len(request.receipts)
        return [self.receipt_path(request.id, number + 1) for number in range(count)]

    def receipt_path(self, request: int, number: int) -> Path:
        return self.path / "receipts" / f"request-{request:d}-{number:d}.json"

    def holders(
        self, erased: Erased, request: RequestRecord | None, suspects: list[Model] | None = None
    ) -> list[Model]:
        """The live models that hold some of ``erased``, or may. Only ``suspects`` are searched."""
        return [
            model
            for model in self.lineage.live()
            if self.is_in_doubt(model, erased, request)
            or ((suspects is None or model in suspects) and len(self.lineage.held(model, erased)))
        ]

    def is_in_doubt(self, model: Model, erased: Erased, request: RequestRecord | None) -> bool:
        """Whether its lineage cannot answer for ``erased``, and ``request`` has not served it."""
        by_subject = len(erased.subject_tokens) and self.lineage.lacks_subjects(model)
        if not (by_subject or self.lineage.gap(model)):
            return False
        services = request.services if request else []
        served = [s["model"] for s in services if s["model"] and not s["target_missed"]]
        return all(self.lineage.latest(self.lineage.model(n)).id != model.id for n in served)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Requests take turns, so that each starts from the weights of the one before."""
        lock = FileLock(self.path / "requests.lock")
        try:
            try:
                lock.acquire(timeout=1)
            except Timeout:
                _log.warning("Waiting for another request on the store at %s to end.", self.path)
                lock.acquire()
        except OSError as error:
            raise UnlearnError(
                f"The store at {self.path} cannot be written ({error.strerror}). Mend the "
                "folder's permissions, then try again."
            ) from error
        try:
            self.journal.refresh()
            yield
        finally:
            lock.release()


def store_path(path: str | os.PathLike[str] | Store) -> Path:
    if isinstance(path, Store):
        return path.path
    if not isinstance(path, str | os.PathLike) or "://" in str(path):
        raise UnlearnError(
            f"{path!r} cannot be a store: its ledger needs a folder on a local or mounted disk. "
            "Pass such a path as store=."
        )
    return Path(path).expanduser().resolve()
