"""Serving ``lightning.pytorch`` and ``pytorch_lightning``, whose classes are distinct."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning

from lightning_unlearn.errors import UnlearnError

PACKAGES = (lightning.pytorch, pytorch_lightning)

if TYPE_CHECKING:
    Callback = lightning.pytorch.Callback
else:

    class Callback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        """A callback that the Trainers of both packages accept."""


def classes(*paths: str) -> tuple[type, ...]:
    """Both packages' classes at paths such as ``"callbacks.Timer"``, for ``isinstance``."""
    return tuple(_resolve(package.__name__, path) for package in PACKAGES for path in paths)


def from_package_of(trainer: object, path: str) -> Any:
    for package in PACKAGES:
        if isinstance(trainer, package.Trainer):
            return _resolve(package.__name__, path)
    raise UnlearnError(f"Expected a Lightning Trainer, not a {type(trainer).__name__}.")


def callbacks_of(trainer: lightning.pytorch.Trainer) -> list[Any]:
    """A connector sets ``trainer.callbacks``, so type checkers do not know of it."""
    return list(vars(trainer)["callbacks"])


def _resolve(package: str, path: str) -> Any:
    module, _, name = f"{package}.{path}".rpartition(".")
    return getattr(import_module(module), name)


def require_supported_strategy(trainer: lightning.pytorch.Trainer) -> None:
    """Others keep weights or state where they cannot be hashed or put back."""
    strategy = trainer.strategy
    is_single = isinstance(strategy, classes("strategies.SingleDeviceStrategy"))
    is_ddp = type(strategy) in classes("strategies.DDPStrategy")
    if not (is_single or is_ddp or splits_weights(trainer)):
        raise UnlearnError(
            f"The strategy {type(strategy).__name__} is not supported: its weights and state "
            "cannot be recorded. Use one device, strategy='ddp', 'ddp_spawn' or 'fsdp', or a "
            "ModelParallelStrategy."
        )
    if is_fsdp1(trainer) and not vars(strategy)["kwargs"]["use_orig_params"]:
        raise UnlearnError(
            "FSDPStrategy(use_orig_params=False) is not supported: it takes the parameters out of "
            "the module. Leave that argument at Lightning's default."
        )


def is_fsdp1(trainer: lightning.pytorch.Trainer) -> bool:
    return isinstance(trainer.strategy, classes("strategies.FSDPStrategy"))


def splits_weights(trainer: lightning.pytorch.Trainer) -> bool:
    """Whether each rank holds only a part of the model."""
    kinds = classes("strategies.FSDPStrategy", "strategies.ModelParallelStrategy")
    return isinstance(trainer.strategy, kinds)


def require_whole_weights(trainer: lightning.pytorch.Trainer, what: str) -> None:
    if splits_weights(trainer):
        raise UnlearnError(
            f"{what} needs the whole model on each rank, and {type(trainer.strategy).__name__} "
            "splits it. Use one device or strategy='ddp' for that. Under FSDP, LineageCallback "
            "and method='retrain' work."
        )


def require_one_process(trainer: lightning.pytorch.Trainer) -> None:
    if not isinstance(trainer.strategy, classes("strategies.SingleDeviceStrategy")):
        raise UnlearnError(
            f"The strategy {type(trainer.strategy).__name__} is not supported here: this runs in "
            "one process on one device. Use Trainer(devices=1, strategy='auto')."
        )
