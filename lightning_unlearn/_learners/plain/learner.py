"""The learner of ``LineageCallback``: one model on all rows."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial

from lightning.pytorch import Callback, LightningModule
from torch import nn

from lightning_unlearn._data.struck_rows import has_own_order
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import Builder, Chain, Learner, TrainedRun
from lightning_unlearn._learners.plain.fit import KIND, RecordedFit
from lightning_unlearn._learners.plain.redo import WholeRedo
from lightning_unlearn._learners.plain.refit import Trained, train_unrecorded
from lightning_unlearn._learners.plain.segments import segments_of
from lightning_unlearn._learners.plain.taint_warning import TaintWarning
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.module_copies import built_by, copy_of, require_copyable
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import Start, put_weights
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.numbers import pack_batches
from lightning_unlearn.store.roles import segment_role


class PlainLearner(Learner):
    kind = KIND
    redoes_earlier_fits = takes_split_weights = True

    def trains(self, tracker: Tracker, module: LightningModule) -> bool:
        return tracker.sharding is None

    def fit_hooks(self, tracker: Tracker) -> Callback:
        return RecordedFit(tracker)

    def evaluation_hooks(self, tracker: Tracker) -> Callback:
        return TaintWarning(tracker)

    def redo(self, job: Job, *, afresh: bool, everything: bool) -> Redo:
        return WholeRedo(job, afresh=afresh, everything=everything)

    @contextmanager
    def chains(self, job: Job, wanted: Collection[int]) -> Iterator[Iterable[Chain]]:
        # A segment resumes only what the replay of the one before has made, so all are run as one.
        every = cache(partial(_replayed, job))

        def train(place: int, previous: bytes | None) -> TrainedRun:
            if place in asked:
                every.cache_clear()
            asked.add(place)
            trained = every()[place]
            return TrainedRun(b"", weights_hash(trained.state), trained.batches)

        asked: set[int] = set()
        yield [[(run, partial(train, place))] for place, run in enumerate(job.trained_runs)]

    def can_replay(self, store: Store, model: Model) -> bool:
        """An interrupted fit has no final weights, and the first release kept no segments."""
        runs = store.lineage.runs(model)
        are_whole = (
            run.weights and segment_role("settings", run.id) in model.files for run in runs
        )
        return len(runs) == 1 or all(are_whole)

    def train_reference(
        self, job: Job, left_out: Erased, seed: int, start: Start, build: Builder | None
    ) -> nn.Module:
        if build is None:
            _require_copyable(job.module)
        state = train_unrecorded(job, left_out, seed=seed, start=start)[-1].state
        with isolated():
            module: nn.Module = built_by(build, job.module) if build else copy_of(job.module)
        put_weights(module, state)
        return module.eval()


def _replayed(job: Job) -> list[Trained]:
    trained = train_unrecorded(job, job.erased, by_record=job.follows_record)
    for segment, own in zip(segments_of(job), trained, strict=True):
        recorded = [batch for _, batch in job.store.lineage.batches(segment.run)]
        differs = pack_batches(recorded) != pack_batches(own.batches)
        if differs and segment.striking and not job.follows_record:
            job.follows_record = has_own_order(job.fit_data)
            return _replayed(job) if job.follows_record else trained
    return trained


def _require_copyable(module: nn.Module) -> None:
    try:
        require_copyable(module)
    except UnlearnError:
        raise UnlearnError(
            f"{type(module).__name__} cannot be copied safely. Pass start=, a function that "
            "builds the module anew."
        ) from None
