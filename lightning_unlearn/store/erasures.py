"""Which samples the requests have erased, and for which runs that holds."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.store.ids import TOKEN, Kind, Tokens
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, contains
from lightning_unlearn.store.records import Readmission, RequestRecord
from lightning_unlearn.store.registry import UNKNOWN, Registry

FOREVER = np.iinfo(np.int64).max
_NO_TOKENS: Tokens = np.empty(0, TOKEN)


@dataclass(frozen=True, eq=False)
class Erased:
    """Erased samples. ``until[i]`` is the last run that ``samples[i]`` taints.

    That is ``FOREVER`` unless the sample was readmitted: weights that saw the old row stay tainted,
    and later runs may use the new one. The tokens are those still barred, known or not.
    """

    samples: Numbers
    until: Numbers
    sample_tokens: Tokens
    subject_tokens: Tokens

    @property
    def barred(self) -> Numbers:
        """The samples that no run may use now."""
        return self.samples[self.until == FOREVER]

    @property
    def bars_anything(self) -> bool:
        return bool(len(self.sample_tokens) or len(self.subject_tokens))

    def tainting(self, run: int) -> Numbers:
        return self.samples[self.until >= run]

    def without(self, samples: Numbers) -> "Erased":
        kept = ~contains(samples, self.samples)
        return replace(self, samples=self.samples[kept], until=self.until[kept])

    def same_as(self, other: "Erased") -> bool:
        return all(np.array_equal(mine, vars(other)[name]) for name, mine in vars(self).items())

    @staticmethod
    def combined(parts: "list[Erased]") -> "Erased":
        samples = np.concatenate([NO_NUMBERS, *(part.samples for part in parts)])
        each_until = np.concatenate([NO_NUMBERS, *(part.until for part in parts)])
        distinct = as_set(samples)
        until = np.zeros(len(distinct), np.int64)
        np.maximum.at(until, np.searchsorted(distinct, samples), each_until)
        return Erased(
            distinct,
            until,
            np.unique(np.concatenate([_NO_TOKENS, *(part.sample_tokens for part in parts)])),
            np.unique(np.concatenate([_NO_TOKENS, *(part.subject_tokens for part in parts)])),
        )


@dataclass(frozen=True, eq=False)
class Claims:
    """What several requests erase: together, and each by itself.

    The request numbered ``requests[i]`` covers ``samples[i]``. ``unknown`` counts each request's
    ids and subjects that the store has never seen.
    """

    records: Sequence[RequestRecord]
    erased: Erased
    requests: Numbers
    samples: Numbers
    unknown: Counter[int]

    def on(self, samples: Numbers) -> set[int]:
        """The requests that cover some of the sorted ``samples``."""
        return set(self.requests[contains(samples, self.samples)].tolist())

    def joined(self, other: "Claims") -> "Claims":
        return Claims(
            [*self.records, *other.records],
            Erased.combined([self.erased, other.erased]),
            np.concatenate([self.requests, other.requests]),
            np.concatenate([self.samples, other.samples]),
            Counter({**self.unknown, **other.unknown}),
        )

    def counts(self) -> Counter[int]:
        """How many samples each request covers."""
        numbers, counts = np.unique(
            as_set(self.requests << 32 | self.samples) >> 32, return_counts=True
        )
        return Counter(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))


class Erasures:
    """Worked out from tokens each time, so a row that arrives after its request is erased too."""

    def __init__(self, journal: Journal, registry: Registry) -> None:
        self._journal = journal
        self._registry = registry
        self._all: tuple[object, list[tuple[int, str, str]], Claims] | None = None

    def all(self) -> Erased:
        return self.in_force().erased

    def in_force(self) -> Claims:
        """Of all requests that are not cancelled. Only those that are new are looked up."""
        records = self._journal.records
        requests = [request for request in records.requests.values() if not request.cancelled]
        # Blobs are named by their content, so this covers all that the answer depends on.
        named = [(request.id, request.samples, request.subjects) for request in requests]
        tokens = [*records.tokens["sample"], *records.tokens["subject"]]
        state = (tokens, list(records.readmissions), [*records.links, *records.packs])
        if self._all is None or self._all[0] != state or named[: len(self._all[1])] != self._all[1]:
            self._all = state, named, self.claims(requests)
        elif later := requests[len(self._all[1]) :]:
            self._all = state, named, self._all[2].joined(self.claims(later))
        return self._all[2]

    def of(self, request: RequestRecord) -> Erased:
        readmissions = self._journal.records.readmissions
        return self.of_tokens(
            self._registry.tokens_in(request.samples),
            self._registry.tokens_in(request.subjects),
            [later for later in readmissions if later.after_request >= request.id],
        )

    def of_tokens(
        self, samples: Tokens, subjects: Tokens, readmissions: list[Readmission] | None = None
    ) -> Erased:
        return Erased.combined([self._follow(samples, subjects, readmissions or [])[0]])

    def claims(self, records: Sequence[RequestRecord]) -> Claims:
        """Requests between the same two readmissions are looked up together."""
        readmissions = self._journal.records.readmissions
        groups = defaultdict(list)
        for record in records:
            groups[sum(each.after_request < record.id for each in readmissions)].append(record)
        parts, requests, unknown = [], [NO_NUMBERS], Counter[int]()
        for earlier, group in groups.items():
            samples, of_samples = self.named("sample", group)
            subjects, of_subjects = self.named("subject", group)
            part, origins, is_unknown = self._follow(samples, subjects, readmissions[earlier:])
            askers = np.concatenate([of_samples, of_subjects])
            parts.append(part)
            requests.append(askers[origins])
            unknown.update(askers[is_unknown].tolist())
        covered = np.concatenate([NO_NUMBERS, *(part.samples for part in parts)])
        return Claims(records, Erased.combined(parts), np.concatenate(requests), covered, unknown)

    def named(self, kind: Kind, records: Sequence[RequestRecord]) -> tuple[Tokens, Numbers]:
        """The requests' tokens of one kind, and the number of the request that names each."""
        blobs = (record.samples if kind == "sample" else record.subjects for record in records)
        each = list(map(self._registry.tokens_in, blobs))
        numbers = np.array([record.id for record in records], np.int64)
        counts = np.array(list(map(len, each)), np.int64)
        return np.concatenate([_NO_TOKENS, *each]), np.repeat(numbers, counts)

    def _follow(
        self, samples: Tokens, subjects: Tokens, readmissions: list[Readmission]
    ) -> tuple[Erased, Numbers, NDArray[np.bool_]]:
        """Their samples in no order, the token that leads to each, and which tokens are unknown.

        The subjects' tokens are counted after the samples'.
        """
        sample_until = self._until("sample", samples, readmissions)
        subject_until = self._until("subject", subjects, readmissions)
        named = self._registry.lookup("sample", samples)
        people = self._registry.lookup("subject", subjects)
        owned, owners = self._registry.samples_of(people)
        owned_until = subject_until[owners]
        if readmissions and len(owned):
            own_tokens = self._registry.tokens_at("sample", owned)
            owned_until = np.minimum(owned_until, self._until("sample", own_tokens, readmissions))
        known = named != UNKNOWN
        direct = np.concatenate([named[known], owned])
        until = np.concatenate([sample_until[known], owned_until])
        rows, held = self._registry.rows_holding(direct)
        unordered = Erased(
            np.concatenate([direct, rows]),
            np.concatenate([until, until[held]]),
            samples[sample_until == FOREVER],
            subjects[subject_until == FOREVER],
        )
        origins = np.concatenate([np.flatnonzero(known), len(samples) + owners])
        is_unknown = np.concatenate([named, people]) == UNKNOWN
        return unordered, np.concatenate([origins, origins[held]]), is_unknown

    def _until(self, kind: Kind, tokens: Tokens, readmissions: list[Readmission]) -> Numbers:
        until = np.full(len(tokens), FOREVER, np.int64)
        for readmission in reversed(readmissions):
            blob = readmission.samples if kind == "sample" else readmission.subjects
            until[contains(self._registry.tokens_in(blob), tokens)] = readmission.after_run
        return until
