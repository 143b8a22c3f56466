"""Training a Trainer's shards stage by stage, for fits, requests and replays alike."""

from __future__ import annotations

import gc
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._learners.learner import TrainedRun
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.state_files import from_bytes, to_bytes
from lightning_unlearn._weights.stored import Start, put_weights, sight
from lightning_unlearn.functional.gradients import keeping_modes
from lightning_unlearn.integrations.huggingface.internals import without_dataset_cache
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.integrations.huggingface.sisa.adapters import (
    AdapterContents,
    adapter_in,
    starting_from,
)
from lightning_unlearn.integrations.huggingface.sisa.checks import SharedWeights
from lightning_unlearn.integrations.huggingface.sisa.plan import (
    Stint,
    StintPlan,
    batch_size_of,
    length_of,
)
from lightning_unlearn.integrations.huggingface.sisa.progress import Progress
from lightning_unlearn.integrations.huggingface.sisa.stage import Stage
from lightning_unlearn.integrations.huggingface.trainer.data import rows_at
from lightning_unlearn.integrations.huggingface.trainer.references import MODEL, weights_of
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SourceRows
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import AsLightning
from lightning_unlearn.sisa.plan import Sharding, ShardPlan
from lightning_unlearn.sisa.restarts import Restart, roles_of
from lightning_unlearn.sisa.sampling import Sampling
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.sisa.stage import StageData
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.files import scratch_folder
from lightning_unlearn.store.numbers import Numbers, pack_batches, union, without

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.sisa.attached import ShardedAttached


class TrainerShards(Shards):
    """All of the Trainer's processes train each shard together.

    Args:
        references: Where each reference model starts, by its name.
        label: The folder of what callbacks save. None is for a check, which logs nothing.
    """

    def __init__(
        self,
        attached: ShardedAttached,
        start: Start,
        references: Mapping[str, State],
        *,
        sharding: Sharding,
        fit_data: FitData,
        erased: Erased,
        label: str | None,
    ) -> None:
        self._attached, self._trainer = attached, attached.trainer
        self._model, self._references = model_of(self._trainer), references
        self._rows, self._reads = SourceRows(self._trainer), OutsideReads()
        self.store, self.sharding, self.start = fit_data.store, sharding, start
        self.fit_data, self.erased, self._ranks = fit_data, erased, ranks_of(fit_data.store)
        self.contents = AdapterContents(AsLightning(self._model), start, "mean", None)
        args = self._trainer.args
        folders: Any = _Folders(Path(str(args.output_dir)), label)
        self.children: Any = folders
        self._data = StageData(folders, Sources(), fit_data, erased, start, do_nothing, self._reads)
        self.batch_size, self.sampling = batch_size_of(args), Sampling()
        self.length = length_of(args, sharding)
        self._take_rows()

    def plan(self, shard: int, rows: Numbers, slices: Numbers) -> StintPlan:
        indices, ids = self.indices[rows], self._ids_at(rows)
        return StintPlan(self.sharding, self._trainer.args, shard, indices, slices, ids)

    def outside_state(self) -> OutsideState:
        return self._attached.outside_state()

    @contextmanager
    def training(self, visits: int, title: str) -> Iterator[None]:
        """Afterwards the user's modules are as they were, also if it fails."""
        trainer, is_check = self._trainer, self.children.label is None
        self.progress = Progress(trainer, visits, title, logged=not is_check)
        self._attached.pristine.take()
        with ExitStack() as stack:
            starts = {**self._references, MODEL: self.start.state}
            for name, own in weights_of(trainer).items():
                stack.enter_context(starting_from(own.module, starts.get(name, {})))
            stack.callback(self._attached.pristine.restore)
            self._shared = SharedWeights(trainer)
            if is_check:
                self._scratch = stack.enter_context(scratch_folder())
            if not gc.get_freeze_count():
                # Each call of train collects garbage, and would search the whole process for it.
                gc.freeze()
                stack.callback(gc.unfreeze)
            for context in (isolated(), keeping_modes(self._model), self.progress.shown()):
                stack.enter_context(context)
            yield

    def train(self, model: Model, restarts: list[Restart], title: str) -> None:
        self._attached.saves.before_training(self.store)
        with self.training(sum(restart.visits for restart in restarts), title):
            for restart in restarts:
                for place in range(len(restart.runs)):
                    self._train_recorded(model, restart, place)

    def train_unrecorded(self, plan: ShardPlan, stage: int, previous: bytes | None) -> TrainedRun:
        own = self._stage(plan, stage)
        file, adapter = self._trained(own, previous, None)
        return TrainedRun(file, weights_hash(adapter), self._passes(own.stint), own.steps)

    def first_steps(self, plan: ShardPlan, stage: int, previous: bytes | None) -> str | None:
        own = self._stage(plan, stage)
        own.stops_early = True
        self._trained(own, previous, None)
        return self._ranks.gather(own.first_steps)[0]

    def _train_recorded(self, model: Model, restart: Restart, place: int) -> None:
        store, began = self.store, time.perf_counter()
        run, stage = restart.runs[place], self._stage(restart.plan, restart.stages[place])
        before = [*restart.kept, *restart.runs[:place]][-1:]
        previous = store.journal.objects.get(str(before[0].checkpoint)) if before else None
        running = _RunningStage(store, model, (run.shard, run.slice), self._model, self.start)
        file, adapter = self._trained(stage, previous, running)
        reads = union(self._ranks.gather(self._reads.take()))

        @store.journal.transaction()
        def record() -> None:
            for epoch, rows in enumerate(self._passes(stage.stint)):
                store.recording.add_visits(run, "train", epoch, [rows])
            store.recording.add_reads(run, without(reads, store.lineage.members(run)))
            # A callback may have saved it.
            sight(store, model, adapter, self.start, final=False)
            store.recording.finish_run(
                run,
                weights=weights_hash(adapter),
                checkpoint=store.recording.add_file(model, file, *roles_of(model, run)),
                first_steps=stage.first_steps,
                hooks_acted=stage.hooks_acted,
                seconds=round(time.perf_counter() - began, 4),
            )

        self._ranks.lead(record)

    def _stage(self, plan: ShardPlan, stage: int) -> Stage:
        assert isinstance(plan, StintPlan)
        return Stage(self._trainer, plan.stint(stage), self.sharding.shards, self.progress)

    def _trained(
        self, stage: Stage, previous: bytes | None, running: _RunningStage | None
    ) -> tuple[bytes, State]:
        """The stage's file, and its adapter. A last stage's file is just that."""
        start, stint = self.start.state, stage.stint
        dataset = self._dataset(stint)
        # Always from bytes, so that a first fit and a request cannot differ.
        checkpoint = {} if previous is None else from_bytes(previous)
        put_weights(self._model, checkpoint.get("state_dict", {}))
        stage.moments = checkpoint.get("optimizer_states", {})
        try:
            if len(dataset):
                self._run_trainer(stage, dataset, running)
            self._shared.require_unchanged()
        except BaseException:
            if running and self._ranks.is_first:
                running.note_progress()
            raise
        finally:
            adapter = adapter_in(self._model, start)
            put_weights(self._model, {name: start[name] for name in adapter})
            self._model.zero_grad()
        whole = {"state_dict": adapter, "optimizer_states": stage.moments}
        file = to_bytes(adapter if stint.is_last else whole)
        # Running statistics differ between processes.
        file = self._ranks.lead(lambda: file)
        return file, from_bytes(file) if stint.is_last else from_bytes(file)["state_dict"]

    def _run_trainer(self, stage: Stage, dataset: Any, running: _RunningStage | None) -> None:
        attached, stint = self._attached, stage.stint
        folder = self.children.of(stint) if running else self._scratch
        attached.pristine.restore()
        with (
            stage.in_charge(dataset, folder, [] if running else [attached.callback]),
            attached.recording(running) if running else attached.unrecorded(),
            self._reads.watching([]),
        ):
            self._reads.follow(self.fit_data, self.erased)
            attached.train_plainly()
        if not running:
            self._reads.take()

    def _dataset(self, stint: Stint) -> Any:
        """Tokenised and packed by itself, and scored by a reference that is at its start."""
        if not len(stint.rows):
            return ()
        split, [loader] = self._rows.train, self.fit_data.train
        # TRL's processes hand each other the reference's scores through the cache.
        is_shared = self._ranks.size > 1 and any(step.reads_weights for step in split.steps)
        with nullcontext() if is_shared else without_dataset_cache():
            rows = rows_at(split.source, loader.dataset, stint.rows)
            return split.prepared(rows, other_weights=True)

    def _passes(self, stint: Stint) -> list[Numbers]:
        return [self._data.samples[rows] for rows in stint.passes]

    def _packed(self, plan: ShardPlan, stage: int) -> bytes:
        assert isinstance(plan, StintPlan)
        return pack_batches(self._passes(plan.stint(stage)))


@dataclass
class _Folders:
    """Stands where a Lightning fit has its child Trainers."""

    root: Path
    label: str | None
    together = True

    def of(self, stint: Stint) -> Path:
        return self.root / (self.label or "") / f"shard-{stint.shard}" / f"slice-{stint.slice}"


@dataclass
class _RunningStage:
    """The ``Recording`` of a stage, through which whatever a callback saves is tracked."""

    store: Store
    model: Model
    place: tuple[int | None, int | None]
    module: Any
    start: Start

    def begin(self) -> None:
        """Its run was begun with all the others."""

    def note_progress(self) -> None:
        adapter = adapter_in(self.module, self.start.state)
        sight(self.store, self.model, adapter, self.start, final=False)
