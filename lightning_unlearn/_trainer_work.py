"""The work that ``trainer.unlearn`` hands to the driver, on each of the Trainer's ranks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from lightning.pytorch import Trainer
from torch import nn

from lightning_unlearn._learners.bound_module import as_template, bound_ensemble
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import LoadOptions, learner_of
from lightning_unlearn._learners.record_checks import check_subjects, note_unchecked_validation
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.checkpoints import CheckpointWatch
from lightning_unlearn._lightning.packages import require_whole_weights
from lightning_unlearn._lightning.request_loggers import request_loggers
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods import Method, resolve_method
from lightning_unlearn.methods._approximate.pretrained import note_pretrained_base, source_files
from lightning_unlearn.methods._update import MethodUpdate
from lightning_unlearn.methods._update_choice import update_for
from lightning_unlearn.methods.base import ExactMethod
from lightning_unlearn.requests import LifeCycle, ModelUpdate, Work
from lightning_unlearn.store import Erased, Leftover, Model, Store


class TrainerWork(Work):
    """One method on the model that a Trainer's callback names.

    Args:
        new_job: Makes the job from the recorded model, what this request erases, and all that is.

    Attributes:
        current: Afterwards, what answers with the model's current weights, if anything does.
    """

    def __init__(
        self,
        tracker: Tracker,
        new_job: Callable[[Model | None, Erased, Erased], Job],
        method: Method | None,
        *,
        dry_run: bool,
    ) -> None:
        self._tracker, self._new_job, self._method = tracker, new_job, method
        self._dry_run = dry_run
        self.current: nn.Module | None = None

    @contextmanager
    def planned(self, cycle: LifeCycle) -> Iterator[Sequence[ModelUpdate]]:
        ranks = ranks_of(cycle.store)
        model = ranks.lead(partial(cycle.store.lineage.find, self._tracker.name))
        job = self._new_job(model, cycle.own, ranks.lead(lambda: cycle.erased))
        if not (cycle.names_rows or cycle.batch or job.forget is not None):
            raise UnlearnError("The request names nothing to erase. Pass ids or subjects=.")
        method = self._method or resolve_method(learner_of(job.record).default_method)
        if isinstance(method, ExactMethod):
            learner_of(job.record).check_strategy(job.trainer)
        else:
            require_whole_weights(job.trainer, "An approximate method")
        with as_template(job.given_module) as job.ensemble:
            if ranks.together and job.given_module is not None:
                # A module's setup may wait for the other ranks.
                job.module  # noqa: B018
            self._update = update = update_for(job, method)
            earlier = _earlier_fits(job, method)
            update.needed = update.on_its_ranks(partial(_check, cycle, update))
            number = cycle.request.id if cycle.request else len(cycle.store.records.requests) + 1
            trains = update.needed and not self._dry_run
            with request_loggers(job.trainer, f"request-{number}") if trains else nullcontext():
                yield [*earlier, update]
                if not self._dry_run:
                    self.current = _adopt(update)
        if self._dry_run:
            self.current = _if_current(job)

    @property
    def copies(self) -> list[str]:
        return self._update.copies

    def leftovers(self, cycle: LifeCycle) -> Sequence[Leftover]:
        return source_files(self._update.job, self._update.service)


def adopt_from_store(trainer: Trainer, tracker: Tracker, module: nn.Module) -> nn.Module | None:
    """Give ``module`` the weights that spawned ranks have published, if they have."""
    store = tracker.open(trainer)
    model = store.lineage.find(tracker.name)
    if model is None or model.weights is None:
        return None
    _watch_checkpoints(trainer, store, model)
    with as_template(module):
        module.configure_model()  # type: ignore[operator]
        return learner_of(model).load(store, model, module, LoadOptions.of(tracker))


def _earlier_fits(job: Job, method: Method) -> list[MethodUpdate]:
    """The model's own fits that it was started from, as far as they have to be trained again."""
    if job.model is None or job.tracker.recipe or not isinstance(method, ExactMethod):
        return []
    if not learner_of(job.model).redoes_earlier_fits or method.redo(job).afresh:
        return []
    updates = []
    for model in job.store.lineage.earlier_fits(job.model):
        if job.rebuilt_first or len(job.store.lineage.held(model, job.erased, "exact")):
            updates.append(update := update_for(job.for_earlier_fit(model), method))
            try:
                update.on_its_ranks(update.check)
            except UnlearnError as error:
                raise UnlearnError(
                    f"{job.record.label!r} started from its earlier fit {model.label!r}, which has "
                    f"to be trained again first. {error} You can also unlearn that parent first, "
                    f"with name={model.label!r} and its own Trainer and data."
                ) from error
            job.rebuilt_first = [*job.rebuilt_first, model.id]
    return updates


def _check(cycle: LifeCycle, update: MethodUpdate) -> bool:
    """Whether there is work to do."""
    job = update.job
    if len(cycle.own.subject_tokens):
        check_subjects(job)
    if needed := update.is_needed(cycle):
        update.check()
    elif job.model:
        note_unchecked_validation(job)
    note_pretrained_base(job)
    job.findings.settle()
    return needed


def _adopt(update: MethodUpdate) -> nn.Module | None:
    """Leave the module and the Trainer with the current weights, ready for the next call."""
    job = update.job
    model = job.store.lineage.find(update.service.name)
    if job.given_module is None or model is None or model.weights is None:
        return job.given_module if model is None else None
    current = ranks_of(job.store).each(partial(update.adopt, model))
    job.tracker.module, job.tracker.sources = job.module, job.sources
    _watch_checkpoints(job.trainer, job.store, model)
    if update.needed and (saved := learner_of(model).after_request(job, model)):
        update.service.best_checkpoint = saved
    return current


def _watch_checkpoints(trainer: Trainer, store: Store, model: Model) -> None:
    CheckpointWatch.on(trainer, store, sharded=not learner_of(model).checkpoints_hold_model)


def _if_current(job: Job) -> nn.Module | None:
    """A dry run loads nothing, so it returns the module only if that already is the model."""
    module: nn.Module | None = job.given_module
    if module is None or job.model is None:
        return module
    is_current = weights_hash(state_of(module)) == job.model.weights
    return bound_ensemble(module) or module if is_current else None
