"""A Trainer and its model as Lightning's, which requests and replays take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import lightning as L
from torch import nn

from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._runtime.internals import share_layers
from lightning_unlearn.callbacks.base import LearnerCallback
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.integrations.huggingface.trainer.processes import (
    place_of,
    require_supported_processes,
)

if TYPE_CHECKING:
    from transformers import Trainer


class AsLightning(L.LightningModule):
    """Has the very layers of a model, under the same names."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        share_layers(self, model)
        vars(self)["stands_for"] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["stands_for"](*args, **kwargs)


def lightning_trainer(trainer: Trainer, tracker: Tracker) -> L.Trainer:
    require_supported_processes(trainer)
    args, device = trainer.args, next(model_of(trainer).parameters()).device
    stand_in = L.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        precision="bf16-mixed" if args.bf16 else "32-true",
        callbacks=[LearnerCallback(tracker)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=not args.disable_tqdm,
    )
    # Accelerate has connected the processes, so Lightning only needs to know its place among them.
    vars(stand_in.strategy).update(place_of(trainer))
    return stand_in
