"""A LightningModule around a Hugging Face model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import count_rows
from lightning_unlearn.functional.gradients import trainable
from lightning_unlearn.integrations.huggingface.batches import Batch, Row
from lightning_unlearn.integrations.huggingface.exports import save_pretrained
from lightning_unlearn.integrations.huggingface.models import (
    Processor,
    ensemble_in,
    inputs_for,
    is_peft,
    library,
    model_in,
    without_peft,
)
from lightning_unlearn.integrations.huggingface.tasks import ClassifierTask, task_for
from lightning_unlearn.integrations.huggingface.tasks.text import TextTask

if TYPE_CHECKING:
    from peft import PeftConfig
    from transformers import PreTrainedModel


class HFModule(LightningModule):
    """Fine-tunes a language model, a classifier or Whisper with AdamW.

    Calling it with a batch's fields gives the logits. Requests and ``evaluate`` use its task.

    Args:
        model: A transformers model, or a PEFT model around one.
        processor: Its tokenizer, image processor or processor.
        task: How rows become batches, and batches a loss. By default, the one that fits the model.
        lora: Freeze the model and train an adapter: a rank, or a PEFT config.
        lr: The learning rate.
        weight_decay: AdamW's weight decay.
        schedule: The name of one of transformers' learning-rate schedules, such as ``"linear"``.
        warmup_steps: How many steps the learning rate rises for.

    Raises:
        UnlearnError: If ``model`` is no Hugging Face model, no built-in task fits it, or ``lora``
            cannot be added to it.
    """

    returns_logits = True

    def __init__(
        self,
        model: nn.Module,
        processor: Processor | None = None,
        *,
        task: Any = None,
        lora: int | PeftConfig | None = None,
        lr: float = 1e-4,
        weight_decay: float = 0.0,
        schedule: str = "constant_with_warmup",
        warmup_steps: int = 0,
    ) -> None:
        super().__init__()
        if isinstance(model, str | os.PathLike) or model_in(model) is not model:
            raise UnlearnError(
                f"model is a {type(model).__name__}. Pass the Hugging Face model itself, as from "
                "AutoModelForCausalLM.from_pretrained(name)."
            )
        self.unlearning_task = task or task_for(model, processor)
        if task is not None and processor is not None:
            raise UnlearnError("Got both a processor and task=. Give the processor to the task.")
        is_classifier = isinstance(self.task, ClassifierTask)
        if is_classifier:
            _require_pad_token(without_peft(model))
        self.model = (model if lora is None else _with_adapter(model, lora, is_classifier)).train()
        self.lr, self.weight_decay = lr, weight_decay
        self.schedule, self.warmup_steps = schedule, warmup_steps

    @property
    def task(self) -> Any:
        """The task that encodes this module's rows and computes its loss."""
        return self.unlearning_task

    def forward(self, input_ids: Tensor | None = None, /, **batch: Any) -> Tensor:
        if input_ids is not None:
            batch[without_peft(self.model).main_input_name] = input_ids
        logits: Tensor = self.model(**inputs_for(self.model, batch)).logits
        return logits

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        return self._logged_loss("train_loss", batch)

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._logged_loss("val_loss", batch)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self._logged_loss("test_loss", batch)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        return self.task.predict(self, batch)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        weights = trainable(self).values()
        optimizer = torch.optim.AdamW(weights, self.lr, weight_decay=self.weight_decay)
        # Counting the steps reads the loader, which a stream could not bear.
        steps = None if "constant" in self.schedule else self.trainer.estimated_stepping_batches
        scheduler = library("transformers").get_scheduler(
            self.schedule, optimizer, self.warmup_steps, steps
        )
        return {
            "optimizer": optimizer,
            "lr_scheduler": {"scheduler": scheduler, "interval": "step"},
        }

    def loader(self, rows: Iterable[Row], batch_size: int = 8, **options: Any) -> DataLoader[Any]:
        """Encode raw rows with the module's task, and batch them.

        Args:
            rows: A list of dicts, or one split of a data set.
            batch_size: The rows in a batch.
            **options: Column names for the task's ``encode``, and options of ``DataLoader``.

        Returns:
            A loader whose batches keep the rows' other columns, such as their ids.

        Raises:
            UnlearnError: If a column is missing, or a row cannot be encoded.
        """
        loader: DataLoader[Any] = self.task.loader(rows, batch_size, **options)
        return loader

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate with the model, or after SISA with the whole ensemble.

        Args:
            *args: Passed to transformers' ``generate``.
            **kwargs: Passed to transformers' ``generate``.

        Returns:
            What transformers' ``generate`` returns: by default, the tokens.

        Raises:
            UnlearnError: If an ensemble is given one model's cache or encoder outputs.
        """
        return (ensemble_in(self) or model_in(self)).generate(*args, **kwargs)

    def answer(self, prompts: Sequence[str], **options: Any) -> list[str]:
        """Answer prompts with a language model.

        Args:
            prompts: The questions, without any template around them.
            **options: ``batch_size``, and options of ``generate``. Decoding is greedy by default.

        Returns:
            The answer to each prompt.

        Raises:
            UnlearnError: If the model is no language model, or the module has no tokenizer.
        """
        if not isinstance(self.task, TextTask):
            raise UnlearnError(
                f"A {type(self.task).__name__} takes no prompts. Call the module with a batch."
            )
        return self.task.answer(self, prompts, **options)

    def save_pretrained(self, folder: str | os.PathLike[str], **options: Any) -> list[Path]:
        """Save the model for ``from_pretrained``, and record the files in the store.

        Args:
            folder: Where to save it.
            **options: Those of the function ``save_pretrained``, such as ``merge``.

        Returns:
            The folders that were written: one, or one for each member of an ensemble.

        Raises:
            UnlearnError: If the function ``save_pretrained`` does.
        """
        return save_pretrained(self, folder, **options)

    def _logged_loss(self, name: str, batch: Batch) -> Tensor:
        loss: Tensor = self.task.loss(self, batch)
        self.log(name, loss, batch_size=count_rows(batch), prog_bar=True)
        return loss


def _require_pad_token(classifier: PreTrainedModel) -> None:
    """A decoder classifies by a row's last token, which it finds by the padding after it."""
    if hasattr(classifier, "score") and classifier.config.pad_token_id is None:
        raise UnlearnError(
            f"{type(classifier).__name__} has no pad token in its config, so it cannot take a "
            "batch. Set model.config.pad_token_id = tokenizer.pad_token_id."
        )


def _with_adapter(model: nn.Module, lora: int | PeftConfig, is_classifier: bool) -> nn.Module:
    peft = library("peft")
    if is_peft(model):
        raise UnlearnError(
            "The model already has an adapter, so lora= cannot add one. Leave lora= out to train "
            "that adapter, or merge it first with merge_and_unload()."
        )
    if type(lora) is int and lora > 0:
        layers = {type(module).__name__ for module in model.modules()}
        lora = peft.LoraConfig(
            r=lora,
            lora_alpha=2 * lora,
            target_modules="all-linear",
            fan_in_fan_out="Conv1D" in layers,
            # A new classifier's head is untrained, so it is trained whole.
            modules_to_save=["classifier", "score"] if is_classifier else None,
        )
    if not isinstance(lora, peft.PeftConfig):
        raise UnlearnError(f"lora={lora!r} cannot be used. Pass a rank above 0, or a PEFT config.")
    return peft.get_peft_model(model, lora)
