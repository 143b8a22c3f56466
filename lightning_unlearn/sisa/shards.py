"""Training shards stage by stage. The first fit, requests and replays all come through here."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.tree import from_bytes, to_bytes
from lightning_unlearn.functional.weights import combine_digests, digests_of, weights_hash
from lightning_unlearn.sisa.plan import Batching, Sharding, ShardPlan
from lightning_unlearn.sisa.restarts import Restart, roles_of
from lightning_unlearn.sisa.ridge import RidgeProbe
from lightning_unlearn.store import Erased, Model, Run, Store
from lightning_unlearn.store.numbers import Numbers, pack_batches
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.checkpoints import CheckpointWatch, Training
from lightning_unlearn.training.children import Children, Sources, without_setup
from lightning_unlearn.training.copies import built_by, copy_of, require_untouched
from lightning_unlearn.training.guard import STATE_KEYS
from lightning_unlearn.training.loaders import offered_indices
from lightning_unlearn.training.pristine import drop_trained_state
from lightning_unlearn.training.randomness import isolated, seed_globals
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.recorder import RunRecorder
from lightning_unlearn.training.stage import StageData, StageDriver
from lightning_unlearn.training.starting_state import set_modes
from lightning_unlearn.training.stored_weights import Start, put_weights, state_of, weights_file


@dataclass
class TrainedStage:
    """``file`` is a checkpoint, or for a shard's last stage its weights or its sums."""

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
        self.census, self.erased, self._ranks = census, erased, ranks_of(census.store)
        self._template, self._factory, self._modes = template, factory, modes
        self._bar: Any = None
        if sharding.processes not in (1, self._ranks.size):
            raise UnlearnError(
                f"Each shard was trained by {sharding.processes} processes together, and there are "
                f"{self._ranks.size} now. Use a Trainer with the recorded number of devices."
            )
        self._sums_only = isinstance(template, RidgeProbe)
        self.children = Children(trainer, label, self._ranks, together=sharding.processes > 1)
        self._data = StageData(
            self.children,
            sources,
            census,
            erased,
            start,
            sharding.schedule_steps,
            self._advance,
            self._sums_only,
        )
        loader = self._data.loader
        self._batching = Batching(
            self.children.flags["max_epochs"],
            loader.batch_sampler.batch_size * sharding.processes,
            loader.batch_sampler.drop_last,
            one_pass=self._sums_only,
        )
        offered = offered_indices(loader)
        self.indices = offered[census.kept(loader, erased)[offered]]
        """The rows to train on, as indices into the loader's dataset."""
        self.samples = self._data.samples[self.indices]
        self.positions = census.catalogue.rows.positions(loader.dataset)[self.indices]
        self._val_members = None if self._sums_only else census.members("validate", erased)

    def plan(self, shard: int, rows: Numbers, slices: Numbers) -> ShardPlan:
        """``rows`` are places in ``indices``, and ``slices`` holds the slice of each."""
        texts = self.census.catalogue.ids.at(self.positions[rows])
        return ShardPlan(self.sharding, self._batching, shard, self.indices[rows], slices, texts)

    def commitment(self, plan: ShardPlan, stage: int) -> str:
        return hashlib.sha256(self._packed(plan, stage)).hexdigest()

    def validates_as(self, run: Run) -> bool:
        recorded = self.store.lineage.members(run, "validate")
        return self._val_members is not None and np.array_equal(recorded, self._val_members)

    def begin(self, restarts: list[Restart], begin_model: Callable[[], Model]) -> Model:
        """Begin a version, and a run for each stage with a commitment to its batches."""

        def write() -> tuple[Model, list[list[Run]]]:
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
        put_weights(self._template, self.start.state)
        set_modes(self._template, self._modes)
        bar = tqdm(total=visits, desc=title, unit=" samples", unit_scale=True, disable=not shown)
        try:
            with isolated(), bar as self._bar:
                yield
        finally:
            if self.children.label is not None:
                drop_trained_state(parent)

    def train(self, model: Model, restarts: list[Restart], title: str) -> None:
        """Train and record the begun runs. Ranks meet after each stage, to hand it to the first."""
        ranks, together = self._ranks, self.children.together
        queues = _shared_out(restarts, 1 if together else ranks.size)
        self.children.agree_on_folders()
        with self.training(sum(restart.visits for restart in restarts), title):
            for turn in zip_longest(*queues):
                if together:
                    self._train_stage(model, turn[0])
                    ranks.deliver()
                    continue
                try:
                    ranks.each(partial(self._train_stage, model, turn[ranks.rank]))
                finally:
                    ranks.deliver()
                self._advance(sum(r.plan.visits(r.stages[n]) for r, n in filter(None, turn[1:])))

    def train_unrecorded(self, plan: ShardPlan, stage: int, previous: bytes | None) -> TrainedStage:
        """One stage, from the file of the stage before, leaving no trace in the store."""
        with self._company(), self.children.borrowing_callbacks():
            driver = self._driver(plan, stage)
            file, weights = self._ranks.gather(self._run(driver, previous))[0]
            return TrainedStage(file, weights, driver.batch_log.training_batches(self.store))

    def _company(self) -> AbstractContextManager[None]:
        return nullcontext() if self.children.together else self._ranks.alone()

    def _commit(self, model: Model, plan: ShardPlan, stage: int) -> Run:
        return self.store.recording.begin_run(
            model,
            members=self._data.samples[plan.members(stage)],
            val_members=self._val_members,
            shard=plan.shard,
            slice=stage,
            plan=self.commitment(plan, stage),
        )

    def _train_stage(self, model: Model, task: tuple[Restart, int] | None) -> None:
        if task is None:
            return
        (restart, place), store, ranks = task, self.store, self._ranks
        plan, run, stage = restart.plan, restart.runs[place], restart.stages[place]
        before = [*restart.kept, *restart.runs[:place]][-1:]
        previous = store.journal.objects.get(str(before[0].checkpoint)) if before else None
        with self._company():
            driver = self._driver(plan, stage)
            driver.recorder = recorder = RunRecorder(store, run, driver.batch_log)
            watch = CheckpointWatch.on(driver.trainer, store)
            watch.training = Training(model, self.start, recorder.write, only_run=run)
            try:
                file, weights = self._run(driver, previous)
            finally:
                watch.record_files()
        with ranks.transaction(store):
            recorder.write()
            planned = sum(map(len, driver.stage.epochs))
            # Kept so that an auditor can see how the batches depart from the commitment.
            departed = None if recorder.steps == planned else self._packed(plan, stage)
            ranks.record(_finish_stage, store, model, run, file, weights, departed)

    def _driver(self, plan: ShardPlan, stage: int) -> StageDriver:
        self._bar.set_postfix_str(f"shard {plan.shard}, slice {stage}", refresh=False)
        return StageDriver(self._data, plan.stage(stage), f"shard-{plan.shard}")

    def _run(self, driver: StageDriver, previous: bytes | None) -> tuple[bytes, str]:
        # Always from bytes, so that a first fit and a request cannot differ.
        checkpoint = {} if previous is None else from_bytes(previous)
        for key in checkpoint.keys() & STATE_KEYS:
            checkpoint[key] = self.start.state | checkpoint[key]
        with ExitStack() as stack:
            seed_globals(driver.stage.seed)
            if self._factory:
                module = built_by(self._factory, self._template)
                put_weights(module, self.start.state)
                set_modes(module, self._modes)
            else:
                # Any other module might unfreeze a parameter as it trains.
                shared = self._modes["frozen"] if self._sums_only else ()
                module = copy_of(self._template, sharing=set(shared))
                stack.enter_context(without_setup(module))
            driver.train(module.as_one_shard() if self._sums_only else module, checkpoint or None)
        require_untouched(self._template)
        if self._sums_only:
            return to_bytes(sums := module.sums()), weights_hash(sums)
        if driver.stage.is_last:
            state = state_of(module)
            digests = digests_of(state)
            return weights_file(state, self.start, digests), combine_digests(digests)
        checkpoint = driver.checkpoint
        by_key = {key: digests_of(checkpoint[key]) for key in STATE_KEYS if key in checkpoint}
        changes = {key: self.start.changed(checkpoint[key], by_key[key]) for key in by_key}
        return to_bytes(checkpoint | changes), combine_digests(by_key["state_dict"])

    def _packed(self, plan: ShardPlan, stage: int) -> bytes:
        samples = self._data.samples
        return pack_batches(
            [samples[batch] for epoch in plan.stage(stage).epochs for batch in epoch]
        )

    def _advance(self, samples: int) -> None:
        self._bar.update(samples)


def _shared_out(restarts: list[Restart], ranks: int) -> list[list[tuple[Restart, int]]]:
    """A queue of stages for each rank. Shards with equally many stages end up side by side."""
    queues: list[list[tuple[Restart, int]]] = [[] for _ in range(ranks)]
    for restart in sorted(restarts, key=lambda restart: -len(restart.runs) * (ranks > 1)):
        min(queues, key=len).extend((restart, place) for place in range(len(restart.runs)))
    return queues


def _finish_stage(
    store: Store, model: Model, run: Run, file: bytes, weights: str, departed: bytes | None
) -> None:
    with store.journal.transaction():
        if departed:
            store.journal.ledger.put(departed)
        digest = store.recording.add_file(model, file, *roles_of(model, run))
        store.recording.finish_run(run, weights=weights, checkpoint=digest)
