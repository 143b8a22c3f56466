"""What Lightning keeps on a module, and attaching one to a Trainer."""

from importlib import import_module
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch.optim import Optimizer

from lightning_unlearn._lightning.packages import PACKAGES
from lightning_unlearn._runtime.internals import uncompiled

TRAINER_ATTRIBUTE = "_trainer"
MODULE_ATTRIBUTES = frozenset({TRAINER_ATTRIBUTE, "_device", "_dtype", "_current_fx_name"})
"""The attributes that Lightning changes on a module while it runs it."""


def attached_trainer(module: object) -> Trainer | None:
    """The module's Trainer. The public property raises if there is none."""
    return getattr(module, TRAINER_ATTRIBUTE, None)


def compiled_in_place(given: Any) -> Any:
    """The module in what ``torch.compile`` returned, with its steps compiled, as in ``fit``."""
    module = uncompiled(given)
    for package in PACKAGES:
        is_wrapped = module is not given and isinstance(module, package.LightningModule)
        if is_wrapped and module._compiler_ctx is None:
            import_module(f"{package.__name__}.utilities.compile").from_compiled(given)
    return module


def optimizers_and_schedulers(module: LightningModule) -> tuple[list[Optimizer], list[Any]]:
    """New ones from ``configure_optimizers``, in whichever of its forms it returns them."""
    return _configure_optimizers(module.configure_optimizers())[:2]  # type: ignore[arg-type]


def attach(
    trainer: Trainer,
    module: LightningModule,
    train: Any,
    val: Any,
    datamodule: LightningDataModule | None,
) -> None:
    """Connect the module, its callbacks and the data, as ``fit`` does before it runs a hook."""
    trainer.strategy.connect(module)
    trainer._callback_connector._attach_model_callbacks()
    trainer._data_connector.attach_data(module, train, val, datamodule=datamodule)
