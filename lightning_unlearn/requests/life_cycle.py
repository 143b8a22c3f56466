"""The steps that every request takes: record, build, publish, clean up, give a receipt.

Each step leaves the store whole, so the same call finishes a request that a crash interrupted.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.requests.copies.remote import RemoteCopies, is_purgeable
from lightning_unlearn.requests.isolation import isolation_of
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.requests.receipt_files import close_requests
from lightning_unlearn.requests.receipts import objects_on_disk
from lightning_unlearn.requests.result import Service, Status, UnlearnResult
from lightning_unlearn.requests.shared_work import named_requests, sharers_of, split_by_effect
from lightning_unlearn.requests.sweep import sweep
from lightning_unlearn.store import Erased, Guarantee, Leftover, Model, Store
from lightning_unlearn.store.files import remove_half_written
from lightning_unlearn.store.id_files import did_you_mean
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.keys import signing_key
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.roles import PROGRESS

Unknown = Literal["raise", "record"]


@contextmanager
def open_request(
    store: Store,
    ids: Any = (),
    subjects: Any = (),
    *,
    requests: Sequence[int] = (),
    unknown: Unknown = "raise",
    dry_run: bool = False,
) -> Iterator["LifeCycle"]:
    """Take the store's turn for a request. Nothing is written until ``record`` or ``finish``."""
    started = time.perf_counter()
    if unknown not in ("raise", "record"):
        raise UnlearnError(f"unknown={unknown!r} is not an option. Use 'raise' or 'record'.")
    ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
    if len(requests) and (ids or subjects):
        raise UnlearnError("Give ids and subjects, or recorded requests by number, not both.")
    with nullcontext() if dry_run else store.serving():
        store.journal.refresh()
        cycle = LifeCycle(store, ids, subjects, dry_run=dry_run, started=started, batch=requests)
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
        batch: The recorded requests that the call names in place of ids. ``own`` is then what they
            all erase, and ``request`` the first of them.
    """

    def __init__(
        self,
        store: Store,
        ids: list[str],
        subjects: list[str],
        *,
        dry_run: bool,
        started: float,
        batch: Sequence[int] = (),
    ) -> None:
        self.store, self.ids, self.subjects, self.dry_run = store, ids, subjects, dry_run
        self._started = started
        self._recorded = False
        self._services: list[Service] = []
        registry = store.registry
        self._sample_tokens = registry.tokens("sample", ids)
        self._subject_tokens = registry.tokens("subject", subjects)
        self._before = store.erasures.all()
        self.batch = named_requests(store, batch)
        if self.batch:
            self.own = store.erasures.claims(self.batch).erased
        else:
            self.own = store.erasures.of_tokens(self._sample_tokens, self._subject_tokens)
        self.erased = Erased.combined([self._before, self.own])
        self.request = self.batch[0] if self.batch else self._same_request()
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
    def names_rows(self) -> bool:
        """Whether it has ids or subjects, as against only data to forget."""
        return bool(self.ids or self.subjects or self.own.bars_anything)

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
        if self.batch:
            return bool(self.store.queue.in_doubt(model, self.batch))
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
                    if not self.batch:
                        store.journal.append("request.reopened", request=number)
                self._drop_drafts(resumable_by=number)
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
        purge_remote: bool = False,
        leftovers: Sequence[Leftover] = (),
        receipts: bool = True,
    ) -> UnlearnResult:
        """Delete the store's tainted files, purge if asked, and write the receipts.

        Args:
            services: Those of models that needed no work.
            leftovers: Files that an integration found, beyond the models' artifacts.
            receipts: False leaves all that to a later call, which serves further models.
        """
        store = self.store
        everyone = [*self._services, *services]
        earlier = [service["name"] for request in self.batch for service in request.unreceipted]
        names = {name.partition("@")[0] for name in (*earlier, *(s.name for s in everyone))}
        remote = RemoteCopies(store, self.own, names)
        found = [*store.artifacts.leftovers(self.own, names), *leftovers]
        found += remote.search_mlflow() if receipts else ()
        found = list({leftover.path: leftover for leftover in found}.values())
        missed = any(service.target_missed for service in everyone)
        purge = purge and not missed and any(leftover.digest for leftover in found)
        purge_remote = purge_remote and not missed and remote.has_work(found)
        if not (self._services or purge or purge_remote or self._is_unfinished()):
            return self._result("nothing_to_do", everyone, found, [], remote.notes)
        if self.dry_run:
            return self._result("planned", everyone, found, [], remote.notes)

        self.record()
        for service in services:
            self.leave_unchanged(service, store.lineage.find(service.name))
        with store.journal.transaction():
            self._drop_drafts()
        status: Status = "target_missed" if missed else "done"
        if not receipts:
            return self._result(status, everyone, found, [], [])
        if not missed:
            sweep(store)
        store.journal.collect_garbage()
        purged = store.artifacts.purge(found) if purge else []
        if purge_remote:
            deleted, cleared = remote.purge(found)
            purged, found = purged + deleted, [left for left in found if left not in cleared]
        result = self._result(status, everyone, found, purged, remote.notes)
        result.receipts = self._close(names, found, purged)
        result.receipt = result.receipts.get(self.record())
        result.seconds = time.perf_counter() - self._started
        return result

    def abandon(self) -> None:
        """After a failure: the request stays pending, and weights that it cannot resume go."""
        if self._recorded:
            try:
                self._drop_drafts(resumable_by=self.record())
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
        pending = any(request.pending for request in self._requests())
        all_barred = contains(self._before.barred, self.own.samples).all()
        return pending or not (self._was_barred.all() and all_barred)

    def _drop_drafts(self, resumable_by: int | None = None) -> None:
        for model in list(self.store.records.models.values()):
            is_resumable = PROGRESS in model.files and model.request == resumable_by
            if model.state == "draft" and not is_resumable:
                self.store.recording.drop(model)

    def _requests(self) -> list[RequestRecord]:
        named = self.batch or ([self.request] if self.request else [])
        return [self.store.records.requests[request.id] for request in named]

    def _serve(self, service: Service, model: Model | None, *, published: bool) -> None:
        self.record()
        store, requests = self.store, self._requests()
        if model and published and service.guarantee == "exact":
            served, untouched = split_by_effect(store, model, requests)
            self._journal(service, model, served, published=True)
            # Their receipts say that these weights are free of their rows, and claim no work.
            idle = replace(service, weights_before=service.weights_after, samples_retrained=0)
            self._journal(replace(idle, shards=[]), model, untouched, published=False)
        elif self.batch and not (published or service.target_missed):
            # That a model is clean is said once, and only to those that wait for a receipt.
            unanswered = [r for r in requests if r.pending and not r.awaits_receipt_for(model)]
            self._journal(service, model, unanswered, published=False)
        else:
            self._journal(service, model, requests, published=published)
        self._services.append(service)

    def _journal(
        self, service: Service, model: Model | None, requests: list[RequestRecord], published: bool
    ) -> None:
        if requests:
            facts = {"model": model.id if model else None, "published": published, **plain(service)}
            del facts["best_checkpoint"]
            first, *others = (request.id for request in requests)
            also = {"also": others} if others else {}
            self.store.journal.append("request.served", request=first, **also, service=facts)

    def _close(
        self, names: set[str], found: list[Leftover], purged: list[Leftover]
    ) -> dict[int, Path]:
        store, own = self.store, [request for request in self._requests() if request.pending]
        if purged and not own:
            own = self._requests()
        left = {leftover.path: leftover for leftover in found if leftover not in purged}
        if others := sharers_of(store, own):
            theirs = store.artifacts.leftovers(store.erasures.claims(others).erased, names)
            left = {leftover.path: leftover for leftover in theirs} | left
        return close_requests(
            store,
            [request.id for request in (*own, *others)],
            self._key,
            leftovers=list(left.values()),
            purged=purged,
            deleted_objects=self._objects_before - objects_on_disk(store),
        )

    def _holders(self) -> list[Model]:
        store = self.store
        if not self.batch:
            return store.holders(self.own, self.request)
        return [
            model
            for model in store.lineage.live()
            if len(store.lineage.held(model, self.own))
            or store.queue.in_doubt(model, self._requests())
        ]

    def _result(
        self,
        status: Status,
        services: list[Service],
        found: list[Leftover],
        purged: list[Leftover],
        notes: list[str],
    ) -> UnlearnResult:
        store = self.store
        served = {model.id for s in services if (model := store.lineage.find(s.name))}
        holders = self._holders()
        receipts = store.receipts(self.request) if self.request else []
        approximate = any(service.guarantee == "approximate" for service in services)
        gone = set(purged)
        left = [leftover for leftover in found if leftover not in gone]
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
            leftovers=[leftover.path for leftover in left],
            unpurgeable=[leftover.path for leftover in left if leftover.digest is None],
            remote=[str(leftover.path) for leftover in left if is_purgeable(leftover)],
            purged=[leftover.path for leftover in purged],
            outstanding=[model.label for model in holders if model.id not in served],
            unknown=self.unknown,
            notes=[*dict.fromkeys(note for service in services for note in service.notes), *notes],
        )
        if not approximate:
            result.isolation = isolation_of(map(vars, services))
        if len({service.name.partition("@")[0] for service in services}) == 1:
            # The earlier fits of one model are served on the way to its current one.
            only = min(services, key=lambda service: "@" in service.name)
            result.shards, result.metrics, result.details = only.shards, only.metrics, only.details
            result.compared = only.compared
            result.weights_best, result.best_checkpoint = only.weights_best, only.best_checkpoint
            result.weights_before, result.weights_after = only.weights_before, only.weights_after
        return result
