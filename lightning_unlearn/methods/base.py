"""What a method is, and the work that it does for one request."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests import LifeCycle, Service
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.sisa.loading import load_version
from lightning_unlearn.store import Guarantee, Model
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.pristine import drop_trained_state


@dataclass
class Method:
    """A way to unlearn. Its fields are its settings, and go into the receipt."""

    name: ClassVar[str] = ""
    guarantee: ClassVar[Guarantee] = "approximate"

    def run(self, context: Any) -> Any:
        """Change ``context.model`` so that it forgets ``context.forget``."""
        raise UnlearnError(f"{type(self).__name__} defines no run(context). Add that method.")

    def prepare(self, job: Job) -> "Work":
        """The work for one request. By default, ``run`` under the guard and the rollback."""
        # Imported late, since the approximate methods are themselves built on this class.
        from lightning_unlearn.methods.own import OwnMethod

        return OwnMethod.around(self).prepare(job)


class Work(ABC):
    """One method on one model. The loop records, publishes and cleans up around it.

    The job's module is unbound from any ensemble throughout.
    """

    def __init__(self, job: Job, method: Method) -> None:
        self.job, self.method = job, method
        self.service = Service(
            name=job.model.label if job.model else job.tracking.name,
            method=method.name or type(method).__name__,
            guarantee=method.guarantee,
            settings=plain(method),
            weights_before=job.model.weights if job.model else None,
            weights_after=job.model.weights if job.model else None,
            notes=job.findings.notes,
        )

    def is_needed(self, cycle: LifeCycle) -> bool:
        return cycle.needs(self.job.record, self.method.guarantee)

    @abstractmethod
    def check(self) -> None:
        """Add to ``job.findings``, and put the estimated cost into ``service``. Changes nothing."""

    @abstractmethod
    def execute(self, request: int) -> Model | None:
        """Build a draft and complete ``service``. None means that there is nothing to publish."""

    def adopt(self, model: Model) -> nn.Module:
        """Give the user's module and Trainer the weights of the published ``model``."""
        job = self.job
        drop_trained_state(job.trainer)
        aggregate = job.tracking.sharding.aggregate if job.tracking.sharding else None
        return load_version(job.store, model, job.module, aggregate, job.tracking.model_factory)


class ExactMethod(Method):
    """Removes samples by training again without them. Its context is its own ``Work``."""

    guarantee = "exact"

    def run(self, context: Any) -> Model | None:
        draft: Model | None = context.train()
        return draft
