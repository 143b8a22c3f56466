"""Which update runs a method on a job's model."""

from lightning_unlearn._learners.job import Job
from lightning_unlearn.methods import Method
from lightning_unlearn.methods._approximate.tracked import TrackedUpdate
from lightning_unlearn.methods._approximate.untracked import UNTRACKED, UntrackedUpdate
from lightning_unlearn.methods._exact import ExactUpdate
from lightning_unlearn.methods._update import MethodUpdate
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.methods.base import ExactMethod


def update_for(job: Job, method: Method) -> MethodUpdate:
    if isinstance(method, ExactMethod):
        return ExactUpdate(job, method)
    assert isinstance(method, GuidedMethod)
    is_tracked = job.model is not None and job.model.kind != UNTRACKED
    return (TrackedUpdate if is_tracked else UntrackedUpdate)(job, method)
