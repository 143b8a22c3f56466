"""SISA (Bourtoule et al., arXiv 1912.03817)."""

from dataclasses import dataclass

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import learner_of
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods.base import ExactMethod


@dataclass
class SISA(ExactMethod):
    """Retrains each shard that held a sample once, from the checkpoint before its first slice."""

    name = "sisa"

    def redo(self, job: Job) -> Redo:
        if learner_of(job.record).default_method != self.name:
            raise UnlearnError(
                f"method='sisa' cannot serve {job.record.label!r}, which was not trained in "
                "shards. Use method='retrain', and fit with SISACallback for cheap requests."
            )
        return super().redo(job)
