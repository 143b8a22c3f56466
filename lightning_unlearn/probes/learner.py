"""The learners of the probes under ``LineageCallback``: features once, and then only a head."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule
from torch import nn

from lightning_unlearn._data.loaders import loaders_in
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import Builder, Chain, TrainedRun
from lightning_unlearn._learners.plain.learner import PlainLearner
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.module_copies import built_by, copy_of
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import Start, put_weights, state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.probes.encoded_data import EncodedData
from lightning_unlearn.probes.fit import ProbeFit
from lightning_unlearn.probes.head_fit import PROBE, HeadFit, ProbeVersion
from lightning_unlearn.probes.probe import Probe
from lightning_unlearn.probes.redo import ProbeRedo
from lightning_unlearn.probes.ridge import RidgeProbe
from lightning_unlearn.probes.ridge_fit import RidgeFit
from lightning_unlearn.probes.threads import with_threads
from lightning_unlearn.probes.trained import TrainedProbe
from lightning_unlearn.probes.trained_fit import TrainedFit
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.files import scratch_folder
from lightning_unlearn.store.numbers import Numbers, within

_MOST_THREADS = 256


class TrainedProbeLearner(PlainLearner):
    takes_split_weights = False
    probe: ClassVar[type[Probe]] = TrainedProbe
    head_fit: ClassVar[type[HeadFit]] = TrainedFit
    plans_batches = True
    redoes_earlier_fits = False

    def trains(self, tracker: Tracker, module: LightningModule) -> bool:
        return super().trains(tracker, module) and isinstance(module, self.probe)

    def fit_hooks(self, tracker: Tracker) -> Callback:
        return ProbeFit(tracker, self.head_fit)

    def recorded(self, model: Model) -> bool:
        return model.recipe.get(PROBE, {}).get("head") == self.head_fit.name

    def redo(self, job: Job, *, afresh: bool, everything: bool) -> Redo:
        return ProbeRedo(job, partial(self._head, job), afresh=afresh, everything=everything)

    def can_replay(self, store: Store, model: Model) -> bool:
        return True

    @contextmanager
    def chains(self, job: Job, wanted: Collection[int]) -> Iterator[Iterable[Chain]]:
        """The rows are encoded again, since the stored features could be false."""
        start = Start.of(job.store, job.record)

        def train(run: RunRecord, previous: bytes | None) -> TrainedRun:
            only = None if run.shard is None else job.store.lineage.members(run)
            with self._unrecorded(job, job.erased, start, only=only) as version:
                [again] = version.store.lineage.runs(version.model)
                batches = [batch for _, batch in version.store.lineage.batches(again)]
                return TrainedRun(b"", str(again.weights), batches)

        yield [[(run, partial(train, run))] for run in job.trained_runs if run.id in wanted]

    def train_reference(
        self, job: Job, left_out: Erased, seed: int, start: Start, build: Builder | None
    ) -> nn.Module:
        with isolated():
            module: nn.Module = built_by(build, job.module) if build else copy_of(job.module)
        with self._unrecorded(job, left_out, start, seed=seed):
            put_weights(module, state_of(job.module))
        return module.eval()

    def _head(self, job: Job) -> HeadFit:
        if not isinstance(job.module, self.probe):
            raise UnlearnError(
                f"{job.record.label!r} is a {self.probe.__name__}, and model= is a "
                f"{type(job.module).__name__}. Pass one that is built as for the fit."
            )
        return self.head_fit(job.trainer, job.module)

    @contextmanager
    def _unrecorded(
        self,
        job: Job,
        erased: Erased,
        start: Start,
        *,
        only: Numbers | None = None,
        seed: int | None = None,
    ) -> Iterator[ProbeVersion]:
        """Fit into a scratch store. With a ``seed`` it is no check, and features are reused."""
        head, record = self._head(job), job.record
        data, own = EncodedData(head, job.fit_data, erased), record.recipe[PROBE]
        threads = min(max(own["encoding"]["threads"], 1), _MOST_THREADS)
        own = own | {"encoding": data.encoding(start)}
        if seed is not None:
            batches = {name: each | {"seed": None} for name, each in own["batches"].items()}
            own |= {"seed": seed, "batches": batches}
        with (
            scratch_folder() as folder,
            ranks_of(job.store).alone(),
            head.rolled_back(always=True, encoder=True),
        ):
            store = Store(folder, create=True)
            recipe = record.recipe | {PROBE: own}
            model = store.recording.begin_model(record.name, record.kind, recipe=recipe)
            put_weights(job.module, start.state)
            with with_threads(threads):
                data.store_features(store, model, [] if seed is None else [record], only)
            rows = {n: r if only is None else within(r, only) for n, r in data.rows().items()}
            version = ProbeVersion(store, model, start, rows, None, data=(job.fit_data, erased))
            head.fit(version)
            yield version


class RidgeProbeLearner(TrainedProbeLearner):
    probe = RidgeProbe
    head_fit = RidgeFit

    def trains(self, tracker: Tracker, module: LightningModule) -> bool:
        """What the first release could fit, and this learner cannot, is left to a plain fit."""
        if not super().trains(tracker, module):
            return False
        if type(module).training_step is not RidgeProbe.training_step:
            return False
        if module.features or module.ridge == "auto":
            return True
        sources = Sources.of(module.trainer)
        with isolated():
            train = sources.datamodule.train_dataloader() if sources.datamodule else sources.train
        return train is not None and not RidgeFit(module.trainer, module).obstacles(
            loaders_in(train)
        )

    def members(self, model: Model) -> list[int | None]:
        return []

    def solve(self, job: Job, start: Start, result_of: Callable[[RunRecord], Any]) -> str:
        head = self._head(job)
        assert isinstance(head, RidgeFit)
        put_weights(job.module, start.state)
        head.solve_anew(job.store, job.record)
        return weights_hash(job.module)
