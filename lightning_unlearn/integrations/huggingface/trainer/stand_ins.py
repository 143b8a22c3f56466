"""A Trainer and its model as Lightning's, which requests and replays take."""

from typing import Any

import lightning as L

from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._runtime.internals import share_layers
from lightning_unlearn.callbacks import LineageCallback


class AsLightning(L.LightningModule):
    """Has the very layers of a model, under the same names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        share_layers(self, model)
        vars(self)["stands_for"] = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["stands_for"](*args, **kwargs)


def lightning_trainer(trainer: Any, tracker: Tracker) -> L.Trainer:
    args, device = trainer.args, next(trainer.model.parameters()).device
    return L.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        precision="bf16-mixed" if args.bf16 else "32-true",
        callbacks=[LineageCallback(tracker.folder, name=tracker.name, **vars(tracker.id_columns))],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=not args.disable_tqdm,
    )
