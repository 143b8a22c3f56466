"""Noticing whether validation has a say in training, which makes its samples part of the model."""

from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from lightning_unlearn.training.packages import classes


def is_set_up_to_steer(trainer: Any, *, checkpoints_count: bool) -> bool:
    """``checkpoints_count`` where a best checkpoint may be used in place of the final weights."""
    monitors = classes(
        "callbacks.EarlyStopping", *["callbacks.ModelCheckpoint"] * checkpoints_count
    )
    return trainer.enable_validation and (
        any(isinstance(c, monitors) and getattr(c, "monitor", None) for c in trainer.callbacks)
        or any(
            config.reduce_on_plateau or isinstance(config.scheduler, ReduceLROnPlateau)
            for config in trainer.lr_scheduler_configs
        )
    )


def controls(trainer: Any) -> list[Any]:
    """What a hook of the user's own would change in order to steer."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    numbers = [float(v) for group in groups for v in group.values() if isinstance(v, int | float)]
    return [trainer.should_stop, *numbers]
