"""What a method is."""

from dataclasses import dataclass
from typing import Any, ClassVar

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import learner_of
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Guarantee


@dataclass
class Method:
    """A way to unlearn. Its fields are its settings, and go into the receipt."""

    name: ClassVar[str] = ""
    guarantee: ClassVar[Guarantee] = "approximate"

    def run(self, context: Any) -> Any:
        """Change ``context.model`` so that it forgets ``context.forget``."""
        raise UnlearnError(f"{type(self).__name__} defines no run(context). Add that method.")

    def identity(self) -> tuple[str, dict[str, Any]]:
        """The name and the settings for the receipt."""
        return self.name or type(self).__name__, plain(self)


class ExactMethod(Method):
    """Removes samples by training again without them. The model's learner knows how."""

    guarantee = "exact"

    def redo(self, job: Job) -> Redo:
        return learner_of(job.record).redo(job, afresh=False, everything=False)

    def run(self, context: Any) -> Any:
        """Train. The context of an exact method is the library's own."""
        return context.train()
