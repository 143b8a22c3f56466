"""One stage of a shard: the user's own Trainer, on that stage's rows alone."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn._lightning.validation_control import state_sum
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import seed_globals
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.integrations.huggingface.internals import (
    drop_wrapper,
    fresh_loaders,
    is_logger,
    is_users,
)
from lightning_unlearn.integrations.huggingface.models import library, model_of
from lightning_unlearn.integrations.huggingface.sisa.plan import Stint, batch_size_of
from lightning_unlearn.integrations.huggingface.sisa.progress import Progress
from lightning_unlearn.integrations.huggingface.trainer.own_loaders import attributes_kept
from lightning_unlearn.integrations.huggingface.trainer.redo import repeating
from lightning_unlearn.integrations.huggingface.trainer.settings import is_display
from lightning_unlearn.sisa.stage import FIRST_STEPS

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback
else:
    TrainerCallback = library("transformers").TrainerCallback


class Stage(TrainerCallback):
    """Drives the Trainer through one stint, from the weights that its model has.

    Attributes:
        moments: The optimiser's state, which passes from a stage to the shard's next.
        first_steps: A hash of what the first few steps gave.
        hooks_acted: Whether a callback changed the weights between two steps.
        stops_early: End after those few steps.
    """

    def __init__(self, trainer: Trainer, stint: Stint, shards: int, progress: Progress) -> None:
        self._trainer, self.stint, self._shards, self._progress = trainer, stint, shards, progress
        self.moments: dict[int, Any] = {}
        self.first_steps: str | None = None
        self.hooks_acted = self.stops_early = False
        self.steps = 0
        self._has_hooks = any(map(is_users, [trainer, *trainer.callback_handler.callbacks]))
        self._after_step: str | None = None

    @contextmanager
    def in_charge(self, dataset: Any, folder: Path, left_out: list[Any]) -> Iterator[None]:
        """For one call of ``train``. Nothing that it leaves in the Trainer outlasts the block."""
        trainer, handler = self._trainer, self._trainer.callback_handler
        silenced = (is_logger, is_display, lambda c: any(c is other for other in left_out))
        callbacks = [c for c in handler.callbacks if not any(test(c) for test in silenced)]
        own = {
            "train_dataset": dataset,
            "eval_dataset": None,
            "create_scheduler": partial(self._schedule, trainer.create_scheduler),
            **fresh_loaders(),
        }
        with (
            repeating(trainer, folder, None),
            attributes_kept(trainer),
            attributes_kept(handler),
            patched(trainer.args, **self._arguments(len(dataset))),
        ):
            vars(trainer).update(own)
            handler.callbacks = [self, *callbacks]
            seed_globals(self.stint.seed)
            try:
                yield
                self._note_hooks()
                self.moments = self._moments()
            finally:
                drop_wrapper(trainer)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.moments:
            optimizer: Any = self._trainer.optimizer
            optimizer.load_state_dict(optimizer.state_dict() | {"state": self.moments})

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._note_hooks()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._has_hooks and not self.hooks_acted:
            self._after_step = state_sum(model_of(self._trainer))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.steps += 1
        self._progress.step(self.stint.visits / state.max_steps)
        if self.steps == FIRST_STEPS:
            trained = [p for p in model_of(self._trainer).parameters() if p.requires_grad]
            self.first_steps = digest_of([trained, self._moments()])
            control.should_training_stop |= self.stops_early

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._progress.log(kwargs["logs"], self.stint, self.steps)

    def _moments(self) -> dict[int, Any]:
        optimizer: Any = self._trainer.optimizer
        return dict(optimizer.state_dict()["state"])

    def _note_hooks(self) -> None:
        if self._after_step is not None:
            self.hooks_acted |= self._after_step != state_sum(model_of(self._trainer))
            self._after_step = None

    def _arguments(self, rows: int) -> dict[str, Any]:
        args, stint = self._trainer.args, self.stint
        strategies = library("transformers.trainer_utils")
        # Below 1 it is a share of the schedule, and from 1 up a count of all shards' steps.
        warmup = args.warmup_steps
        return {
            "num_train_epochs": stint.epochs,
            "max_steps": stint.steps,
            "warmup_steps": math.ceil(warmup / self._shards) if warmup >= 1 else warmup,
            "dataloader_drop_last": args.dataloader_drop_last and rows >= batch_size_of(args),
            "eval_strategy": strategies.IntervalStrategy.NO,
            "eval_on_start": False,
            "save_strategy": strategies.SaveStrategy.NO,
        }

    def _schedule(self, create: Any, num_training_steps: int, *args: Any, **kwargs: Any) -> Any:
        """The whole shard's schedule, at the point where this stage takes over."""
        begin, end = self.stint.schedule
        whole = round(num_training_steps / (end - begin))
        created = create(whole, *args, **kwargs)
        scheduler: Any = self._trainer.lr_scheduler
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(min(round(begin * whole), whole - num_training_steps)):
                scheduler.step()
        return created
