"""Training shards stage by stage. The first fit, requests and replays all come through here."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from lightning_unlearn.functional.tree import from_bytes, to_bytes
from lightning_unlearn.functional.weights import combine_digests, digests_of
from lightning_unlearn.requests.sweep import member_role, stage_role
from lightning_unlearn.sisa.plan import Batching, Sharding, ShardPlan
from lightning_unlearn.store import Erased, Model, Run
from lightning_unlearn.store.numbers import Numbers, pack_batches
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.checkpoints import CheckpointWatch, Training
from lightning_unlearn.training.children import Children, Sources, without_setup
from lightning_unlearn.training.copies import built_by, copy_of, require_untouched
from lightning_unlearn.training.guard import STATE_KEYS
from lightning_unlearn.training.loaders import offered_indices
from lightning_unlearn.training.pristine import drop_trained_state
from lightning_unlearn.training.randomness import isolated, seed_globals
from lightning_unlearn.training.recorder import RunRecorder
from lightning_unlearn.training.stage import StageData, StageDriver
from lightning_unlearn.training.starting_state import set_modes
from lightning_unlearn.training.stored_weights import Start, put_weights, state_of, weights_file


@dataclass
class TrainedStage:
    """``file`` is a checkpoint, or for a shard's last stage its weights."""

    file: bytes
    weights: str
    batches: list[Numbers]


class Shards:
    """Trains the shards of one model.

    Args:
        label: See :class:`Children`.
        modes: Which parameters start frozen, and which layers in evaluation mode.
    """

    def __init__(
        self,
        trainer: Any,
        template: Any,
        factory: Callable[[], Any] | None,
        *,
        sharding: Sharding,
        sources: Sources,
        census: Census,
        erased: Erased,
        start: Start,
        modes: dict[str, Any],
        label: str | None,
    ) -> None:
        self.store, self.sharding, self.start = census.store, sharding, start
        self._template, self._factory, self._modes = template, factory, modes
        self._bar: Any = None
        self.children = Children(trainer, label)
        self._data = StageData(
            self.children, sources, census, erased, start, sharding.schedule_steps, self._advance
        )
        loader = self._data.loader
        self._batching = Batching(
            self.children.flags["max_epochs"],
            loader.batch_sampler.batch_size,
            loader.batch_sampler.drop_last,
        )
        offered = offered_indices(loader)
        self.indices = offered[census.kept(loader, erased)[offered]]
        """The rows to train on, as indices into the loader's dataset."""
        self.samples = self._data.samples[self.indices]
        self.positions = census.catalogue.rows.positions(loader.dataset)[self.indices]

    def plan(self, shard: int, rows: Numbers, slices: Numbers) -> ShardPlan:
        """``rows`` are places in ``indices``, and ``slices`` holds the slice of each."""
        ids = self._data.census.catalogue.ids
        texts = [ids[position] for position in self.positions[rows].tolist()]
        return ShardPlan(self.sharding, self._batching, shard, self.indices[rows], slices, texts)

    def commit(self, model: Model, plan: ShardPlan, stages: list[int]) -> list[Run]:
        """Begin a run for each stage, with a commitment to its batches."""
        data = self._data
        val_members = data.census.members("validate", data.erased)
        return [
            self.store.recording.begin_run(
                model,
                members=data.samples[plan.members(stage)],
                val_members=val_members,
                shard=plan.shard,
                slice=stage,
                plan=hashlib.sha256(self._packed(plan, stage)).hexdigest(),
            )
            for stage in stages
        ]

    @contextmanager
    def training(self, visits: int, title: str) -> Iterator[None]:
        """One progress bar for all stages; afterwards no member's state stays in the Trainer."""
        parent = self.children.parent
        display = parent.progress_bar_callback
        shown = display is not None and getattr(display, "is_enabled", True)
        put_weights(self._template, self.start.state)
        set_modes(self._template, self._modes)
        try:
            with (
                isolated(),
                tqdm(
                    total=visits, desc=title, unit=" samples", unit_scale=True, disable=not shown
                ) as self._bar,
            ):
                yield
        finally:
            if self.children.label is not None:
                drop_trained_state(parent)

    def train(
        self, model: Model, plan: ShardPlan, runs: list[Run], previous: bytes | None
    ) -> bytes | None:
        """Train and record ``runs``, from the file of the stage before. Returns the last file."""
        store = self.store
        for run in runs:
            assert run.slice is not None
            driver = self._driver(plan, run.slice)
            driver.recorder = recorder = RunRecorder(store, run, driver.batch_log)
            watch = CheckpointWatch.on(driver.trainer, store)
            watch.training = Training(model, self.start, recorder.write, only_run=run)
            try:
                previous, weights = self._run(driver, previous)
            finally:
                watch.record_files()
            roles = [stage_role(run.id), *[member_role(plan.shard)] * driver.stage.is_last]
            with store.journal.transaction():
                recorder.write()
                if run.samples_trained != plan.visits(run.slice):
                    # Kept so that an auditor can see how the batches depart from the commitment.
                    store.journal.ledger.put(self._packed(plan, run.slice))
                digest = store.recording.add_file(model, previous, *roles)
                store.recording.finish_run(run, weights=weights, checkpoint=digest)
        return previous

    def train_unrecorded(self, plan: ShardPlan, stage: int, previous: bytes | None) -> TrainedStage:
        """One stage, from the file of the stage before, leaving no trace in the store."""
        with self.children.borrowing_callbacks():
            driver = self._driver(plan, stage)
            file, weights = self._run(driver, previous)
        return TrainedStage(file, weights, driver.batch_log.training_batches(self.store))

    def _driver(self, plan: ShardPlan, stage: int) -> StageDriver:
        self._bar.set_postfix_str(f"shard {plan.shard}, slice {stage}", refresh=False)
        return StageDriver(self._data, plan.stage(stage), f"shard-{plan.shard}")

    def _run(self, driver: StageDriver, previous: bytes | None) -> tuple[bytes, str]:
        # Always from bytes, so that a first fit and a request cannot differ.
        checkpoint = None if previous is None else from_bytes(previous)
        for key in STATE_KEYS if checkpoint else ():
            if key in checkpoint:
                checkpoint[key] = self.start.state | checkpoint[key]
        with ExitStack() as stack:
            seed_globals(driver.stage.seed)
            if self._factory:
                module = built_by(self._factory, self._template)
                put_weights(module, self.start.state)
                set_modes(module, self._modes)
            else:
                module = copy_of(self._template)
                stack.enter_context(without_setup(module))
            driver.train(module, checkpoint)
        require_untouched(self._template)
        if driver.stage.is_last:
            state = state_of(module)
            digests = digests_of(state)
            return weights_file(state, self.start, digests), combine_digests(digests)
        checkpoint = driver.checkpoint
        digests = {key: digests_of(checkpoint[key]) for key in STATE_KEYS if key in checkpoint}
        changes = {key: self.start.changed(checkpoint[key], digests[key]) for key in digests}
        return to_bytes(checkpoint | changes), combine_digests(digests["state_dict"])

    def _packed(self, plan: ShardPlan, stage: int) -> bytes:
        samples = self._data.samples
        return pack_batches(
            [samples[batch] for epoch in plan.stage(stage).epochs for batch in epoch]
        )

    def _advance(self, samples: int) -> None:
        self._bar.update(samples)
