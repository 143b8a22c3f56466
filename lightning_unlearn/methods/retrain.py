"""Training again from the start."""

from dataclasses import dataclass
from typing import Literal

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import learner_of
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods.base import ExactMethod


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

    def redo(self, job: Job) -> Redo:
        return learner_of(job.record).redo(job, afresh=self.start == "given", everything=True)
