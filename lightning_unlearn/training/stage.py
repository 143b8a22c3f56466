"""One stage of a shard in a child Trainer: given batches, fixed seeds, and a checkpoint."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch

from lightning_unlearn.errors import warn
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.training.batch_log import BatchLog
from lightning_unlearn.training.capture import SeededBatch, capturing
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.children import Children, Sources, require_own_optimizers
from lightning_unlearn.training.feed import own_copy, watched
from lightning_unlearn.training.loaders import with_batches
from lightning_unlearn.training.pacing import horizon_of, pace
from lightning_unlearn.training.packages import classes
from lightning_unlearn.training.randomness import owned_generators, seed_generators, seed_globals
from lightning_unlearn.training.recorder import RecordingCallback
from lightning_unlearn.training.stored_weights import Start, put_weights

# Kept apart so that reading a batch, its step and an epoch's hooks never share a seed.
_READING, _STEPPING, _HOOKS = (purpose << 29 for purpose in (1, 2, 3))
_RANK_STRIDE = 2**32 + 2**31 + 1_000_003
_NOT_TRAINING_STATE = ("hyper_parameters", "hparams_name", "hparams_type", "datamodule_hyper")


@dataclass
class Stage:
    """``epochs[i]`` holds the batches of epoch ``first_epoch + i``, as indices into the dataset.

    ``min_epochs`` is when every sample has been visited; no callback stops the stage before it.
    """

    seed: int
    first_epoch: int
    epochs: list[list[Numbers]]
    min_epochs: int
    is_last: bool

    @property
    def end_epoch(self) -> int:
        return self.first_epoch + len(self.epochs)

    def share_of(self, rank: int, ranks: int) -> "Stage":
        """One rank's part of every batch, with randomness of its own."""
        epochs = [[np.array_split(batch, ranks)[rank] for batch in epoch] for epoch in self.epochs]
        return replace(self, seed=self.seed + rank * _RANK_STRIDE, epochs=epochs)


@dataclass
class StageData:
    """What all stages of a fit or request share. ``sums_only`` stages make no model to judge."""

    children: Children
    sources: Sources
    census: Census
    erased: Erased
    start: Start
    schedule_steps: int
    on_batch: Callable[[int], None]
    sums_only: bool

    def __post_init__(self) -> None:
        [self.loader] = self.census.train
        self.samples = self.census.samples(self.loader)


class StageDriver(RecordingCallback):
    """The first callback, so that it saves the stage before averaged weights replace its own."""

    def __init__(self, data: StageData, stage: Stage, part: str) -> None:
        self.batch_log = BatchLog()
        self.checkpoint: dict[str, Any] = {}
        ranks = data.children.ranks
        self._sharers = ranks.size if data.children.together else 1
        self._data = data
        self.stage = stage.share_of(ranks.rank, ranks.size) if self._sharers > 1 else stage
        self._batches_done = 0
        self._progress: Fraction | None = None
        self._resumes = False
        flags, per_epoch = data.children.flags, len(stage.epochs[0])
        self._max_epochs: int = flags["max_epochs"]
        overrides = {"num_sanity_val_steps": 0, "min_epochs": stage.min_epochs}
        # The plan divides the batches, and every rank validates on all rows.
        overrides["use_distributed_sampler"] = False
        if stage.is_last:
            overrides["min_epochs"] = max(stage.min_epochs, flags["min_epochs"])
        if type(flags["val_check_interval"]) is int and flags["check_val_every_n_epoch"]:
            overrides["val_check_interval"] = min(flags["val_check_interval"], per_epoch)
        # Stopping early can cut short only the last stage, or later slices would go untrained.
        leave_out = () if stage.is_last else classes("callbacks.EarlyStopping")
        if data.sums_only:
            overrides |= {"max_epochs": 1, "min_epochs": 1, "limit_val_batches": 0}
            leave_out = classes("callbacks.EarlyStopping", "callbacks.Checkpoint")
        self.trainer = data.children.build([self], part=part, leave_out=leave_out, **overrides)
        self.trainer.schedule_steps = data.schedule_steps

    def train(self, module: Any, checkpoint: dict[str, Any] | None) -> None:
        data, trainer = self._data, self.trainer
        self._resumes = checkpoint is not None
        batches = _PlannedBatches(
            self.stage, lambda: trainer.fit_loop.epoch_progress.current.processed
        )
        # With a generator of its own, starting an epoch draws nothing from the global one.
        planned = with_batches(data.loader, batches, generator=torch.Generator(), in_order=True)
        loader = capturing(planned, self._on_batch)
        val = trainer.fit_loop.epoch_loop.val_loop._data_source
        trainer.fit_loop._data_source.dataloader = lambda: loader
        val.dataloader = lambda: own_copy(data.census.val_collection)
        val.is_defined = lambda: bool(data.census.val)
        trainer.strategy.process_dataloader = partial(self._process, loader)
        seed_globals(self.stage.seed)
        data.children.fit(trainer, module, data.sources, checkpoint)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        require_own_optimizers(trainer, pl_module, self._data.children.parent)
        if not self._resumes:
            put_weights(pl_module, self._data.start.state)
        self._horizons = [horizon_of(config.scheduler) for config in trainer.lr_scheduler_configs]

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_start(trainer, pl_module)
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
                pace(scheduler, start, lambda: self._progress, partial(self._horizon, scheduler))

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        seed_globals(self.stage.seed + _HOOKS + trainer.current_epoch)

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        per_epoch = len(self.stage.epochs[0])
        done = trainer.current_epoch * per_epoch + batch_idx + 1
        self._progress = min(Fraction(done, per_epoch * self._max_epochs), Fraction(1))

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._progress = None
        if not self.stage.is_last and trainer.current_epoch + 1 >= self.stage.end_epoch:
            trainer.should_stop = True

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if not self.stage.is_last:
            self.checkpoint = _training_state(trainer)

    def _horizon(self, scheduler: Any) -> int | None:
        trainer = self.trainer
        return self._data.schedule_steps if trainer.schedule_was_read else horizon_of(scheduler)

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
        return watched(loader, "validate", data.census, data.erased, self.batch_log, self.trainer)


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


def _training_state(trainer: Any) -> dict[str, Any]:
    """A checkpoint with nothing that would differ in a replay, such as paths."""
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
    for callback in trainer.checkpoint_callbacks:
        checkpoint["callbacks"].pop(callback.state_key, None)
    datamodule = type(trainer.datamodule).__qualname__
    return {
        key: value
        for key, value in checkpoint.items()
        if not key.startswith(_NOT_TRAINING_STATE) and key != datamodule
    }
