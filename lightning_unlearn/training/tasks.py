"""How a loss and predictions are had from a model and a batch."""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.training.patching import do_nothing, patched


@runtime_checkable
class Task(Protocol):
    def loss(self, model: Any, batch: Any) -> Tensor:
        """The batch's mean loss."""

    def predict(self, model: Any, batch: Any) -> Any:
        """The model's outputs, a row a sample."""


class ModuleTask:
    """The default task: the module's own ``training_step`` and ``forward``."""

    def loss(self, model: Any, batch: Any) -> Tensor:
        step = getattr(model, "training_step", None)
        if step is None:
            raise UnlearnError(
                f"{type(model).__name__} has no training_step to take a loss from. "
                "Pass task=, an object with loss(model, batch) and predict(model, batch)."
            )
        arguments = (batch, 0) if len(inspect.signature(step).parameters) > 1 else (batch,)
        # Logging works only inside one of Lightning's own loops.
        with patched(model, log=do_nothing, log_dict=do_nothing):
            output = step(*arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if not isinstance(loss, Tensor):
            raise UnlearnError(
                f"{type(model).__name__}.training_step returned {type(output).__name__}, "
                "not a loss. Return the loss, or pass task= with loss(model, batch)."
            )
        return loss

    def predict(self, model: nn.Module, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return model(**batch)
        return model(batch[0] if isinstance(batch, list | tuple) else batch)
