"""How a recipe works a ``transformers.Trainer``."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import put_weights
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.internals import is_logger
from lightning_unlearn.integrations.huggingface.models import library, model_of
from lightning_unlearn.integrations.huggingface.trainer.checks import give_data
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.settings import SETTINGS, is_display
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SourceRows
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import (
    AsLightning,
    lightning_trainer,
)
from lightning_unlearn.recipe.handles import Handle
from lightning_unlearn.recipe.run import Setup
from lightning_unlearn.recipe.step_trace import StepTrace
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Model, Store

if TYPE_CHECKING:
    from transformers import TrainerCallback

    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached
else:
    TrainerCallback = library("transformers").TrainerCallback


class TrainerHandle(Handle):
    def __init__(self, attached: Attached, setup: Setup) -> None:
        super().__init__(setup)
        self._attached, self._trainer = attached, attached.trainer
        if setup.model is None:
            setup.model = model_of(self._trainer)

    def check(self, title: str) -> None:
        own = {"model": self._trainer.model}
        for name, value in self.setup.arguments().items():
            if value is not own.get(name):
                raise UnlearnError(
                    f"{title} gave {name}= beside a {type(self._trainer).__name__}, which trains "
                    "its own model on its own datasets. Return Setup(trainer)."
                )

    @property
    def tracker(self) -> Tracker:
        return self._attached.tracker

    @property
    def store(self) -> Path:
        return self._attached.folder

    @property
    def processes(self) -> int:
        return int(self._trainer.args.world_size)

    @property
    def starts_its_processes(self) -> bool:
        return self.processes == 1

    def as_lightning(self) -> Setup:
        trainer = self._trainer
        train, validation = loaders_of(SourceRows(trainer))
        stand_ins = lightning_trainer(trainer, self.tracker), AsLightning(model_of(trainer))
        return Setup(*stand_ins, train, validation or None)

    def job(self, store: Store, *, as_fitted: bool = False) -> Job:
        give_data(job := super().job(store), SourceRows(self._trainer))
        return job

    def start_from(self, state: State) -> None:
        put_weights(model_of(self._trainer), state)

    def fit(self) -> None:
        self._trainer.train()

    def unlearn(self, ids: Any, **options: Any) -> UnlearnResult:
        return self._attached.unlearn(ids, **options)

    def replay_arguments(self) -> dict[str, Any]:
        return {"trainer": self._trainer}

    def prepare_trial(self, trace: StepTrace, output: Path, max_epochs: int | None) -> None:
        self.send_output_to(output)
        self._trainer.callback_handler.callbacks.insert(0, _Tracing(self._attached, trace))
        if max_epochs is not None:
            self._trainer.args.num_train_epochs = max_epochs

    def send_output_to(self, output: Path) -> None:
        if self.processes > 1:
            raise UnlearnError(
                f"This Trainer runs in {self.processes} processes, and a trial in a scratch store "
                "needs one. Start it with python, and without a launcher."
            )
        args, handler = self._trainer.args, self._trainer.callback_handler
        args.output_dir, args.push_to_hub, args.disable_tqdm = str(output), False, True
        handler.callbacks = [c for c in handler.callbacks if not (is_logger(c) or is_display(c))]

    def outside_state(self) -> OutsideState:
        return self._attached.outside_state()

    def recorded_settings(self, model: Model) -> list[dict[str, Any]]:
        return [model.recipe["arguments"], model.recipe[SETTINGS]]


class _Tracing(TrainerCallback):
    """No hook is given the batch, so it also stands in for ``training_step``."""

    def __init__(self, attached: Attached, trace: StepTrace) -> None:
        self._attached, self._trace, self._trainer = attached, trace, attached.trainer
        self._step = self._trainer.training_step
        vars(self._trainer)["training_step"] = self._training_step

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        fit = self._attached.fit
        self._trace.begin(fit.place if fit else (None, None))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trace.after_step(model_of(self._trainer), self._loss)

    def _training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        trainer, module = self._trainer, model_of(self._trainer)
        epoch = int(trainer.state.epoch or 0)
        self._trace.before_step(module, dict(inputs), [trainer.optimizer], epoch)
        self._loss = self._step(model, inputs, *args, **kwargs)
        self._trace.after_step(module, self._loss)
        return self._loss
