"""Training again from the start."""

from dataclasses import dataclass
from typing import Literal

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods.base import ExactMethod, Work
from lightning_unlearn.methods.exact import FitWork, ShardWork
from lightning_unlearn.training.job import Job


@dataclass
class Retrain(ExactMethod):
    """Repeats the whole recorded fit on the remaining data; after SISA, that is every shard.

    Attributes:
        start: ``"recorded"`` takes the recorded starting weights and random state. ``"given"``
            takes the module, Trainer and data as they are now, which is the mend when the
            recorded start itself came from the data.
    """

    name = "retrain"

    start: Literal["recorded", "given"] = "recorded"

    def __post_init__(self) -> None:
        if self.start not in ("recorded", "given"):
            raise UnlearnError(f"start={self.start!r} is not an option. Use 'recorded' or 'given'.")

    def prepare(self, job: Job) -> Work:
        afresh = self.start == "given"
        if job.record.kind == "sisa":
            return ShardWork(job, self, afresh=afresh, every_shard=True)
        return FitWork(job, self, afresh=afresh)
