"""Training shards stage by stage. The first fit, requests and replays all come through here."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from tqdm.auto import tqdm

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import offered_indices
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._learners.learner import TrainedRun
from lightning_unlearn._lightning.checkpoints import CheckpointWatch, Training
from lightning_unlearn._lightning.children import Children
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.pre_fit_state import drop_trained_state
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._lightning.run_recorder import RunRecorder
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.length import Length
from lightning_unlearn.sisa.own_sampler import sampling_of
from lightning_unlearn.sisa.plan import Batching, Sharding, ShardPlan, hashes_of
from lightning_unlearn.sisa.restarts import Restart, roles_of, spent_checkpoint
from lightning_unlearn.sisa.sampling import Hashes
from lightning_unlearn.sisa.stage import FirstStepsTaken, StageData, StageDriver
from lightning_unlearn.sisa.stage_modules import StageModules
from lightning_unlearn.sisa.turns import Task, Turn, turns_of
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import Numbers, pack_batches
from lightning_unlearn.store.roles import stage_role


class Shards:
    """Trains the shards of one model.

    Args:
        label: See :class:`Children`.
        modes: Which parameters start frozen, and which layers in evaluation mode.
    """

    def __init__(
        self,
        trainer: Trainer,
        contents: ShardContents,
        *,
        sharding: Sharding,
        sources: Sources,
        fit_data: FitData,
        erased: Erased,
        modes: dict[str, Any],
        label: str | None,
    ) -> None:
        self.store, self.sharding, self.start = fit_data.store, sharding, contents.start
        self.fit_data, self.erased, self._ranks = fit_data, erased, ranks_of(fit_data.store)
        self.contents, self.modules = contents, StageModules(contents, modes)
        self._handed_on: dict[int, bytes] = {}
        """The file of the stage just trained, by its run, until the next stage takes it."""
        self.sources = sources
        self._bar: Any = None
        if sharding.processes not in (1, self._ranks.size):
            raise UnlearnError(
                f"Each shard was trained by {sharding.processes} processes together, and there are "
                f"{self._ranks.size} now. Use a Trainer with the recorded number of devices."
            )
        self.children = Children(trainer, label, self._ranks, together=sharding.processes > 1)
        self._data = StageData(
            self.children,
            sources,
            fit_data,
            erased,
            self.start,
            self._advance,
            OutsideReads(),
        )
        loader = self._data.loader
        self.flags = self.children.flags
        # A batch sampler of the user's own may have neither.
        size = getattr(loader.batch_sampler, "batch_size", None)
        self.batch_size: int = (size if type(size) is int else 1) * sharding.processes
        self.drops_last = bool(getattr(loader.batch_sampler, "drop_last", False))
        self.sampling = sampling_of(loader, sharding.processes, contents.template)
        if contents.one_pass and self.sampling.name:
            raise UnlearnError(
                f"SISA cannot honour the sampler {self.sampling.name} for a module that sums each "
                "row once. Leave the sampler out."
            )
        self._take_rows()

    def _take_rows(self) -> None:
        fit_data, erased, loader = self.fit_data, self.erased, self._data.loader
        offered = offered_indices(loader)
        self.indices = offered[fit_data.kept(loader, erased)[offered]]
        """The rows to train on, as indices into the loader's dataset."""
        self.samples = self._data.samples[self.indices]
        self.positions = fit_data.catalogue.rows.positions(loader.dataset)[self.indices]
        self._val_members = None if self.contents.one_pass else fit_data.members("validate", erased)

    @property
    def length(self) -> Length:
        """It must be set before anything is planned."""
        return self._data.length

    @length.setter
    def length(self, length: Length) -> None:
        self._data.length, self.sampling.share = length, length.drawn_share

    def aside(self) -> Children:
        """For Trainers that work on this rank alone, and neither log nor save."""
        return Children(self.children.parent, None, self._ranks, together=False)

    def plan(self, shard: int, rows: Numbers, slices: Numbers) -> ShardPlan:
        """``rows`` are places in ``indices``, and ``slices`` holds the slice of each."""
        batching = Batching(
            self.length.epochs,
            self.batch_size,
            self.drops_last,
            self.contents.one_pass,
            self.length.share,
            self.sampling,
        )
        texts = self._ids_at(rows)
        return ShardPlan(self.sharding, batching, shard, self.indices[rows], slices, texts)

    def hashes(self, purpose: str, rows: Numbers) -> Hashes:
        """Of the seed and the ids of ``rows``, which are places in ``indices``."""
        return hashes_of(self.sharding.seed, purpose, self._ids_at(rows))

    def _ids_at(self, rows: Numbers) -> list[str]:
        if self.fit_data.is_arranged:
            return self.fit_data.ids_at(self._data.loader, self.indices[rows])
        return self.fit_data.catalogue.ids.at(self.positions[rows])

    def commitment(self, plan: ShardPlan, stage: int) -> str:
        return hashlib.sha256(self._packed(plan, stage)).hexdigest()

    def planned_alike(self, plan: ShardPlan, runs: list[RunRecord]) -> list[RunRecord]:
        """The first of a shard's ``runs``, as far as they had the batches of ``plan``."""
        for place, (stage, run) in enumerate(zip(plan.stages, runs, strict=False)):
            if (run.slice, run.plan) != (stage, self.commitment(plan, stage)):
                return runs[:place]
        return runs[: len(plan.stages)]

    def outside_state(self) -> OutsideState:
        return OutsideState(self.children.parent, self.contents.template, self.fit_data.train)

    def validates_as(self, run: RunRecord) -> bool:
        recorded = self.store.lineage.members(run, "validate")
        return self._val_members is not None and np.array_equal(recorded, self._val_members)

    def begin(self, restarts: list[Restart], begin_model: Callable[[], Model]) -> Model:
        """Begin a version, and a run for each stage with a commitment to its batches."""

        def write() -> tuple[Model, list[list[RunRecord]]]:
            with self.store.journal.transaction():
                model = begin_model()
                return model, [[self._commit(model, r.plan, s) for s in r.stages] for r in restarts]

        model, runs = self._ranks.lead(write)
        for restart, own in zip(restarts, runs, strict=True):
            restart.runs = own
        return model

    @contextmanager
    def training(self, visits: int, title: str) -> Iterator[None]:
        """One progress bar for all stages; afterwards no member's state stays in the Trainer."""
        parent = self.children.parent
        display = parent.progress_bar_callback
        shown = display and getattr(display, "is_enabled", True) and self._ranks.is_first
        self.modules.reset_template()
        bar = tqdm(total=visits, desc=title, unit=" samples", unit_scale=True, disable=not shown)
        try:
            with isolated(), quiet(), bar as self._bar:
                yield
        finally:
            self._handed_on.clear()
            self.modules.free_memory()
            if self.children.label is not None:
                drop_trained_state(parent)

    def turns(self, restarts: list[Restart]) -> list[Turn]:
        return turns_of(restarts, 1 if self.children.together else self._ranks.size)

    def train(self, model: Model, restarts: list[Restart], title: str) -> None:
        """Train and record the begun runs. Ranks meet after each turn, to hand it to the first."""
        ranks = self._ranks
        self.children.agree_on_folders()
        with self.training(sum(restart.visits for restart in restarts), title):
            for turn in self.turns(restarts):
                if self.children.together:
                    self._train_stages(model, turn[0])
                    ranks.deliver()
                    continue
                try:
                    ranks.each(partial(self._train_stages, model, turn[ranks.rank]))
                finally:
                    ranks.deliver()
                self._advance(sum(task.visits for tasks in turn[1:] for task in tasks))

    def train_unrecorded(self, plan: ShardPlan, stage: int, previous: bytes | None) -> TrainedRun:
        """One stage, from the file of the stage before, leaving no trace in the store."""
        with self._company(), self.children.borrowing_callbacks():
            driver = self._driver(plan, stage)
            file, weights = self._ranks.gather(self._run(driver, previous))[0]
            self._data.reads.take()
            return TrainedRun(file, weights, driver.batch_log.training_batches(self.store))

    def first_steps(self, plan: ShardPlan, stage: int, previous: bytes | None) -> str | None:
        """The hash after a stage's first few steps, leaving no trace in the store."""
        with self._company(), self.children.borrowing_callbacks(), suppress(FirstStepsTaken):
            driver = self._driver(plan, stage)
            driver.stops_early = True
            self._run(driver, previous)
        self._data.reads.take()
        return driver.first_steps

    def _company(self) -> AbstractContextManager[None]:
        return nullcontext() if self.children.together else self._ranks.alone()

    def _commit(self, model: Model, plan: ShardPlan, stage: int) -> RunRecord:
        return self.store.recording.begin_run(
            model,
            members=self._data.samples[plan.members(stage)],
            val_members=self._val_members,
            shard=plan.shard,
            slice=stage,
            plan=self.commitment(plan, stage),
        )

    def _train_stages(self, model: Model, tasks: list[Task]) -> None:
        for task in tasks:
            self._train_stage(model, task)

    def _train_stage(self, model: Model, task: Task) -> None:
        store, ranks, began = self.store, self._ranks, time.perf_counter()
        restart, stage = task.restart, task.stage
        plan, run = restart.plan, restart.runs[task.place]
        chain, place = [*restart.kept, *restart.runs], len(restart.kept) + task.place
        with self._company():
            driver = self._driver(plan, stage)
            checkpoint = self.modules.checkpoint_for(
                driver.stage, self._file_of(chain[place - 1]) if place else None
            )
            driver.recorder = recorder = RunRecorder(store, run, driver.batch_log, self._data.reads)
            watch = CheckpointWatch.on(driver.trainer, store)
            watch.training = Training(model, self.start, recorder.write, only_run=run)
            try:
                file, weights = self.modules.train(driver, checkpoint)
            finally:
                watch.record_files()
        # Of ranks that train together, the first one's buffers are the stage's.
        if run is not chain[-1] and not self.children.together:
            self._handed_on[run.id] = file
        with ranks.transaction(store):
            recorder.write()
            planned = sum(map(len, driver.stage.epochs))
            # Kept so that an auditor can see how the batches depart from the commitment.
            departed = (
                None
                if recorder.steps == planned == recorder.log.train_batches
                else self._packed(plan, stage)
            )
            facts = {"first_steps": driver.first_steps, "hooks_acted": driver.hooks_acted}
            seconds = time.perf_counter() - began
            ranks.record(_finish_stage, store, model, run, file, weights, departed, facts, seconds)
            if spent := spent_checkpoint(chain, place):
                ranks.record(_release, store, model, spent)

    def _file_of(self, run: RunRecord) -> bytes:
        return self._handed_on.pop(run.id, None) or self.store.journal.objects.get(
            str(run.checkpoint)
        )

    def _driver(self, plan: ShardPlan, stage: int) -> StageDriver:
        self._bar.set_postfix_str(f"shard {plan.shard}, slice {stage}", refresh=False)
        planned = plan.stage(stage)
        options = self.contents.stage_options(is_last=planned.is_last)
        return StageDriver(self._data, planned, f"shard-{plan.shard}", options)

    def _run(self, driver: StageDriver, previous: bytes | None) -> tuple[bytes, str]:
        return self.modules.train(driver, self.modules.checkpoint_for(driver.stage, previous))

    def _packed(self, plan: ShardPlan, stage: int) -> bytes:
        samples = self._data.samples
        return pack_batches(
            [samples[batch] for epoch in plan.stage(stage).epochs for batch in epoch]
        )

    def _advance(self, samples: int) -> None:
        self._bar.update(samples)


def _release(store: Store, model: Model, run: RunRecord) -> None:
    store.recording.set_files(model, {stage_role(run.id): None})


def _finish_stage(
    store: Store,
    model: Model,
    run: RunRecord,
    file: bytes,
    weights: str,
    departed: bytes | None,
    facts: dict[str, Any],
    seconds: float,
) -> None:
    began = time.perf_counter()
    with store.journal.transaction():
        if departed:
            store.journal.ledger.put(departed)
        digest = store.recording.add_file(model, file, *roles_of(model, run))
        seconds = round(seconds + time.perf_counter() - began, 4)
        store.recording.finish_run(
            run, weights=weights, checkpoint=digest, seconds=seconds, **facts
        )
