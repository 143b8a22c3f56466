"""Running an approximate method on a tracked model, an ensemble, or an untracked model."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.placement import Placement
from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import copied, put_weights, state_of
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.methods._approximate.context import Context, Outcome
from lightning_unlearn.methods._approximate.pretrained import (
    check_adapters,
    merge_adapters,
    require_clean_base,
)
from lightning_unlearn.methods._approximate.progress import reporting, summarise
from lightning_unlearn.methods._approximate.requested_rows import RequestedRows
from lightning_unlearn.methods._approximate.selection import Share
from lightning_unlearn.methods._approximate.suitability import require_suitable
from lightning_unlearn.methods._approximate.team import Team
from lightning_unlearn.methods._update import MethodUpdate
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.requests import LifeCycle
from lightning_unlearn.store import Model

T = TypeVar("T")


class ApproximateUpdate(MethodUpdate):
    """Runs the method on the job's module once for each share, and stores the results together."""

    method: GuidedMethod

    def __init__(self, job: Job, method: GuidedMethod) -> None:
        super().__init__(job, method)
        self._requested = RequestedRows(job.store)
        if job.task is not None and not isinstance(job.task, Task):
            raise UnlearnError(
                f"task= is a {type(job.task).__name__}, which is not a task. Pass an object with "
                "loss(model, batch) and predict(model, batch)."
            )

    @property
    @abstractmethod
    def shares(self) -> list[Share]: ...

    @abstractmethod
    def weights_for(self, share: Share) -> State | None:
        """What to start from. None for the module's own weights."""

    @abstractmethod
    def draft(self, request: int, states: dict[int | None, State]) -> Model:
        """Store the new weights, by shard."""

    def on_its_ranks(self, action: Callable[[], T]) -> T:
        """The method takes few steps, and runs on the first rank while the others wait."""
        ranks = ranks_of(self.job.store)
        return ranks.lead(ranks.alone()(action))

    def is_needed(self, cycle: LifeCycle) -> bool:
        job = self.job
        if cycle.names_rows or cycle.batch:
            return job.model is None or super().is_needed(cycle)
        # Without ids, a call is the same request as an earlier one if it has the same rows.
        cycle.request = self._requested.request_for(self._forget_digests)
        return not (cycle.request and self._requested.has_served(cycle.request, job.model))

    def check(self) -> None:
        job, service = self.job, self.service
        if job.all_ranks and not self.method.divides_rows:
            job.findings.refuse(
                f"{service.method!r} cannot divide its work among ranks. Leave all_ranks out, or "
                "use a method that steps on a loss, such as 'neggrad_plus' or 'shrink_repair'."
            )
        with job.findings.collecting():
            check_adapters(job, adds_lora=bool(getattr(self.method, "lora_rank", None)))
            if self.method.trusts_base:
                require_clean_base(job)
            for share, context in self._contexts:
                with self._in_place(share), context.attempt(0, changes=()):
                    require_suitable(self.method, context)
                    service.samples_retrained += self.method.most_samples(context)
            service.shards = [share.shard for share in self.shares if share.shard is not None]
            rows = sum(context.forget.size() for _, context in self._contexts)
            if rows < (named := self.samples_to_forget()):
                job.findings.refuse(
                    f"forget= holds {counted(rows, 'row')}, but the request erases {named:,}. Pass "
                    "every one of them."
                )

    def samples_to_forget(self) -> int:
        return 0

    def run(self, request: int) -> Model | None:
        ranks, execute = ranks_of(self.job.store), partial(self.execute, request)
        if not self._is_shared:
            return self.on_its_ranks(execute)
        # Whatever fails here fails before any rank waits for another's gradient.
        ranks.each(ranks.alone()(lambda: self._contexts))
        draft = ranks.each(ranks.alone()(execute if ranks.is_first else self._help))
        self.service.details["ranks"] = ranks.size
        return ranks.lead(lambda: draft)

    @property
    def _is_shared(self) -> bool:
        return self.job.all_ranks and ranks_of(self.job.store).size > 1

    def _help(self) -> None:
        """On another rank than the first, which records, reports and keeps the weights."""
        for share, context in self._contexts:
            with self._in_place(share, copy=True):
                if not self._run_method(context).met:
                    break

    def _run_method(self, context: Context) -> Outcome:
        with Team(context, self.method.seed).working() if self._is_shared else nullcontext():
            return self.method.run(context)

    def execute(self, request: int) -> Model | None:
        job, service = self.job, self.service
        self._requested.record(request, self._forget_digests)
        outcomes: dict[int | None, Outcome] = {}
        states: dict[int | None, State] = {}
        for share, context in self._contexts:
            shown = reporting(job.trainer, context, service.method, share.shard)
            # The module gets the new weights only when they are published.
            with self._in_place(share, copy=True), shown:
                outcomes[share.shard] = self._run_method(context)
                merge_adapters(job, context)
                if not outcomes[share.shard].met:
                    break
                states[share.shard] = copied(state_of(job.module))
        summarise(service, outcomes)
        if service.target_missed:
            service.shards = []
            return None
        return self.draft(request, states)

    def adopt(self, model: Model) -> nn.Module:
        job = self.job
        if job.given.train is None and job.given.datamodule is None:
            # Held-out data for this request alone must not become a later retrain's validation.
            job.sources = job.tracker.sources
        return super().adopt(model)

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self.job.trainer, self.job.module, self.job.sources.datamodule)

    @cached_property
    def _contexts(self) -> list[tuple[Share, Context]]:
        with isolated(self.job.sources):
            return [(share, self._context(share)) for share in self.shares]

    @cached_property
    def _forget_digests(self) -> set[bytes]:
        return {row for _, context in self._contexts for row in context.forget_digests}

    def _context(self, share: Share) -> Context:
        context = Context(
            self.job.module,
            share.forget,
            share.retain,
            share.held_out,
            task=self.job.task,
            place=self._placement.place,
            precision=self._placement.precision,
            batch_size=self.method.batch_size,
            retains_all=share.retains_all,
        )
        with isolated(share.forget, share.retain, share.held_out):
            context.keep_apart(checked=share.by_lineage, erased=self._requested.were_erased)
        return context

    @contextmanager
    def _in_place(self, share: Share, *, copy: bool = False) -> Iterator[None]:
        """The module with a share's weights, on the Trainer's device; then as it was."""
        module: nn.Module = self.job.module
        start = self.weights_for(share)
        before: dict[str, Any] = state_of(module)
        before = copied(before) if copy or start is not None else before
        try:
            if start is not None:
                put_weights(module, start)
            with isolated(share.forget, share.retain, share.held_out), self._placement.active():
                yield
        finally:
            put_weights(module, before)
