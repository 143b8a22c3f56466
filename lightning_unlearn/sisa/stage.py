"""One stage of a shard in a child Trainer: given batches, fixed seeds, and a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.indexed_loader import SeededBatch, capturing
from lightning_unlearn._data.loaders import with_batches
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._lightning.children import Children, require_own_optimizers
from lightning_unlearn._lightning.handover import training_state
from lightning_unlearn._lightning.internals import dump_checkpoint, epochs_processed, supply_loaders
from lightning_unlearn._lightning.loader_interceptor import own_copy, watched
from lightning_unlearn._lightning.run_recorder import RecordingCallback
from lightning_unlearn._lightning.schedules import horizon_of, pace
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.validation_control import state_sum
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn._runtime.randomness import owned_generators, seed_generators, seed_globals
from lightning_unlearn._weights.hashes import State, digest_of
from lightning_unlearn._weights.stored import Start, put_weights
from lightning_unlearn.errors import warn
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.sisa.length import Length
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import Numbers

# Kept apart so that reading a batch, its step and an epoch's hooks never share a seed.
_READING, _STEPPING, _HOOKS = (purpose << 29 for purpose in (1, 2, 3))
FIRST_STEPS = 4
_RANK_STRIDE = 2**32 + 2**31 + 1_000_003


class FirstStepsTaken(BaseException):
    """Ends a short replay. No ``except Exception`` in a hook can swallow it."""


@dataclass
class Stage:
    """``epochs[i]`` holds the batches of epoch ``first_epoch + i``, as indices into the dataset.

    ``min_epochs`` is when every sample has been visited; no callback stops the stage before it.
    A stage that ``is_appended`` follows a finished one, so it takes over nothing but the weights.
    """

    seed: int
    first_epoch: int
    epochs: list[list[Numbers]]
    min_epochs: int
    is_last: bool
    is_appended: bool = False

    @property
    def end_epoch(self) -> int:
        return self.first_epoch + len(self.epochs)

    def share_of(self, rank: int, ranks: int) -> "Stage":
        """One rank's part of every batch, with randomness of its own."""
        epochs = [[np.array_split(batch, ranks)[rank] for batch in epoch] for epoch in self.epochs]
        return replace(self, seed=self.seed + rank * _RANK_STRIDE, epochs=epochs)


@dataclass
class StageData:
    """What all stages of a fit or request share."""

    children: Children
    sources: Sources
    fit_data: FitData
    erased: Erased
    start: Start
    on_batch: Callable[[int], None]
    reads: OutsideReads
    length: Length = field(init=False)

    def __post_init__(self) -> None:
        [self.loader] = self.fit_data.train
        self.samples = self.fit_data.samples(self.loader)


class StageDriver(RecordingCallback):
    """The first callback, so that it saves the stage before averaged weights replace its own."""

    def __init__(self, data: StageData, stage: Stage, part: str, options: dict[str, Any]) -> None:
        self.batch_log = BatchLog()
        self.checkpoint: dict[str, Any] | None = None
        ranks = data.children.ranks
        self._sharers = ranks.size if data.children.together else 1
        self._data = data
        self.stage = stage.share_of(ranks.rank, ranks.size) if self._sharers > 1 else stage
        self.first_steps: str | None = None
        self.hooks_acted = self.stops_early = False
        self._losses: list[Any] = []
        self._after_epoch: str | None = None
        self._batches_done = 0
        self._progress: Fraction | None = None
        flags, per_epoch = data.children.flags, len(stage.epochs[0])
        self._max_epochs = data.length.epochs
        overrides: dict[str, Any] = {"num_sanity_val_steps": 0, "min_epochs": stage.min_epochs}
        overrides |= {"max_epochs": self._max_epochs, "max_steps": -1}
        # The plan divides the batches, and every rank validates on all rows.
        overrides["use_distributed_sampler"] = False
        if stage.is_last:
            overrides["min_epochs"] = max(stage.min_epochs, flags["min_epochs"])
        if type(flags["val_check_interval"]) is int and flags["check_val_every_n_epoch"]:
            overrides["val_check_interval"] = min(flags["val_check_interval"], per_epoch)
        self.trainer: Trainer = data.children.build([self], part=part, **overrides | options)
        self.trainer.schedule_steps = data.length.schedule_steps
        self.trainer.show_max_steps(flags["max_steps"])

    def train(self, module: Any, checkpoint: dict[str, Any] | None) -> None:
        """For an appended stage, ``checkpoint`` holds only weights. It is emptied once loaded."""
        data, trainer = self._data, self.trainer
        self._loaded = checkpoint
        self._weights: State | None = None if checkpoint else data.start.state
        if checkpoint and self.stage.is_appended:
            self._weights, checkpoint = checkpoint["state_dict"], None
            # A callback that averages weights copies them before the fit starts.
            put_weights(module, self._weights or {})
        batches = _PlannedBatches(self.stage, partial(epochs_processed, trainer))
        # With a generator of its own, starting an epoch draws nothing from the global one.
        planned = with_batches(data.loader, batches, generator=torch.Generator(), in_order=True)
        loader = capturing(planned, self._on_batch, gathers=True)
        ask_val = partial(own_copy, data.fit_data.val_collection) if data.fit_data.val else None
        supply_loaders(trainer, lambda: loader, ask_val, partial(self._process, loader))
        seed_globals(self.stage.seed)
        with data.reads.watching([]):
            data.reads.follow(data.fit_data, data.erased)
            data.children.fit(trainer, module, data.sources, checkpoint)
        self._note_hooks(module)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        require_own_optimizers(trainer, pl_module, self._data.children.parent)
        if self._weights is not None:
            put_weights(pl_module, self._weights)
        self._horizons = [horizon_of(config.scheduler) for config in trainer.lr_scheduler_configs]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
        self._weights = None
        if self._loaded:
            self._loaded.clear()
        start = Fraction(self.stage.first_epoch, self._max_epochs)
        for config, built_with in zip(trainer.lr_scheduler_configs, self._horizons, strict=True):
            scheduler = config.scheduler
            if horizon_of(scheduler) != built_with:
                warn(
                    f"{type(scheduler).__name__} now has {built_with} steps but had "
                    f"{horizon_of(scheduler)}, so the bits may not equal a fresh run's. Take its "
                    "length from trainer.estimated_stepping_batches, not from the data."
                )
            by_step = config.interval == "step" or not pl_module.automatic_optimization
            if by_step and not config.reduce_on_plateau:
                pace(scheduler, start, lambda: self._progress, partial(self._horizon, config))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        seed_globals(self.stage.seed + _HOOKS + trainer.current_epoch)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        self._note_hooks(pl_module)
        per_epoch = len(self.stage.epochs[0])
        done = trainer.current_epoch * per_epoch + batch_idx + 1
        self._progress = min(Fraction(done, per_epoch * self._max_epochs), Fraction(1))

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if batch_idx + 1 == len(self.stage.epochs[0]) and not self.hooks_acted:
            self._after_epoch = state_sum(pl_module)
        if len(self._losses) < FIRST_STEPS:
            self._losses.append(
                digest_of(outputs.get("loss") if isinstance(outputs, Mapping) else outputs)
            )
            if len(self._losses) == FIRST_STEPS:
                trained = [p for p in pl_module.parameters() if p.requires_grad]
                self.first_steps = digest_of(
                    [self._losses, trained, [*pl_module.buffers()], _schedules(trainer)]
                )
                if self.stops_early:
                    # The user's callbacks are not to hear of an exception.
                    trainer.callbacks.clear()  # type: ignore[attr-defined]
                    raise FirstStepsTaken

    def _note_hooks(self, module: Any) -> None:
        if self._after_epoch is not None:
            self.hooks_acted |= self._after_epoch != state_sum(module)
            self._after_epoch = None

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._progress = None
        if not self.stage.is_last and trainer.current_epoch + 1 >= self.stage.end_epoch:
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self.stage.is_last:
            with patched(self, on_save_checkpoint=do_nothing):
                self.checkpoint = training_state(dump_checkpoint(trainer), trainer)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        """A fit resumes from the store, never from the files that the user's callbacks save."""
        checkpoint.pop("optimizer_states", None)

    def _horizon(self, config: Any, calls: int) -> int | None:
        trainer: Any = self.trainer
        length, own = self._data.length, horizon_of(config.scheduler)
        if trainer.schedule_was_read:
            return length.schedule_steps
        if own or not length.counts_steps:
            return own
        if trainer.lightning_module.automatic_optimization:
            return length.schedule_steps // int(config.frequency)
        # A module that steps its own scheduler may do so only once an epoch.
        follows_batches = calls == self._batches_done and len(self.stage.epochs[0]) > 1
        return length.schedule_steps if follows_batches else None

    def _on_batch(self, indices: Numbers) -> None:
        self.batch_log.add_indices("train", self._data.samples, indices)
        self._data.on_batch(len(indices) * self._sharers)
        # Here and not in a hook, since the batch transfer hooks run first and may augment.
        seed_globals(self.stage.seed + _STEPPING + self._batches_done)
        self._batches_done += 1

    def _process(self, train: Any, loader: Any) -> Any:
        if loader is train:
            return loader
        data = self._data
        seed_generators(owned_generators(loader), self.stage.seed)
        return watched(loader, "validate", data.fit_data, data.erased, self.batch_log, self.trainer)


class _PlannedBatches:
    def __init__(self, stage: Stage, epoch: Callable[[], int]) -> None:
        self._stage, self._epoch = stage, epoch

    def __len__(self) -> int:
        return len(self._stage.epochs[0])

    def __iter__(self) -> Iterator[SeededBatch]:
        # Lightning starts a resumed loader before it sets the sampler's epoch, so we read it.
        stage = self._stage
        place = self._epoch() - stage.first_epoch
        # Weight averaging adds an epoch for its BatchNorm statistics, which repeats the last.
        for number, indices in enumerate(stage.epochs[min(place, len(stage.epochs) - 1)]):
            batch = SeededBatch(indices.tolist())
            batch.seed = stage.seed + _READING + place * len(self) + number
            yield batch


def _schedules(trainer: Trainer) -> Any:
    """Their settings decide later steps, which a short replay does not reach."""
    return plain([config.scheduler.state_dict() for config in trainer.lr_scheduler_configs])
