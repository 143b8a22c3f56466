"""SISA (Bourtoule et al., arXiv 1912.03817)."""

from dataclasses import dataclass

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods.base import ExactMethod, Work
from lightning_unlearn.methods.exact import ShardWork
from lightning_unlearn.training.job import Job


@dataclass
class SISA(ExactMethod):
    """Retrains each shard that held a sample once, from the checkpoint before its first slice."""

    name = "sisa"

    def prepare(self, job: Job) -> Work:
        if job.record.kind != "sisa":
            raise UnlearnError(
                f"method='sisa' cannot serve {job.record.label!r}, which was not trained in "
                "shards. Use method='retrain', and fit with SISACallback for cheap requests."
            )
        return ShardWork(job, self, afresh=False, every_shard=False)
