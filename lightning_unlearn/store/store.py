"""The store as users and integrations see it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.answers import Answers
from lightning_unlearn.store.artifacts import Artifacts
from lightning_unlearn.store.copying import copy_store
from lightning_unlearn.store.dates import When
from lightning_unlearn.store.erasures import Erased, Erasures
from lightning_unlearn.store.exposures import Exposure, Tracer
from lightning_unlearn.store.home import REQUESTS, home_of
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.locations import folder_of
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.record_writer import RecordWriter
from lightning_unlearn.store.records import Model, Records, RequestRecord
from lightning_unlearn.store.registry import Registry
from lightning_unlearn.store.request_queue import Request, RequestQueue
from lightning_unlearn.store.sightings import Sightings


class Store:
    """The lineage, models and requests of one dataset and its versions.

    Args:
        path: The store's folder, or its URL: ``s3://bucket/prefix``.
        create: Start an empty store if there is none. Without it, a mistyped path is an error
            and never an answer of "nothing recorded".

    Attributes:
        path: Its folder. For a store in a bucket, that is this machine's cache of it.
        location: Its URL if it has one, and otherwise its folder, as text.

    Raises:
        UnlearnError: If there is no store at ``path``, or it is damaged or from a newer version.
    """

    def __init__(self, path: "str | os.PathLike[str] | Store", *, create: bool = False) -> None:
        self.path: Path = path.path if isinstance(path, Store) else folder_of(path)
        self.journal = Journal(self.path, create=create)
        self.location: str = self.journal.location
        self.registry = Registry(self.journal)
        self.erasures = Erasures(self.journal, self.registry)
        self.lineage = Lineage(self.journal, self.registry)
        self.recording = RecordWriter(self.journal, self.lineage)
        self.sightings = Sightings(self.journal)
        self.artifacts = Artifacts(self.journal, self.lineage)
        self.queue = RequestQueue(self.journal, self.registry, self.erasures, self.lineage)
        self.answers = Answers(self.journal, self.lineage)

    def __repr__(self) -> str:
        return f"Store({self.location!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.journal.url or self.path,)

    @property
    def records(self) -> Records:
        """The models, runs and requests in the journal, as it was last read."""
        return self.journal.records

    def trace(self, ids: Any = (), subjects: Any = ()) -> list[Exposure]:
        """Find out which models saw some samples.

        Args:
            ids: Sample ids.
            subjects: People or sources, each standing for all of their samples.

        Returns:
            A verdict for each id and subject, from each model that is not retired. An id that
            the store has never seen is ``"unknown"``.

        Raises:
            UnlearnError: If a value cannot be an id, or the store is damaged.
        """
        self.journal.refresh()
        tracer = Tracer(self.journal, self.registry, self.lineage)
        return tracer.trace(distinct_ids(ids), distinct_ids(subjects, "subjects"))

    def models(self) -> list[Model]:
        """List the models that may still be in use.

        Returns:
            Current models, earlier fits that are not retired, and unfinished fits.

        Raises:
            UnlearnError: If the store is damaged.
        """
        self.journal.refresh()
        return self.lineage.live()

    def requests(self) -> list[Request]:
        """List the requests, and how far each has been served.

        Returns:
            Every request, oldest first.

        Raises:
            UnlearnError: If the store is damaged.
        """
        self.journal.refresh()
        return self.queue.describe(list(self.records.requests.values()))

    def record(
        self,
        ids: Any = (),
        subjects: Any = (),
        received: When | None = None,
        ticket: str | int | None = None,
    ) -> Request:
        """Put a request in the queue. Every later fit leaves its rows out.

        No model changes until the request is served, and a retraining that is under way does not
        hold this call up. Names that the store never saw are recorded too.

        Args:
            ids: The samples to erase.
            subjects: People or sources, all of whose samples are erased.
            received: The day on which it arrived, as a date or as text. By default, now.
            ticket: Your own reference. The store keeps it as text, so put no name in it.

        Returns:
            The request. For the same ticket, ids and subjects again, it is the first one.

        Raises:
            UnlearnError: If it names nothing, or the date is ambiguous or in the future.
        """
        named = distinct_ids(ids), distinct_ids(subjects, "subjects")
        return self.queue.describe([self.queue.add(*named, received, ticket)])[0]

    def set_deadline(self, *, months: int | None = None, days: int | None = None) -> None:
        """Set the time allowed for a request, which is one calendar month at first.

        It holds for later requests, and for those that have neither a receipt nor an extension.

        Args:
            months: That time in calendar months.
            days: That time in days, such as 45 under the CCPA.

        Raises:
            UnlearnError: Unless exactly one of them is given, as a positive integer.
        """
        self.queue.set_period(months, days)

    def extend(
        self,
        request: Request | int,
        *,
        reason: str,
        until: When | None = None,
        months: int | None = None,
        days: int | None = None,
    ) -> Request:
        """Move the deadline of a request that waits.

        Args:
            request: The request, or its number.
            reason: Why. The store keeps it.
            until: The new deadline.
            months: In place of that, how many calendar months to add.
            days: Or how many days.

        Returns:
            The request, with its new ``due``.

        Raises:
            UnlearnError: If the request does not wait, the reason is blank, or the day is no later.
        """
        _require_reason(reason)
        with self.journal.transaction():
            self.queue.extend(self.queue.find(request), until, months, days, reason)
        return self.queue.describe([self.queue.find(request)])[0]

    def certificate(
        self,
        request: Request | int,
        path: str | os.PathLike[str],
        id: Any = None,
        subject: Any = None,
        *,
        page: str | os.PathLike[str] | None = None,
    ) -> Path:
        """Write a signed answer for one person, which shows nothing of anyone else.

        It tells how things stand now: which models held their data, what was done and when, and
        what copies remain. ``verify`` checks it with the public key alone.

        Args:
            request: The request, or its number.
            path: Where to write it: as signed JSON, or as the page if the name ends in ``.html``.
            id: The person's id.
            subject: Or their subject. For a request with one name you may give neither, and the
                certificate then names nobody.
            page: Where to also write it as a printable page.

        Returns:
            The path written.

        Raises:
            UnlearnError: If the request is cancelled or does not name that person, or ``path`` is
                another kind of file.
        """
        self.certify(request, path, id, subject, page)
        return Path(path).expanduser()

    def certify(
        self, request: Request | int, path: Any, id: Any, subject: Any, page: Any
    ) -> dict[str, Any]:
        """Write a certificate as :meth:`certificate` does, and return its fields."""
        # Signing loads slowly, and recording a request has to be quick.
        from lightning_unlearn.store.certificates import Certifier

        self.journal.refresh()
        certifier = Certifier(
            self.journal, self.registry, self.erasures, self.queue, self.answers, self.artifacts
        )
        return certifier.write(self.queue.find(request), path, page, id, subject)

    def cancel(self, request: Request | int) -> None:
        """Withdraw a request that has published nothing. Its samples may be trained on again.

        Args:
            request: The request, or its number.

        Raises:
            UnlearnError: If there is no such request, or it has published new weights.
        """
        with self.serving(), self.journal.transaction():
            record = self.queue.find(request)
            number = record.id
            if any(service["published"] for service in record.services):
                raise UnlearnError(
                    f"Request {number} cannot be cancelled: it has published new weights. To "
                    "train on its samples again, call readmit(ids, reason=...)."
                )
            if not record.cancelled:
                self.journal.append("request.cancelled", request=number)

    def readmit(self, ids: Any = (), *, reason: str, subjects: Any = ()) -> None:
        """Let later fits use erased rows again. Weights that saw them before stay tainted.

        Args:
            ids: Erased sample ids.
            reason: Why, such as renewed consent. The store keeps it.
            subjects: Erased people or sources.

        Raises:
            UnlearnError: If the reason is blank, or one of them is not erased. Nothing is
                readmitted then.
        """
        _require_reason(reason)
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
                    f"{self.location}. Name only erased ids and subjects; nothing was readmitted."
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

        Args:
            name: ``"model"`` retires every fit of that name, and ``"model@1"`` only its first.

        Raises:
            UnlearnError: If the store has no such model.
        """
        with self.serving():
            # A call that failed after recording the end has left the model's files behind.
            self.journal.collect_garbage()
            with self.journal.transaction():
                named = [
                    model for model in self.lineage.live() if name in (model.name, model.label)
                ]
                for model in named or [self.lineage.require(name)]:
                    self.journal.append("model.ended", model=model.id, state="retired")
                    for draft in self.records.models.values():
                        if draft.state == "draft" and draft.replaces == model.id:
                            self.recording.drop(draft)
            self.journal.collect_garbage()

    def copy_to(self, destination: str | os.PathLike[str]) -> "Store":
        """Copy the store to a folder or a bucket. The private signing key is not copied.

        Go on with only one of the two afterwards. After a failure, the same call finishes the copy.

        Args:
            destination: A folder or a URL that holds no store, or an older copy of this one.

        Returns:
            The copy.

        Raises:
            UnlearnError: If it holds another store, or a copy that has recorded something since.
        """
        with self.serving():
            copy_store(self.journal, home_of(folder_of(destination)))
        return Store(destination)

    def receipts(self, request: RequestRecord) -> list[Path]:
        """The paths of a request's receipts, oldest first."""
        return self.queue.receipts(request)

    def receipt_path(self, request: int, number: int) -> Path:
        """Where a request's receipt of that number, counted from 1, is written."""
        return self.journal.receipt_path(request, number)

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
        return not (request and self.queue.has_served(request, model))

    @contextmanager
    def serving(self, lock: str = REQUESTS) -> Iterator[None]:
        """Requests take turns, so that each starts from the weights of the one before."""
        with self.journal.home.locked(lock):
            self.journal.refresh()
            yield


def _require_reason(reason: object) -> None:
    if not isinstance(reason, str) or not reason.strip():
        raise UnlearnError(f"reason={reason!r} says nothing. The journal needs to know why.")


def store_path(path: str | os.PathLike[str] | Store) -> Path:
    """The absolute folder of a store, however it was named. That of a URL is its cache."""
    if isinstance(path, Store):
        return path.path
    # A cache then has a ledger's file just if the bucket has a store.
    has_store(folder := folder_of(path))
    return folder


def has_store(path: str | os.PathLike[str]) -> bool:
    return home_of(folder_of(path)).exists()
