"""Training a head on stored features, in a child Trainer."""

import hashlib
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch.utils.data import DataLoader

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._data.row_order import RowOrder
from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.checkpoints import CheckpointWatch, Training
from lightning_unlearn._lightning.children import Children, require_own_optimizers, without_setup
from lightning_unlearn._lightning.clock import CLOCK_STOP, clock_stop
from lightning_unlearn._lightning.internals import epochs_processed
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.pre_fit_state import (
    remember_module,
    restore_module,
    snapshot_module,
)
from lightning_unlearn._lightning.run_recorder import RecordingCallback, RunRecorder
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.module_state import set_modes
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, put_weights
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.probes.feature_table import TRAIN, FeatureTable, MappedFeatures
from lightning_unlearn.probes.head_fit import PROBE, HeadFit, ProbeVersion, TableRows, head_part
from lightning_unlearn.probes.offered_rows import describe_batches, obstacle_in
from lightning_unlearn.probes.trained import HEAD_ONLY, TrainedProbe
from lightning_unlearn.store import RunRecord
from lightning_unlearn.store.feature_files import feature_roles
from lightning_unlearn.store.numbers import Numbers, as_set, pack_set, union, within, without
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.roles import RANDOM, segment_role

_ORDER = "order"
_NO_BATCH = (
    "The head has no batch to train on, so nothing was published. Check the Trainer's limits, and "
    "that the rows fill a batch where drop_last is set."
)


class TrainedFit(HeadFit):
    name = "trained"
    is_solved = False
    probe: TrainedProbe

    def loaders(self, fit_data: FitData) -> dict[str, DataLoader[Any]]:
        val = fit_data.val if is_overridden("validation_step", self.probe.head) else []
        for obstacle in filter(None, map(obstacle_in, val)):
            raise UnlearnError(f"A TrainedProbe cannot keep its validation rows: {obstacle}.")
        return super().loaders(fit_data) | {f"validate-{n}": own for n, own in enumerate(val)}

    def describe_batches(self, fit_data: FitData) -> dict[str, Any]:
        batches = {name: describe_batches(own) for name, own in self.loaders(fit_data).items()}
        if any(own["size"] is None for own in batches.values()):
            raise UnlearnError(
                "A TrainedProbe batches the features itself, and a batch sampler does not say how "
                "many rows to take. Give it an attribute batch_size."
            )
        return batches

    def files_needed(self, job: Job, gone: Numbers) -> list[str]:
        return [job.record.files[role] for role in feature_roles(job.record)]

    def cost(self, job: Job, gone: Numbers) -> int:
        members = job.store.lineage.members(job.trained_runs[-1])
        return round(job.visits * (1 - len(within(gone, members)) / len(members)))

    def remaining(self, job: Job, gone: Numbers) -> tuple[list[RunRecord], TableRows]:
        stored = safetensors.numpy.load(job.store.journal.objects.get(job.record.files[_ORDER]))
        return [], {
            name: without(stored[name], gone) for name in job.record.recipe[PROBE]["batches"]
        }

    def fit(self, version: ProbeVersion) -> tuple[str, int]:
        store, model = version.store, version.model
        run = _begin_run(version)
        recorder = RunRecorder(store, run, BatchLog(), reads := OutsideReads())
        with isolated(), reads.watching([]):
            if version.data:
                reads.follow(*version.data)
            child = self._train(version, recorder)
        recorder.write()
        if not run.samples_trained:
            raise UnlearnError(_NO_BATCH)
        with store.journal.transaction():
            store.recording.amend_model(model, recipe={CLOCK_STOP: clock_stop(child)})
            weights = version.save_weights(self.probe)
            store.recording.finish_run(run, weights=weights)
        return weights, run.samples_trained

    def _train(self, version: ProbeVersion, recorder: RunRecorder) -> Trainer:
        parent, head, store, recipe = (
            self.trainer,
            self.probe.head,
            version.store,
            version.model.recipe,
        )
        start = Start(
            {k.removeprefix("head."): v for k, v in head_part(version.start.state).items()}
        )
        is_recorded = version.label is not None
        children = Children(
            parent,
            version.label,
            ranks_of(store),
            together=False,
            clock_stop=recipe.get(CLOCK_STOP),
        )
        driver = _HeadDriver(parent, start, recorder)
        display = [bar] if (bar := parent.progress_bar_callback) else []
        with ExitStack() as stack:
            if not is_recorded:
                stack.enter_context(children.borrowing_callbacks())
            child = children.build([driver, *display], num_sanity_val_steps=0)
            if version.label == "":
                child.loggers = parent.loggers
            if is_recorded:
                watch = CheckpointWatch.on(child, store)
                watch.training = Training(version.model, start, recorder.write)
                stack.callback(watch.record_files)
            train, *val = (_loader(version, name, child, recorder.log) for name in version.rows)
            if not len(train):
                raise UnlearnError(_NO_BATCH)
            restore_module(parent, head)
            put_weights(head, start.state)
            set_modes(self.probe, recipe["module"])
            before, outside = snapshot_module(parent, head), OutsideState(parent, head, ())
            stack.callback(outside.after_training)
            stack.callback(remember_module, head, before, resumed=False)
            stack.callback(setattr, head, "trainer", parent)
            stack.callback(head.to, head.device)
            # The probe has set it up, and doing so again could draw new layers.
            stack.enter_context(without_setup(head))
            seed_globals(recipe[PROBE]["seed"])
            children.fit(child, head, Sources(train, val or None))
        if is_recorded:
            parent.callback_metrics.update(child.callback_metrics)
        return child


class _HeadDriver(RecordingCallback):
    def __init__(self, parent: Trainer, start: Start, recorder: RunRecorder) -> None:
        self._parent, self._start, self.recorder = parent, start, recorder

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        require_own_optimizers(trainer, pl_module, self._parent)
        put_weights(pl_module, self._start.state)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[HEAD_ONLY] = True


class _Batches:
    """A batch sampler whose order follows from the seed and the epoch alone."""

    def __init__(
        self, rows: int, recorded: dict[str, Any], seed: int, trainer: Trainer, report: Any
    ) -> None:
        self.batch_size, self.drop_last = recorded["size"], recorded["drop_last"]
        self._seed = seed if recorded["seed"] is None else recorded["seed"]
        self._rows, self._shuffles = rows, recorded["shuffle"]
        self._trainer, self._report = trainer, report

    def __len__(self) -> int:
        return (self._rows + (0 if self.drop_last else self.batch_size - 1)) // self.batch_size

    def __iter__(self) -> Iterator[Numbers]:
        order = np.arange(self._rows)
        if self._shuffles:
            # NumPy keeps this generator's numbers the same in every version.
            np.random.RandomState([self._seed, epochs_processed(self._trainer)]).shuffle(order)
        for number in range(len(self)):
            indices = order[number * self.batch_size : (number + 1) * self.batch_size]
            self._report(indices)
            yield indices


def _loader(version: ProbeVersion, name: str, trainer: Trainer, log: BatchLog) -> DataLoader[Any]:
    store, samples, recorded = version.store, version.rows[name], version.model.recipe[PROBE]
    rows: Any = MappedFeatures(store, FeatureTable(store, version.model, name), samples)
    use: Use = "train" if name == TRAIN else "validate"
    report = partial(log.add_indices, use, samples.clip(min=UNKNOWN))
    batches: Any = _Batches(len(rows), recorded["batches"][name], recorded["seed"], trainer, report)
    # With a generator of its own, starting an epoch draws nothing from the global one.
    return DataLoader(rows, batch_sampler=batches, collate_fn=list, generator=torch.Generator())


def _begin_run(version: ProbeVersion) -> RunRecord:
    store, model, rows = version.store, version.model, version.rows
    members = as_set(rows[TRAIN])
    validated = union(as_set(own[own >= 0]) for name, own in rows.items() if name != TRAIN)
    plan = hashlib.sha256(pack_set(members) + model.files.get(RANDOM, "").encode()).hexdigest()
    with store.journal.transaction():
        store.recording.add_file(model, safetensors.numpy.save(rows), _ORDER)
        run = store.recording.begin_run(model, members=members, val_members=validated, plan=plan)
        # With this, data that is given later is put in the recorded order.
        train, *val = (None if (own < 0).any() else own for own in rows.values())
        order = to_bytes(RowOrder([train], val).packed())
        store.recording.add_file(model, order, segment_role("order", run.id))
    return run
