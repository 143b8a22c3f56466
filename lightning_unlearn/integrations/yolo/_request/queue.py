"""Serving all the requests that wait in a store, with one retraining of each model."""

from dataclasses import dataclass, replace

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.barred import among, barred_images, barred_tokens
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.queries import Found, Images, hashes_of
from lightning_unlearn.integrations.yolo._datasets.queued import Queued, queued_photographs
from lightning_unlearn.integrations.yolo._request.result import YOLOResult
from lightning_unlearn.integrations.yolo._request.work import YOLOWork
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.origins import ancestors
from lightning_unlearn.integrations.yolo._runs.recipes import KIND, yolo_models
from lightning_unlearn.recipe.queue_result import ModelOutcome, QueueResult
from lightning_unlearn.requests import Service, UnlearnResult
from lightning_unlearn.requests.driver import Erasure
from lightning_unlearn.requests.shared_work import READMITTED
from lightning_unlearn.store import Request


@dataclass(repr=False)
class YOLOQueueResult(QueueResult):
    """``is_unsettled`` says that a request may cover more images than are linked to it."""

    is_unsettled: bool = False

    def followed_by(self, later: QueueResult) -> "YOLOQueueResult":
        """With what the recipes of the store's other models did afterwards."""
        requests = {request.id: request for request in (*self.requests, *later.requests)}
        own = {n: cause for n, cause in self.waiting.items() if requests[n].waits}
        return replace(
            self,
            models=[*self.models, *later.models],
            requests=list(requests.values()),
            receipts=self.receipts | later.receipts,
            waiting=later.waiting | own,
            leftovers=[p for p in (*self.leftovers, *later.leftovers) if p not in later.purged],
            purged=[*self.purged, *later.purged],
            notes=[*self.notes, *later.notes],
        )


def serve_waiting(
    intake: Intake, erasure: Erasure, options: RerunOptions, unrelated: Images, retire_earlier: bool
) -> YOLOQueueResult:
    catalog = intake.catalog
    pool = catalog.pool()
    queued = queued_photographs(catalog, pool, hashes_of(catalog, pool, unrelated))
    batch = _Batch(intake, erasure, options, queued)
    batch.serve(retire_earlier)
    return batch.conclude()


class _Batch:
    """The requests that waited when the call began."""

    def __init__(
        self, intake: Intake, erasure: Erasure, options: RerunOptions, queued: Queued
    ) -> None:
        self._intake, self._erasure, self._options, self._queued = intake, erasure, options, queued
        self._store = store = intake.catalog.store
        self._numbers = [request.id for request in store.requests() if request.waits]
        mend = "Cancel it, and record it anew"
        self._causes = {number: f"{cause}\n{mend}" for number, cause in queued.unclear.items()}
        for number in self._numbers:
            if store.queue.was_readmitted(store.queue.find(number)):
                self._causes[number] = READMITTED
        is_unsettled = bool(queued.unclear or queued.copies.doubtful)
        self._result = YOLOQueueResult(erasure.dry_run, is_unsettled=is_unsettled)

    def serve(self, retire_earlier: bool) -> None:
        store, queued = self._store, self._queued
        numbers = [number for number in self._numbers if number not in self._causes]
        try:
            # Any retraining would give their requests a receipt.
            queued.copies.refuse_doubtful()
        except UnlearnError as doubt:
            self._causes |= dict.fromkeys(numbers, str(doubt))
            return
        if not self._erasure.dry_run:
            queued.record(store)
        if any(model.kind != KIND for model in store.lineage.live()):
            # The others are for the recipes of those models to answer.
            numbers = [number for number in numbers if self._images([number])]
        if retire_earlier and numbers:
            self._retire_earlier(numbers)
        if numbers and (error := self._attempt(numbers)):
            # One model that cannot be rebuilt must not hold up the requests that it has no part in.
            refused = {n: e for n in numbers if (e := self._attempt([n], only_check=True))}
            rest = [number for number in numbers if number not in refused]
            self._causes |= {number: str(cause) for number, cause in refused.items()}
            if rest and (error := self._attempt(rest) if refused else error):
                self._result.models.append(ModelOutcome("YOLO", "failed", rest, error=error))
                self._causes |= dict.fromkeys(rest, "the retraining failed")

    def conclude(self) -> YOLOQueueResult:
        result = self._result
        result.requests = [r for r in self._store.requests() if r.id in self._numbers or r.waits]
        for request in (request for request in result.requests if request.waits):
            if cause := self._cause(request):
                result.waiting[request.id] = cause.rstrip(".")
        return result

    def _cause(self, request: Request) -> str | None:
        """Why it still waits; in a dry run, why it would."""
        if request.id not in self._numbers:
            return "it arrived during this run"
        if request.id in self._causes:
            return self._causes[request.id]
        planned = {model.name for model in self._result.models} if self._result.dry_run else set()
        holders = [label for label in request.outstanding if label not in planned]
        return "; ".join(f"{label!r} still holds its images, or may" for label in holders) or (
            None if self._result.dry_run else "no recipe has served it"
        )

    def _images(self, numbers: list[int]) -> list[str]:
        """Also those that a dry run has not linked to the requests."""
        store, records = self._store, [self._store.queue.find(number) for number in numbers]
        erased = store.erasures.claims(records).erased
        images = barred_images(store, self._intake.catalog.pool(), erased)
        links = self._queued.links
        own = among(store, [source for source, _ in links], barred_tokens(store, erased))
        return list(dict.fromkeys([*images, *(links[place][1] for place in own)]))

    def _retire_earlier(self, numbers: list[int]) -> None:
        store, lineage = self._store, self._store.lineage
        erased = store.erasures.claims([store.queue.find(number) for number in numbers]).erased
        kept = (model for model in lineage.live() if model.state != "earlier")
        needed = {lineage.latest(lineage.model(n)).id for m in kept for n in ancestors(store, m)}
        for model in yolo_models(store):
            is_spare = model.state == "earlier" and model.id not in needed
            if is_spare and len(lineage.held(model, erased)):
                self._result.models.append(ModelOutcome(model.label, "retired", numbers))
                if not self._erasure.dry_run:
                    store.retire(model.label)

    def _attempt(self, numbers: list[int], *, only_check: bool = False) -> Exception | None:
        images = self._images(numbers)
        erasure = replace(self._erasure, requests=numbers)
        if erasure.dry_run and self._queued.links:
            erasure = replace(erasure, ids=images, requests=())
        erasure.dry_run |= only_check
        work = YOLOWork(self._intake, Found(owned=images), self._options)
        try:
            served = work.serve(erasure)
        except Exception as error:  # The user's trainer and callbacks can fail in any way.
            return error
        if not only_check:
            self._report(numbers, served, work.services)
        return None

    def _report(self, numbers: list[int], served: YOLOResult, services: list[Service]) -> None:
        result = self._result
        result.receipts, result.leftovers = served.receipts, served.leftovers
        result.purged = served.purged
        result.models += [_outcome(service, numbers, served) for service in services]
        own = {note for service in services for note in service.notes}
        result.notes += [note for note in served.notes if note not in own]
        result.notes += [f"Looks alike: {match.path}" for match in served.lookalikes]
        if served.version:
            result.notes.append(f"Train on {served.version.data_yaml} from now on.")


def _outcome(service: Service, numbers: list[int], served: YOLOResult) -> ModelOutcome:
    weights = served.models.get(service.name)
    own = UnlearnResult(
        served.status,
        "exact",
        method=service.method,
        samples_retrained=service.samples_retrained,
        samples_full=service.samples_full,
        seconds=served.seconds,
        weights_before=service.weights_before,
        weights_after=service.weights_after,
        metrics=service.metrics,
        notes=[*service.notes, *([f"The new weights are {weights}."] if weights else [])],
        details=service.details,
        best_checkpoint=weights,
    )
    return ModelOutcome.of(service.name, numbers, own, is_current=True)
