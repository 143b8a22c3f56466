"""How a loss and predictions are had from a model and a batch."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_unlearn._lightning.stand_ins import manual_loss, outside_the_loop
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import steady_training


@runtime_checkable
class Task(Protocol):
    def loss(self, model: Any, batch: Any) -> Tensor:
        """The batch's mean loss."""

    def predict(self, model: Any, batch: Any) -> Any:
        """The model's outputs, a row a sample."""


def task_of(model: nn.Module) -> Task | None:
    """The task that a module, or a member of an ensemble, carries as ``unlearning_task``."""
    tasks = (getattr(module, "unlearning_task", None) for module in model.modules())
    return next((task for task in tasks if task is not None), None)


class ModuleTask:
    """The default task: the module's own ``training_step`` and ``forward``.

    The step runs for its loss alone. It logs nothing, its metrics keep their state, and under
    manual optimisation it ends where it would update the weights.

    Args:
        from_step: Predict what the step hands to its loss function, and not by ``forward``. That
            is also done when ``forward`` is missing or rejects the batch.
    """

    def __init__(self, *, from_step: bool = False) -> None:
        self._from_step = from_step
        self._needs_training_mode = False

    def loss(self, model: Any, batch: Any) -> Tensor:
        if not hasattr(model, "training_step"):
            raise UnlearnError(
                f"{type(model).__name__} has no training_step to take a loss from. "
                "Pass task=, an object with loss(model, batch) and predict(model, batch)."
            )
        if self._needs_training_mode:
            with steady_training(model):
                return _step_loss(model, batch)

        def in_training_mode() -> Tensor:
            # Detectors, for one, return their losses only in training mode.
            with steady_training(model):
                loss = _step_loss(model, batch)
            self._needs_training_mode = True
            return loss

        return _first_that_works(partial(_step_loss, model, batch), in_training_mode)

    def predict(self, model: nn.Module, batch: Any) -> Any:
        def forward() -> Any:
            if isinstance(batch, Mapping):
                return model(**batch)
            return model(batch[0] if isinstance(batch, list | tuple) else batch)

        def from_step() -> Tensor:
            with _LossInputs() as seen:
                self.loss(model, batch)
            if len(seen.outputs) != 1:
                raise UnlearnError(
                    f"{type(model).__name__}.training_step calls no single known loss function, so "
                    "its predictions cannot be read. Pass task= with predict(model, batch)."
                )
            return seen.outputs[0]

        return from_step() if self._from_step else _first_that_works(forward, from_step)


def _first_that_works(usual: Callable[[], Any], other: Callable[[], Any]) -> Any:
    """If both fail, the usual way's error is the one that a user can make sense of."""
    try:
        return usual()
    except Exception as error:
        try:
            return other()
        except Exception:
            raise error from error.__cause__


def run_step(model: Any, name: str, batch: Any, index: int = 0) -> Any:
    """Call a step with the arguments that it takes. Manual optimisation ends before its update."""
    method = getattr(model, name)
    names = list(inspect.signature(method).parameters)
    if names[:1] == ["dataloader_iter"]:
        step = partial(method, iter([(batch, index, 0)]))
    else:
        step = partial(
            method, *(batch, index, 0)[: 3 if "dataloader_idx" in names else min(len(names), 2)]
        )
    is_manual = name == "training_step" and not getattr(model, "automatic_optimization", True)
    return manual_loss(model, step) if is_manual else step()


def target_field(model: Any, batch: Any) -> Hashable:
    """The key or position of the field that the step gives its loss function as the target."""
    fields = dict(enumerate(batch)) if isinstance(batch, list | tuple) else batch
    if not isinstance(fields, Mapping):
        return None
    fields = {key: value.clone() for key, value in fields.items() if isinstance(value, Tensor)}
    with _LossInputs() as seen:
        ModuleTask().loss(model, batch)
    for key, value in fields.items() if len(seen.targets) == 1 else ():
        if value.flatten().to(seen.targets[0]).equal(seen.targets[0].flatten()):
            return key
    return None


def _step_loss(model: Any, batch: Any) -> Tensor:
    with outside_the_loop(model):
        output = run_step(model, "training_step", batch)
    loss = output.get("loss") if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor):
        raise UnlearnError(
            f"{type(model).__name__}.training_step returned {type(output).__name__}, "
            "not a loss. Return the loss, or pass task= with loss(model, batch)."
        )
    return loss


class _LossInputs(TorchFunctionMode):
    """Collects the predictions and targets that are passed to PyTorch's loss functions."""

    _LOSSES = (
        F.cross_entropy,
        F.nll_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
        F.mse_loss,
        F.l1_loss,
        F.smooth_l1_loss,
        F.huber_loss,
    )

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []
        self.targets: list[Tensor] = []

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in self._LOSSES:
            self.outputs.append(args[0])
            self.targets.append(args[1])
        return func(*args, **(kwargs or {}))
