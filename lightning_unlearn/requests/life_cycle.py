"""The steps that every request takes: record, build, publish, clean up, give a receipt.

Each step leaves the store whole, so the same call finishes a request that a crash interrupted.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import numpy as np

from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.requests.keys import signing_key
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.requests.receipts import make_receipt, objects_on_disk
from lightning_unlearn.requests.result import Service, Status, UnlearnResult
from lightning_unlearn.requests.sweep import sweep
from lightning_unlearn.store import Erased, Guarantee, Leftover, Model, Store
from lightning_unlearn.store.files import remove_half_written, write_atomically
from lightning_unlearn.store.id_files import did_you_mean
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.registry import UNKNOWN


@contextmanager
def open_request(
    store: Store,
    ids: Any = (),
    subjects: Any = (),
    *,
    unknown: Literal["raise", "record"] = "raise",
    dry_run: bool = False,
) -> Iterator["LifeCycle"]:
    """Take the store's turn for a request. Nothing is written until ``record`` or ``finish``."""
    started = time.perf_counter()
    if unknown not in ("raise", "record"):
        raise UnlearnError(f"unknown={unknown!r} is not an option. Use 'raise' or 'record'.")
    ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
    with nullcontext() if dry_run else store.serving():
        store.journal.refresh()
        cycle = LifeCycle(store, ids, subjects, dry_run=dry_run, started=started)
        if unknown == "raise":
            cycle.refuse_unknown()
        elif suggestion := cycle.suggestion():
            warn(f"Some ids are unknown, and their rows stay if they are misspelt. {suggestion}")
        try:
            yield cycle
        except BaseException:
            cycle.abandon()
            raise


class LifeCycle:
    """One call's part in a request.

    Attributes:
        own: What this request erases.
        erased: That, with all that other requests have erased.
        request: Its record, once it has one. A repeated call continues the first one's.
    """

    def __init__(
        self, store: Store, ids: list[str], subjects: list[str], *, dry_run: bool, started: float
    ) -> None:
        self.store, self.ids, self.subjects, self.dry_run = store, ids, subjects, dry_run
        self._started = started
        self._recorded = False
        self._services: list[Service] = []
        registry = store.registry
        self._sample_tokens = registry.tokens("sample", ids)
        self._subject_tokens = registry.tokens("subject", subjects)
        self._before = store.erasures.all()
        self.own = store.erasures.of_tokens(self._sample_tokens, self._subject_tokens)
        self.erased = Erased.combined([self._before, self.own])
        self.request = self._same_request()
        numbers = np.concatenate(
            [
                registry.lookup("sample", self._sample_tokens),
                registry.lookup("subject", self._subject_tokens),
            ]
        )
        self._is_unknown = numbers == UNKNOWN
        self._was_barred = np.concatenate(
            [
                contains(self._before.sample_tokens, self._sample_tokens)
                | contains(self._before.barred, numbers[: len(ids)]),
                contains(self._before.subject_tokens, self._subject_tokens),
            ]
        )

    @property
    def unknown(self) -> list[str]:
        names = self.ids + self.subjects
        return [names[place] for place in np.flatnonzero(self._is_unknown)]

    def suggestion(self) -> str:
        """Spellings of the unknown ids and subjects that the store does know."""
        unknown = set(self.unknown)
        ids, subjects = ([n for n in names if n in unknown] for names in (self.ids, self.subjects))
        return did_you_mean(self.store, ids, subjects) if unknown else ""

    def refuse_unknown(self) -> None:
        split = len(self.ids)
        parts = [
            f"{noun} {some([names[i] for i in np.flatnonzero(flags)])}"
            for noun, names, flags in (
                ("ids", self.ids, self._is_unknown[:split]),
                ("subjects", self.subjects, self._is_unknown[split:]),
            )
            if flags.any()
        ]
        if parts:
            raise UnlearnError(
                f"Unknown {' and '.join(parts)}: the store at {self.store.path} has never recorded "
                "them, so nothing was erased. Check the spelling ('007' is not '7') and the "
                "callback's ids= and subjects=, or pass unknown='record' to go on and bar them "
                f"from future training. {self.suggestion()}".rstrip()
            )

    def needs(self, model: Model, guarantee: Guarantee) -> bool:
        """Whether ``model`` is not yet rid of this request's samples with that guarantee."""
        lineage = self.store.lineage
        if len(lineage.held(model, self.own, guarantee)):
            return True
        if guarantee == "exact":
            return bool(lineage.gap(model))
        return self.store.is_in_doubt(model, self.own, self.request)

    def record(self) -> int:
        """Write the request down, which bars its samples at once. Returns its number."""
        if self.dry_run:
            raise RuntimeError("A dry run records nothing.")
        store = self.store
        if not self._recorded:
            for names in ("signing-key*", "receipts/request-*.json"):
                remove_half_written(store.path, names)
            # A key that cannot sign must stop the request before any work.
            self._key = signing_key(store.path)
            self._objects_before = objects_on_disk(store)
            with store.journal.transaction():
                if self.request is None:
                    number = len(store.records.requests) + 1
                    store.journal.append(
                        "request.received",
                        id=number,
                        samples=store.registry.put_tokens(self._sample_tokens),
                        subjects=store.registry.put_tokens(self._subject_tokens),
                    )
                else:
                    number = self.request.id
                    store.journal.append("request.reopened", request=number)
                self._drop_drafts()
            self.request, self._recorded = store.records.requests[number], True
        assert self.request is not None
        return self.request.id

    def publish(self, service: Service, draft: Model) -> None:
        """Make ``draft`` the model, in one atomic step. Its files must be written already."""
        assert service.weights_after is not None
        with self.store.journal.transaction():
            self.store.recording.publish(draft, service.weights_after)
            self._serve(service, draft, published=True)

    def leave_unchanged(self, service: Service, model: Model | None) -> None:
        """Note a service that publishes nothing: a plan, a missed target, or a clean model."""
        if self.dry_run:
            self._services.append(service)
        else:
            service.weights_after = service.weights_before
            self._serve(service, model, published=False)

    def finish(
        self,
        services: Sequence[Service] = (),
        *,
        purge: bool = False,
        leftovers: Sequence[Leftover] = (),
    ) -> UnlearnResult:
        """Delete the store's tainted files, purge if asked, and write the receipt.

        Args:
            services: Those of models that needed no work.
            leftovers: Files that an integration found, beyond the models' artifacts.
        """
        store = self.store
        everyone = [*self._services, *services]
        names = {service.name.partition("@")[0] for service in everyone}
        found = [*store.artifacts.leftovers(self.own, names), *leftovers]
        found = list({leftover.path: leftover for leftover in found}.values())
        missed = any(service.target_missed for service in everyone)
        purge = purge and not missed and any(leftover.digest for leftover in found)
        if not (self._services or purge or self._is_unfinished()):
            return self._result("nothing_to_do", everyone, found, [])
        if self.dry_run:
            return self._result("planned", everyone, found, [])

        self.record()
        for service in services:
            self.leave_unchanged(service, store.lineage.find(service.name))
        with store.journal.transaction():
            self._drop_drafts()
        if not missed:
            sweep(store)
        store.journal.collect_garbage()
        purged = store.artifacts.purge(found) if purge else []
        result = self._result("target_missed" if missed else "done", everyone, found, purged)
        self._close(result)
        result.seconds = time.perf_counter() - self._started
        return result

    def abandon(self) -> None:
        """After a failure: the request stays pending, and its half-built weights go."""
        if self._recorded:
            try:
                self._drop_drafts()
                self.store.journal.collect_garbage()
            except UnlearnError:
                # The first error matters more, and the next call cleans up.
                return

    def _same_request(self) -> RequestRecord | None:
        if not (self.ids or self.subjects):
            return None
        tokens_in, own = self.store.registry.tokens_in, self.own
        for request in reversed(self.store.records.requests.values()):
            if (
                not request.cancelled
                and np.array_equal(tokens_in(request.samples), own.sample_tokens)
                and np.array_equal(tokens_in(request.subjects), own.subject_tokens)
            ):
                # After a readmission, the same ids are a new request.
                return request if self.store.erasures.of(request).same_as(own) else None
        return None

    def _is_unfinished(self) -> bool:
        pending = self.request is not None and self.request.pending
        all_barred = contains(self._before.barred, self.own.samples).all()
        return pending or not (self._was_barred.all() and all_barred)

    def _drop_drafts(self) -> None:
        for model in list(self.store.records.models.values()):
            if model.state == "draft":
                self.store.recording.drop(model)

    def _serve(self, service: Service, model: Model | None, *, published: bool) -> None:
        facts = {"model": model.id if model else None, "published": published, **plain(service)}
        self.store.journal.append("request.served", request=self.record(), service=facts)
        self._services.append(service)

    def _close(self, result: UnlearnResult) -> None:
        store = self.store
        with store.journal.transaction():
            request = store.records.requests[self.record()]
            deleted = self._objects_before - objects_on_disk(store)
            receipt = make_receipt(store, request, result, deleted_objects=deleted, key=self._key)
            result.receipt = store.receipt_path(request.id, len(request.receipts) + 1)
            write_atomically(result.receipt, receipt)
            digest = hashlib.sha256(receipt).hexdigest()
            store.journal.append("request.closed", request=request.id, digest=digest)

    def _result(
        self, status: Status, services: list[Service], found: list[Leftover], purged: list[Leftover]
    ) -> UnlearnResult:
        store = self.store
        served = {model.id for s in services if (model := store.lineage.find(s.name))}
        holders = store.holders(self.own, self.request)
        receipts = store.receipts(self.request) if self.request else []
        approximate = any(service.guarantee == "approximate" for service in services)
        gone = set(purged)
        result = UnlearnResult(
            status,
            "approximate" if approximate else "exact",
            method=", ".join(dict.fromkeys(service.method for service in services)),
            request=self.request.id if self.request else None,
            samples_erased=len(self.own.samples),
            samples_retrained=sum(service.samples_retrained for service in services),
            samples_full=sum(service.samples_full for service in services),
            seconds=time.perf_counter() - self._started,
            receipt=receipts[-1] if receipts and status == "nothing_to_do" else None,
            leftovers=[leftover.path for leftover in found if leftover not in gone],
            unpurgeable=[leftover.path for leftover in found if leftover.digest is None],
            purged=[leftover.path for leftover in purged],
            outstanding=[model.label for model in holders if model.id not in served],
            unknown=self.unknown,
            notes=list(dict.fromkeys(note for service in services for note in service.notes)),
        )
        if len(services) == 1:
            [only] = services
            result.shards, result.metrics, result.details = only.shards, only.metrics, only.details
            result.weights_before, result.weights_after = only.weights_before, only.weights_after
        return result
