"""One method on one of a Trainer's models, as the driver sees it."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TypeVar

from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import LoadOptions, learner_of
from lightning_unlearn._lightning.pre_fit_state import drop_trained_state
from lightning_unlearn.methods.base import Method
from lightning_unlearn.requests import LifeCycle, ModelUpdate, Service
from lightning_unlearn.store import Model

T = TypeVar("T")


class MethodUpdate(ModelUpdate):
    """The job's module is unbound from any ensemble throughout."""

    def __init__(self, job: Job, method: Method) -> None:
        self.job, self.method, self.model = job, method, job.model
        self.copies: list[str] = []
        name, settings = method.identity()
        weights = job.model.weights if job.model else None
        self.service = Service(
            job.model.label if job.model else job.tracker.name,
            name,
            method.guarantee,
            settings,
            weights_before=weights,
            weights_after=weights,
            notes=job.findings.notes,
        )

    @abstractmethod
    def on_its_ranks(self, action: Callable[[], T]) -> T:
        """Run a check on each rank that the method will run on."""

    def is_needed(self, cycle: LifeCycle) -> bool:
        return cycle.needs(self.job.record, self.method.guarantee)

    @abstractmethod
    def check(self) -> None:
        """Add to ``job.findings``, and put the estimated cost into ``service``. Changes nothing."""

    def adopt(self, model: Model) -> nn.Module:
        """Give the user's module and Trainer the weights of the published ``model``."""
        job = self.job
        drop_trained_state(job.trainer)
        return learner_of(model).load(job.store, model, job.module, LoadOptions.of(job.tracker))
