"""What retraining a plain fit and retraining shards share: the start."""

from abc import abstractmethod
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods.base import Method, Work
from lightning_unlearn.store import Model
from lightning_unlearn.training.guard import refuse_tainted, sources_of
from lightning_unlearn.training.inheritance import Heritage, describe_inheritance
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.preflight import check_ids, note_limits
from lightning_unlearn.training.stored_weights import Start, copied, state_of


class ExactWork(Work):
    """``afresh`` starts from the given module, in place of the recorded start."""

    kinds: tuple[str, ...] = ("fit", "sisa")
    start: Start
    parents: list[int]
    inherited: dict[str, Any]
    request: int

    def __init__(self, job: Job, method: Method, *, afresh: bool) -> None:
        super().__init__(job, method)
        self.afresh = afresh
        self.start_changed = afresh
        if job.forget is not None or job.retain is not None:
            raise UnlearnError(
                f"forget= and retain= serve approximate methods, and {self.service.method!r} is "
                "exact. Pass ids and the training data, or name a method such as 'orthograd'."
            )
        if job.record.kind not in self.kinds:
            raise UnlearnError(
                f"{job.record.label!r} cannot be retrained here: no Trainer with our callback "
                "recorded its training. Use an approximate method, or fit it with the callback."
            )

    def choose_start(self) -> None:
        job = self.job
        if not self.afresh:
            heritage = Heritage(job.store, job.record, job.erased, job.findings)
            self.start, self.parents, self.inherited = (
                heritage.start,
                heritage.parents,
                heritage.inherited,
            )
            self.start_changed = heritage.renewed
            return
        self.start = Start(copied(state_of(job.module)))
        sources = sources_of(job.store, self.start.state)
        self.inherited = describe_inheritance(self.start.state, sources)
        self.parents = sorted({source.model for source in sources.values()})
        with job.findings.collecting():
            refuse_tainted(job.store, self.parents, "The given weights", job.erased, exact=True)
        with job.findings.collecting():
            check_ids(job, compare_rows=job.census.catalogue.positional)
            job.census.require_rows(job.erased)

    def settle(self) -> None:
        """Raise all that the checks found, or else note the limits of the result."""
        findings = self.job.findings
        if not findings.refusals:
            note_limits(self.job, afresh=self.afresh)
        findings.settle()

    def execute(self, request: int) -> Model | None:
        self.request = request
        draft: Model | None = self.method.run(self)
        return draft

    @abstractmethod
    def train(self) -> Model:
        """Build the draft."""
