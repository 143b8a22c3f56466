"""An approximate request on a model whose training a callback recorded."""

from functools import cached_property

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import learner_of
from lightning_unlearn._learners.record_checks import note_unchecked_validation
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    read_weights,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods._approximate.selection import Selection, Share
from lightning_unlearn.methods._approximate.update import ApproximateUpdate
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.store import Model
from lightning_unlearn.store.numbers import NO_NUMBERS
from lightning_unlearn.store.roles import WEIGHTS, member_role


class TrackedUpdate(ApproximateUpdate):
    def __init__(self, job: Job, method: GuidedMethod) -> None:
        super().__init__(job, method)
        if job.record.weights is None:
            raise UnlearnError(
                f"The fit of {job.record.label!r} did not finish, so the store has no weights to "
                "change. Finish the fit, or retire the model."
            )
        self._learner = learner_of(job.record)
        if not self._learner.members(job.record):
            raise UnlearnError(
                f"{job.record.label!r} is solved in closed form, so {self.service.method!r} has "
                "nothing to train. Leave method= out: the exact one is also the fastest."
            )
        self._selection = Selection(job, needs_retain=method.needs_retain)
        self.service.samples_full = job.visits

    @cached_property
    def shares(self) -> list[Share]:
        note_unchecked_validation(self.job)
        return self._selection.shares()

    def samples_to_forget(self) -> int:
        return len(self._selection.targets)

    def weights_for(self, share: Share) -> State:
        job = self.job
        role = WEIGHTS if share.shard is None else member_role(share.shard)
        state = read_weights(job.store, job.record, self._start, role)
        check_architecture(job.module, state, job.record.label)
        return state

    def draft(self, request: int, states: dict[int | None, State]) -> Model:
        job, old, store = self.job, self.job.record, self.job.store
        with store.journal.transaction():
            draft = store.recording.begin_treated(old, request, self._selection.targets)
            for share in self.shares:
                self._record_exposure(draft, share)
        self.service.weights_after = self._learner.save_members(job, draft, states, self._start)
        return draft

    @cached_property
    def _start(self) -> Start:
        return Start.of(self.job.store, self.job.record)

    def _record_exposure(self, draft: Model, share: Share) -> None:
        """Samples that reach the weights only through this request must be traceable too."""
        trained = NO_NUMBERS if share.newly_trained is None else share.newly_trained
        steering = NO_NUMBERS if share.steering is None else share.steering
        if not (len(trained) or len(steering)):
            return
        recording = self.job.store.recording
        run = recording.begin_run(draft, members=trained, val_members=steering, shard=share.shard)
        if len(trained):
            recording.add_visits(run, "train", 0, [trained])
        if len(steering):
            recording.add_visits(run, "validate", 0, [steering])
            recording.mark_steered(run)
        recording.finish_run(run)
