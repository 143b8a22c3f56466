"""Showing many stages as one training: one bar, one run in each logger, one ``trainer.state``."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.integrations.huggingface.internals import is_logger
from lightning_unlearn.integrations.huggingface.models import library
from lightning_unlearn.integrations.huggingface.sisa.plan import Stint
from lightning_unlearn.integrations.huggingface.trainer.settings import is_display

if TYPE_CHECKING:
    from transformers import Trainer


class Progress:
    """``logged`` is false for training that is only a check, which just shows its bar."""

    def __init__(self, trainer: Trainer, visits: int, title: str, *, logged: bool) -> None:
        self._trainer, self._logged, callbacks = trainer, logged, trainer.callback_handler.callbacks
        self._loggers = [c for c in callbacks if is_logger(c) and logged]
        self._prints = trainer.is_local_process_zero() and any(map(is_display, callbacks))
        hidden = trainer.args.disable_tqdm or not self._prints
        self._bar = tqdm(total=visits, desc=title, unit=" rows", unit_scale=True, disable=hidden)
        self._state = library("transformers").TrainerState(
            is_local_process_zero=trainer.is_local_process_zero(),
            is_world_process_zero=trainer.is_world_process_zero(),
        )
        self._began, self._loss = time.perf_counter(), 0.0

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar:
            self._tell("on_train_begin")
            yield

    def step(self, visits: float) -> None:
        self._state.global_step += 1
        self._bar.update(min(visits, self._bar.total - self._bar.n))

    def log(self, logs: dict[str, Any], stint: Stint, steps: int) -> None:
        if "train_loss" in logs:
            # The summary of one stage. That of all follows at the end.
            self._loss += logs["train_loss"] * steps
            logs = {"shard_loss": logs["train_loss"]}
        self._log(logs | {"shard": stint.shard, "slice": stint.slice})

    def finish(self) -> Any:
        """Once the model has the merged adapter. Returns what ``Trainer.train`` does."""
        state = self._trainer.state = self._state
        state.max_steps, loss = state.global_step, self._loss / max(state.global_step, 1)
        metrics = {"train_runtime": round(time.perf_counter() - self._began, 4), "train_loss": loss}
        self._log(metrics)
        self._tell("on_train_end")
        return library("transformers.trainer_utils").TrainOutput(state.global_step, loss, metrics)

    def _log(self, logs: dict[str, Any]) -> None:
        self._state.log_history.append(logs | {"step": self._state.global_step})
        self._tell("on_log", logs=dict(logs))
        if self._prints and self._logged:
            shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in logs.items()}
            tqdm.write(str(shown))

    def _tell(self, event: str, **details: Any) -> None:
        trainer, handler = self._trainer, self._trainer.callback_handler
        control = library("transformers").TrainerControl()
        with isolated(), patched(handler, callbacks=self._loggers):
            handler.call_event(event, trainer.args, self._state, control, **details)
