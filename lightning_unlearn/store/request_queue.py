"""Recorded requests: taking them in, their deadlines, and which models still hold their samples.

Each question is answered for many requests at once, so a thousand cost little more than one.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from dateutil.relativedelta import relativedelta

from lightning_unlearn._arguments import whole_number
from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.store.dates import When, in_words, read_date, read_past_date
from lightning_unlearn.store.erasures import FOREVER, Claims, Erased, Erasures
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.records import Guarantee, Model, RequestRecord
from lightning_unlearn.store.registry import Registry

RequestStatus = Literal["pending", "open", "done", "cancelled"]
_LONGEST = {"months": 120, "days": 3650}


@dataclass(frozen=True)
class Request:
    """A request to erase some samples, as it stands now.

    Attributes:
        id: Its number in the store, from 1.
        status: ``"pending"`` if it waits to be served or was interrupted, ``"open"`` if it has a
            receipt and some model still holds its samples, else ``"done"`` or ``"cancelled"``.
        received: When it arrived; by default, when it was recorded.
        receipts: Its receipts, oldest first.
        samples: How many recorded samples it covers.
        outstanding: The models that still hold some of them.
        ticket: Your own reference for it.
        due: Its deadline, which lasts to the end of that day.
        extensions: The reason for each extension of the deadline.
        unknown: How many of its ids and subjects the store has never seen.
    """

    id: int
    status: RequestStatus
    received: datetime
    receipts: list[Path]
    samples: int
    outstanding: list[str]
    _: KW_ONLY
    ticket: str | None = None
    # Left out of comparisons, so that a request that the first release pickled equals today's.
    due: datetime | None = field(default=None, compare=False)
    extensions: list[str] = field(default_factory=list)
    unknown: int = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        # One that the first release pickled lacks this.
        vars(self).update({"extensions": []} | state)

    @property
    def waits(self) -> bool:
        """Whether it is pending or open."""
        return self.status in ("pending", "open")

    @property
    def overdue(self) -> bool:
        """Whether it still waits after the day on which it was due."""
        due = self.due
        return self.waits and due is not None and datetime.now(due.tzinfo).date() > due.date()

    def to_dict(self) -> dict[str, Any]:
        """Convert it for JSON.

        Returns:
            Its attributes and ``overdue``, with dates and paths as text.
        """
        return vars(self) | {
            "received": self.received.isoformat(),
            "due": self.due and self.due.isoformat(),
            "overdue": self.overdue,
            "receipts": list(map(str, self.receipts)),
        }


class RequestQueue:
    def __init__(
        self, journal: Journal, registry: Registry, erasures: Erasures, lineage: Lineage
    ) -> None:
        self._journal, self._registry = journal, registry
        self._erasures, self._lineage = erasures, lineage

    def find(self, request: Request | int) -> RequestRecord:
        number = request.id if isinstance(request, Request) else request
        known = self._journal.records.requests
        if isinstance(number, bool) or not hasattr(number, "__index__") or number not in known:
            raise UnlearnError(
                f"The store at {self._journal.location} has no request {number!r}. It has "
                f"{some(list(known)) or 'none'}; see Store.requests()."
            )
        return known[number]

    def add(
        self, ids: list[str], subjects: list[str], received: When | None, ticket: str | int | None
    ) -> RequestRecord:
        """Record a request, unless one in force has the same ticket and names."""
        if not (ids or subjects):
            raise UnlearnError("The request names nothing to erase. Give ids or subjects.")
        arrived = datetime.now(UTC) if received is None else read_past_date(received, "received")
        journal, registry, text = self._journal, self._registry, _ticket_text(ticket)
        samples, owners = registry.tokens("sample", ids), registry.tokens("subject", subjects)
        with journal.transaction():
            # Blobs are named by their content.
            names = registry.put_tokens(samples), registry.put_tokens(owners)
            for other in reversed(journal.records.requests.values()):
                is_same = (other.samples, other.subjects) == names and self.ticket(other) == text
                if is_same and not other.cancelled and not self.was_readmitted(other):
                    return other
            number = len(journal.records.requests) + 1
            journal.append(
                "request.received",
                id=number,
                samples=names[0],
                subjects=names[1],
                received=arrived.isoformat(),
                # Free text may name a person, so it stays out of the journal itself.
                ticket=text and journal.put_private(text),
            )
        return journal.records.requests[number]

    @property
    def period(self) -> str:
        """The time allowed for a request, in words."""
        [(unit, length)] = self._journal.records.period.items()
        return counted(length, "calendar month" if unit == "months" else "day")

    def set_period(self, months: int | None, days: int | None) -> None:
        self._journal.append("deadline.set", period=_period(months, days))

    def extend(
        self, record: RequestRecord, until: When | None, months: Any, days: Any, reason: str
    ) -> None:
        due = self.due(record)
        if until is None:
            later = due + relativedelta(**_period(months, days))  # type: ignore[arg-type]
        elif months is None and days is None:
            later = read_date(until, "until")
        else:
            raise UnlearnError("Give the new deadline or the length of the extension, not both.")
        if later.date() <= due.date():
            raise UnlearnError(
                f"Request {record.id} is due on {in_words(due)}, so {in_words(later)} would not "
                "extend it. Give a later day."
            )
        if not (now := self.describe([record])[0]).waits:
            raise UnlearnError(f"Request {record.id} is {now.status}, so it has no deadline left.")
        blob = self._journal.put_private(reason)
        self._journal.append(
            "request.extended", request=record.id, due=later.isoformat(), reason=blob
        )

    def ticket(self, record: RequestRecord) -> str | None:
        return self._journal.private(record.ticket) if record.ticket else None

    def due(self, record: RequestRecord) -> datetime:
        if record.extensions:
            return datetime.fromisoformat(record.extensions[-1]["due"])
        period = relativedelta(**record.period)  # type: ignore[arg-type]
        return datetime.fromisoformat(record.received) + period

    def receipts(self, record: RequestRecord) -> list[Path]:
        self._journal.home.fetch_receipts(hashes := self._journal.receipt_hashes(record))
        return list(hashes)

    def describe(self, records: Sequence[RequestRecord]) -> list[Request]:
        claims = self._erasures.claims(records)
        holders, counts = self.holders(claims), claims.counts()
        self._journal.home.fetch_receipts(self._journal.receipt_hashes(*records))
        requests = []
        for record in records:
            held_by = [] if record.cancelled else [model.label for model in holders[record.id]]
            status: RequestStatus = "pending" if record.pending else "open" if held_by else "done"
            requests.append(
                Request(
                    record.id,
                    "cancelled" if record.cancelled else status,
                    datetime.fromisoformat(record.received),
                    list(self._journal.receipt_hashes(record)),
                    counts[record.id],
                    held_by,
                    ticket=self.ticket(record),
                    due=self.due(record),
                    extensions=[self._journal.private(e["reason"]) for e in record.extensions],
                    unknown=claims.unknown[record.id],
                )
            )
        return requests

    def holders(self, claims: Claims) -> dict[int, list[Model]]:
        """For each request, the live models that hold some of its samples, or may."""
        holders: dict[int, list[Model]] = {record.id: [] for record in claims.records}
        for model in self._lineage.live():
            for number in self.held_in(model, claims) | self.in_doubt(model, claims.records):
                holders[number].append(model)
        return holders

    def held_in(
        self, model: Model, claims: Claims, guarantee: Guarantee = "approximate"
    ) -> set[int]:
        """The requests whose samples ``model`` is not yet rid of with at least that guarantee."""
        records, held = self._journal.records, self._lineage.held
        suspects = claims.on(held(model, claims.erased, guarantee))
        # Readmissions and packed rows make a sample count for one request and not for another.
        plain_from = max((each.after_request + 1 for each in records.readmissions), default=0)
        return {
            number
            for number in suspects
            if (number >= plain_from and not records.packs)
            or len(held(model, self._erasures.of(records.requests[number]), guarantee))
        }

    def in_doubt(self, model: Model, records: Sequence[RequestRecord]) -> set[int]:
        """The requests that its lineage cannot answer for, and that have not served it."""
        if not self._lineage.gap(model):
            records = [r for r in records if len(self._registry.tokens_in(r.subjects))]
            if not (records and self._lineage.lacks_subjects(model)):
                return set()
            records = [r for r in records if len(self._erasures.of(r).subject_tokens)]
        return {record.id for record in records if not self.has_served(record, model)}

    def has_served(self, record: RequestRecord, model: Model) -> bool:
        """Whether the request has dealt with ``model``, or with a version that it replaces."""
        lineage = self._lineage
        served = [s["model"] for s in record.services if s["model"] and not s["target_missed"]]
        return any(lineage.latest(lineage.model(number)).id == model.id for number in served)

    def was_readmitted(self, record: RequestRecord) -> bool:
        """Whether some of its ids or subjects may be trained on again."""
        if all(each.after_request < record.id for each in self._journal.records.readmissions):
            return False
        erased: Erased = self._erasures.of(record)
        named = sum(map(len, map(self._registry.tokens_in, (record.samples, record.subjects))))
        barred = len(erased.sample_tokens) + len(erased.subject_tokens)
        return barred < named or bool((erased.until != FOREVER).any())


def _period(months: Any, days: Any) -> dict[str, int]:
    given = {unit: n for unit, n in (("months", months), ("days", days)) if n is not None}
    if len(given) != 1:
        raise UnlearnError("Give the length in months or in days: one of them, such as days=45.")
    return {unit: whole_number(unit, n, 1, _LONGEST[unit]) for unit, n in given.items()}


def _ticket_text(ticket: object) -> str | None:
    if isinstance(ticket, bool) or not isinstance(ticket, str | int | None):
        raise UnlearnError(f"ticket={ticket!r} is a {type(ticket).__name__}. Give it as text.")
    return None if ticket is None else str(ticket).strip() or None
