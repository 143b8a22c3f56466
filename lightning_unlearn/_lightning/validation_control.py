"""Noticing whether validation has a say in training, which makes its samples part of the model."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_unlearn._lightning.packages import callbacks_of, classes


def is_set_up_to_steer(trainer: Trainer, *, checkpoints_count: bool) -> bool:
    """``checkpoints_count`` where a best checkpoint may be used in place of the final weights."""
    monitors = classes(
        "callbacks.EarlyStopping", *["callbacks.ModelCheckpoint"] * checkpoints_count
    )
    return trainer.enable_validation and (
        any(isinstance(c, monitors) and getattr(c, "monitor", None) for c in callbacks_of(trainer))
        or any(
            config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
            for config in trainer.lr_scheduler_configs
        )
    )


def controls(trainer: Trainer) -> list[Any]:
    """What a hook of the user's own would change in order to steer."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    numbers = [float(v) for group in groups for v in group.values() if isinstance(v, int | float)]
    return [trainer.should_stop, *numbers, state_sum(trainer.lightning_module)]


@torch.no_grad()
def state_sum(module: nn.Module) -> str:
    """Changes when the weights or buffers do, and is far quicker than their hash."""
    tensors = [*(p for p in module.parameters() if p.requires_grad), *module.buffers()]
    dense = (t for t in tensors if not (nn.parameter.is_lazy(t) or t.is_quantized))
    return repr([tensor.sum().item() for tensor in dense])
