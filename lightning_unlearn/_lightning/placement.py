"""Running a module on a Trainer's device and at its precision, outside any of its loops."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import nn

from lightning_unlearn._lightning.packages import from_package_of
from lightning_unlearn._lightning.stand_ins import outside_the_loop
from lightning_unlearn.functional.batches import copied_batch


class Placement:
    """Does to a module and its batches what ``trainer.fit`` would."""

    def __init__(self, trainer: Trainer, module: nn.Module, datamodule: Any = None) -> None:
        self._trainer, self._module, self._datamodule = trainer, module, datamodule
        self._plugin, self._device = trainer.precision_plugin, trainer.strategy.root_device

    @contextmanager
    def active(self) -> Iterator[None]:
        """Move and convert the module. It goes back to its own device afterwards."""
        module = self._module
        home = next((parameter.device for parameter in module.parameters()), self._device)
        try:
            self._plugin.convert_module(module.to(self._device))
            with outside_the_loop(module, self._trainer):
                yield
        finally:
            module.to(home)

    def precision(self) -> AbstractContextManager[Any]:
        """Opened anew for each pass: autocast keeps its casts of the weights until it closes."""
        context: AbstractContextManager[Any] = self._plugin.forward_context()
        return context

    def place(self, batch: Any) -> Any:
        """A copy of the batch on the device, after the transfer hooks."""
        batch = self._hook(
            "on_before_batch_transfer", self._plugin.convert_input(copied_batch(batch))
        )
        if hasattr(self._module, "transfer_batch_to_device"):
            batch = self._hook("transfer_batch_to_device", batch, self._device)
        else:
            batch = move_data_to_device(batch, self._device)
        return self._hook("on_after_batch_transfer", batch)

    def _hook(self, name: str, batch: Any, *args: Any) -> Any:
        owner: Any = self._module
        if self._datamodule is not None:
            overrides = from_package_of(self._trainer, "utilities.model_helpers.is_overridden")
            owner = self._datamodule if overrides(name, self._datamodule) else owner
        return getattr(owner, name)(batch, *args, 0) if hasattr(owner, name) else batch
