"""A Trainer and its model as Lightning's, which requests and replays take."""

from typing import Any

import lightning as L

from lightning_unlearn.callbacks import LineageCallback
from lightning_unlearn.training.tracking import Tracking


class AsLightning(L.LightningModule):
    """Has the very layers of a model, under the same names."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")
        vars(self).update({name: vars(model)[name] for name in shared}, stands_for=model)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["stands_for"](*args, **kwargs)


def lightning_trainer(trainer: Any, tracking: Tracking) -> L.Trainer:
    args, device = trainer.args, next(trainer.model.parameters()).device
    return L.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        precision="bf16-mixed" if args.bf16 else "32-true",
        callbacks=[LineageCallback(tracking.folder, name=tracking.name, **vars(tracking.naming))],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=not args.disable_tqdm,
    )
