"""Running a recorded plain fit again, from its starting weights and random state."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._data.struck_rows import following_record, has_own_order
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.plain.fit import RecordedFit
from lightning_unlearn._learners.plain.requested_fit import RequestedFit
from lightning_unlearn._learners.plain.rewind import Rewind
from lightning_unlearn._learners.plain.segments import Segment, Striking, segments_of
from lightning_unlearn._learners.todays_data import allow_missing, recorded_rows
from lightning_unlearn._lightning.children import Children
from lightning_unlearn._lightning.clock import CLOCK_STOP
from lightning_unlearn._lightning.handover import HandoverTaker, take_over
from lightning_unlearn._lightning.internals import before_optimizers
from lightning_unlearn._lightning.loader_interceptor import Alter, LoaderInterceptor
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.pre_fit_state import restore_module, snapshot_module
from lightning_unlearn._lightning.result_modes import modes_as_for_a_fit
from lightning_unlearn._lightning.settings import describe_loaders
from lightning_unlearn._lightning.split_fits import as_it_is_split
from lightning_unlearn._runtime.randomness import (
    isolated,
)
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.module_state import describe_modes, set_modes
from lightning_unlearn._weights.split.modules import is_split
from lightning_unlearn._weights.split.tensors import unsplit_part
from lightning_unlearn._weights.stored import (
    Start,
    copied,
    first_ranks_copy,
    put_weights,
    state_of,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import Numbers


@dataclass
class Trained:
    """The outcome of training that was not recorded."""

    state: State
    batches: list[Numbers]


@dataclass
class SegmentFit:
    """One segment as it is to be run again.

    Attributes:
        keeps_settings: It runs with its own recorded settings, and not the given Trainer's.
    """

    segment: Segment
    data: FitData
    modes: dict[str, Any]
    random: dict[str, Any] | int
    keeps_settings: bool


def plan_fits(job: Job, segments: list[Segment]) -> list[SegmentFit]:
    """The last segment has the job's data. Each other one's rows are found in the given data."""
    fits = []
    for segment in segments:
        is_last, data = segment is segments[-1], job.fit_data
        if not is_last:
            found = recorded_rows(job, [segment.run], changed_batching(job, segment))
            whose = f"segment {job.trained_runs.index(segment.run) + 1} of {len(job.trained_runs)}"
            allow_missing(job, len(found.missing), found.expected, whose)
            data = found.data
        keeps_settings = job.keeps_settings or not is_last
        modes = segment.settings["module"]
        fits.append(SegmentFit(segment, data, modes, segment.random(job), keeps_settings))
    return fits


def changed_batching(job: Job, segment: Segment) -> dict[str, Any] | None:
    given = describe_loaders(job.given_data, sharded=False)["shaping"]
    return None if segment.batching.items() <= given.items() else segment.batching


def retrain(
    job: Job, fits: list[SegmentFit], start: Start | None, first: RequestedFit
) -> RecordedFit:
    """Train the user's module in place, as a draft. ``first`` describes the first of ``fits``."""
    parent, requested = job.trainer, first
    display = [bar] if (bar := parent.progress_bar_callback) else []
    with _rolled_back(job, only_on_failure=True), _lone_row_explained():
        for fit, following in zip_longest(fits, fits[1:]):
            run = _SegmentRun(job, fit, following, start, f"request-{first.request}")
            requested = replace(
                requested,
                on_loader=run.rewind.on_loader,
                segment=fit.segment,
                keeps_settings=fit.keeps_settings,
                arranged=run.arranged,
                striking=_striking(job, fit.data),
            )
            recorded = RecordedFit(job.tracker, job.store, requested)
            child = run.build([recorded, *display])
            requested.checkpoint = run.prepare(child, requested.state)
            state = run.fit(child, requested.checkpoint)
            if recorded.weights is None:
                raise UnlearnError(
                    "The retraining ran no batch, so nothing was published. Check the Trainer's "
                    "limits, and that the remaining rows fill a batch where drop_last is set."
                )
            if following and state and (handover := following.segment.handover):
                following.segment.handover = handover.as_taken(state)
            requested = replace(requested, draft=recorded.model, state=state)
    if splits_weights(parent):
        # Running statistics differ among the ranks, and the first one's are published.
        unsplit = unsplit_part(state_of(job.module))
        put_weights(job.module, first_ranks_copy(ranks_of(job.store), unsplit))
    # From here on the user's Trainer saves and carries on the retrained state.
    parent.optimizers = child.optimizers
    parent.strategy.lr_scheduler_configs = child.lr_scheduler_configs
    parent.precision_plugin.load_state_dict(child.precision_plugin.state_dict())
    return recorded


def _striking(job: Job, data: FitData) -> Striking | None:
    """Where the loader surely holds erased rows, no twin's draws are there to be matched."""
    if ranks_of(job.store).size > 1 or not has_own_order(data):
        return None
    [loader] = data.train
    if is_stream(loader):
        return Striking(draws_apart=job.has_old_data)
    return None if data.kept(loader, job.erased).all() else Striking(draws_apart=True)


def train_unrecorded(
    job: Job,
    erased: Erased,
    *,
    seed: int | None = None,
    start: Start | None = None,
    by_record: bool = False,
) -> list[Trained]:
    """Train each segment again without ``erased``, leaving no trace in the store or the module.

    Args:
        seed: For shuffles, augmentation and dropout, in place of the recorded random state.
        start: In place of the recorded starting weights.
        by_record: Where rows were struck from a loader, follow the recorded batches.
    """
    store, ranks, start = job.store, ranks_of(job.store), start or Start.of(job.store, job.record)
    fits, state = plan_fits(job, segments_of(job)), None
    trained: list[Trained] = []
    with modes_as_for_a_fit(job.module), _rolled_back(job, only_on_failure=False):
        for fit, following in zip_longest(fits, fits[1:]):
            fit.random = (
                fit.random if seed is None else seed + ranks.rank + len(trained) * ranks.size
            )
            run = _SegmentRun(job, fit, following, start, None)
            with run.children.borrowing_callbacks():
                child = run.build([])
                interceptor = LoaderInterceptor(
                    store,
                    job.tracker.id_columns,
                    lambda _: erased,
                    run.rewind.on_loader,
                    run.arranged,
                    _as_struck(job, fit, child, by_record=by_record) if seed is None else None,
                )
                with interceptor.attached(child), interceptor.watching_reads(child):
                    state = run.fit(child, run.prepare(child, state))
            weights = first_ranks_copy(ranks, state_of(job.module))
            trained.append(Trained(weights, interceptor.log.training_batches(store)))
    return trained


def _as_struck(job: Job, fit: SegmentFit, child: Trainer, *, by_record: bool) -> Alter | None:
    striking = fit.segment.striking
    if striking is None or not has_own_order(fit.data):
        return None
    if not by_record:
        return striking.alter
    epochs = defaultdict(list)
    for epoch, batch in job.store.lineage.batches(fit.segment.run):
        epochs[epoch].append(batch)
    return lambda loader: following_record(
        loader, fit.data, job.erased, lambda: epochs[child.current_epoch], striking.length
    )


class _SegmentRun:
    """One segment in a child Trainer, which ends with what the ``following`` one takes over."""

    def __init__(
        self,
        job: Job,
        fit: SegmentFit,
        following: SegmentFit | None,
        start: Start | None,
        label: str | None,
    ) -> None:
        self._job, self._fit, ranks = job, fit, ranks_of(job.store)
        self._handover = following and following.segment.handover
        stop = None if following else job.record.recipe.get(CLOCK_STOP)
        together = ranks.size > 1 or splits_weights(job.trainer)
        self.children = Children(job.trainer, label, ranks, together=together, clock_stop=stop)
        self.rewind = Rewind(job, None if fit.segment.handover else start, fit.modes, fit.random)
        self.arranged = fit.data if fit.data.is_arranged else None

    def build(self, callbacks: list[Any]) -> Trainer:
        flags = self._fit.segment.flags if self._fit.keeps_settings else {}
        if self._handover and self._handover.interrupted:
            flags |= {"min_epochs": 0, "min_steps": None}
        place = self._job.record.recipe["place"]
        child: Trainer = self.children.build([self.rewind, *callbacks], place=place, **flags)
        return child

    def prepare(self, child: Trainer, state: dict[str, Any] | None) -> dict[str, Any] | None:
        """Returns the checkpoint to resume from."""
        handover = self._fit.segment.handover
        self.rewind.prepare(keeps_attributes=bool(handover and handover.same_module))
        return None if state is None else take_over(child, self._job.module, state)

    def fit(self, child: Trainer, checkpoint: dict[str, Any] | None) -> dict[str, Any] | None:
        job, taker = self._job, self._handover and HandoverTaker(self._handover)
        vars(child)["callbacks"].extend([taker] if taker else [])
        with (
            before_optimizers(child, self.rewind.before_optimizers),
            as_it_is_split(child, job.module, checkpoint),
        ):
            self.children.fit(child, job.module, job.sources, checkpoint)
        state = taker.state_after(child, job.module) if taker else None
        is_checkpoint = self._handover and self._handover.moment != "trainer"
        if state and is_checkpoint and splits_weights(child):
            state["state_dict"] |= _as_one_checkpoint_has(job, unsplit_part(state["state_dict"]))
        return state


def _as_one_checkpoint_has(job: Job, unsplit: State) -> State:
    ranks = ranks_of(job.store)
    if len(set(ranks.gather(weights_hash(unsplit)))) > 1:
        job.findings.warn(
            "The samples are removed, but the bits may not equal a fresh run's: buffers differ "
            "among the ranks. The retraining resumes from the first rank's, and a sharded "
            "checkpoint may keep another's."
        )
    return first_ranks_copy(ranks, unsplit)


@contextmanager
def _lone_row_explained() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Expected more than 1 value per channel"):
            raise
        raise UnlearnError(
            "The remaining rows leave a batch of one, on which BatchNorm cannot train, so the "
            "request stays pending. Repeat it with a loader that has drop_last=True, and "
            "waive=['settings']."
        ) from error


@contextmanager
def _rolled_back(job: Job, *, only_on_failure: bool) -> Iterator[None]:
    module, trainer = job.module, job.trainer
    state, modes = copied(state_of(module)), describe_modes(module)
    attributes, device, failed = snapshot_module(trainer, module), module.device, True
    try:
        with isolated():
            yield
        failed = False
    finally:
        if failed or not only_on_failure:
            restore_module(trainer, module, attributes)
            put_weights(module, state)
            set_modes(module, modes)
        for name, part in module.named_modules():
            part.training = name not in modes["eval"]
        module.trainer = trainer
        if not is_split(module):
            module.to(device)
