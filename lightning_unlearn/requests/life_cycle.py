"""The steps that every request takes: record, build, publish, clean up, give a receipt.

Each step leaves the store whole, so the same call finishes a request that a crash interrupted.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.requests.copies.remote import RemoteCopies
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.requests.receipt_files import close_requests
from lightning_unlearn.requests.receipts import objects_on_disk
from lightning_unlearn.requests.result import Service, Status, UnlearnResult
from lightning_unlearn.requests.scope import Scope
from lightning_unlearn.requests.shared_work import sharers_of, split_by_effect
from lightning_unlearn.requests.summary import summarise
from lightning_unlearn.requests.sweep import sweep
from lightning_unlearn.store import Leftover, Model, Store
from lightning_unlearn.store.files import remove_half_written
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.keys import signing_key
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.roles import PROGRESS
from lightning_unlearn.store.shared_folders import SHARED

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


class LifeCycle(Scope):
    """One call's part in a request."""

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
        super().__init__(store, ids, subjects, batch)
        self.dry_run, self._started = dry_run, started
        self._recorded = False
        self._services: list[Service] = []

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
        if not (self._services or purge or purge_remote or self.is_unfinished()):
            kept, notes = self._undeleted(retry=not self.dry_run)
            return self._result("nothing_to_do", everyone, found + kept, [], remote.notes + notes)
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
        for name in SHARED:
            store.journal.home.shared(name).note_deleted([left.path for left in purged])
        if purge_remote:
            deleted, cleared = remote.purge(found)
            purged, found = purged + deleted, [left for left in found if left not in cleared]
        kept, notes = self._undeleted()
        result = self._result(status, everyone, found + kept, purged, remote.notes + notes)
        result.receipts = self._close(names, found + kept, purged)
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

    def _drop_drafts(self, resumable_by: int | None = None) -> None:
        for model in list(self.store.records.unended.values()):
            is_resumable = PROGRESS in model.files and model.request == resumable_by
            if model.state == "draft" and not is_resumable:
                self.store.recording.drop(model)

    def _serve(self, service: Service, model: Model | None, *, published: bool) -> None:
        self.record()
        store, requests = self.store, self.requests()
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
            del facts["best_checkpoint"], facts["seconds_left"]
            first, *others = (request.id for request in requests)
            also = {"also": others} if others else {}
            self.store.journal.append("request.served", request=first, **also, service=facts)

    def _close(
        self, names: set[str], found: list[Leftover], purged: list[Leftover]
    ) -> dict[int, Path]:
        store, own = self.store, [request for request in self.requests() if request.pending]
        if purged and not own:
            own = self.requests()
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

    def _result(
        self,
        status: Status,
        services: list[Service],
        found: list[Leftover],
        purged: list[Leftover],
        notes: list[str],
    ) -> UnlearnResult:
        result = summarise(self, status, services, found, purged, notes)
        result.seconds = time.perf_counter() - self._started
        left = [s.seconds_left for s in services if s.seconds_left is not None]
        if status == "planned" and len(left) == len(services) > 0:
            result.estimated_seconds = result.seconds + sum(left)
        return result

    def _undeleted(self, *, retry: bool = False) -> tuple[list[Leftover], list[str]]:
        """The files that the store gave up and may still have, and the notes on deleted files."""
        home = self.store.journal.home
        urls = home.undeleted()
        if urls and retry:
            self.store.journal.collect_garbage()
            urls = home.undeleted()
        return [Leftover(url, None) for url in urls], home.notes(urls)
