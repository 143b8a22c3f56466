"""What a ``training_step`` finds around it when it runs outside Lightning's loop.

The step is called for its loss alone, so logging, metrics and optimisers must do nothing.
"""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric

from lightning_unlearn._lightning.internals import (
    TRAINER_ATTRIBUTE,
    attached_trainer,
    optimizers_and_schedulers,
)
from lightning_unlearn._runtime.internals import metric_counters
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn.errors import UnlearnError

_WITHOUT_A_TRAINER = {
    **dict.fromkeys(("current_epoch", "global_step", "global_rank", "local_rank"), 0),
    **dict.fromkeys(("max_epochs", "world_size", "num_devices", "accumulate_grad_batches"), 1),
    "is_global_zero": True,
    "is_last_batch": False,
    "max_steps": -1,
    "datamodule": None,
}


class _NoTrainer(UnlearnError, AttributeError):
    pass


class _StepTaken(BaseException):
    """Ends a manual step at its update. No ``except Exception`` in the step can swallow it."""


class TrainerStandIn:
    """Answers as the module's Trainer would at the end of training, and lets nothing be changed."""

    training, validating, testing, predicting = True, False, False, False
    sanity_checking = evaluating = False
    # Only schedulers ask, and the real property would load the training data.
    estimated_stepping_batches = 1000

    def __init__(self, module: Any, trainer: Trainer | None = None) -> None:
        self.lightning_module, self._real = module, trainer
        self.logger = DummyLogger()
        self.loggers = [self.logger]
        if trainer is not None and not trainer.global_step:
            # In a new process, a warm-up of the loss's terms must not start over.
            self.current_epoch = max((trainer.max_epochs or 1) - 1, 0)
            self.global_step = max(trainer.max_steps, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_real":
            raise AttributeError(name)
        if self._real is not None:
            return getattr(self._real, name)
        if name in _WITHOUT_A_TRAINER:
            return _WITHOUT_A_TRAINER[name]
        raise _NoTrainer(
            f"{type(self.lightning_module).__name__} reads self.trainer.{name}, but has no "
            "Trainer. Set model.trainer = trainer, or pass task= with loss(model, batch)."
        )

    @cached_property
    def _configured(self) -> tuple[Any, ...]:
        return optimizers_and_schedulers(self.lightning_module)

    @property
    def optimizers(self) -> list[Any]:
        """New ones, so the state of those that trained is out of the step's reach."""
        return self._configured[0]

    @cached_property
    def lr_scheduler_configs(self) -> list[LRSchedulerConfig]:
        schedulers = [s["scheduler"] if isinstance(s, dict) else s for s in self._configured[1]]
        for scheduler in schedulers:
            scheduler.step = do_nothing
        return [LRSchedulerConfig(scheduler) for scheduler in schedulers]


@contextmanager
def outside_the_loop(
    model: Any, trainer: Trainer | None = None, log: Callable[..., None] = do_nothing
) -> Iterator[None]:
    """Give the module a stand-in Trainer, and discard what it counts or collects.

    ``log`` gets each name and value that it logs.
    """

    def log_dict(values: Any, *args: Any, **kwargs: Any) -> None:
        for name, value in values.items() if isinstance(values, Mapping) else ():
            log(name, value)

    attached: Any = attached_trainer(model)
    if isinstance(attached, TrainerStandIn) and trainer is None:
        stand_in = attached
    else:
        stand_in = TrainerStandIn(model, trainer or attached)
    with ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, Metric):
                stack.enter_context(patched(module, **_copied_state(module)))
            elif module is model or TRAINER_ATTRIBUTE in vars(module):
                # A step that appends its loss to a list would keep every graph alive.
                own: dict[str, Any] = {
                    k: list(v) for k, v in vars(module).items() if type(v) is list
                }
                silent = {"log": log, "log_dict": log_dict, "print": do_nothing}
                if TRAINER_ATTRIBUTE in vars(module):
                    own |= {TRAINER_ATTRIBUTE: stand_in, "optimizers": _optimizers_of(stand_in)}
                stack.enter_context(patched(module, **silent, **own))
        yield


def manual_loss(model: nn.Module, step: Callable[[], Any]) -> Any:
    """The loss that a manually optimised step differentiates before its update."""
    optimizers: Any = model.trainer.optimizers  # type: ignore[union-attr]
    losses: list[Tensor] = []
    updated = False

    def backward(loss: Tensor, *args: Any, **kwargs: Any) -> None:
        if updated:
            raise UnlearnError(
                f"{type(model).__name__}.training_step gives its {len(optimizers)} optimisers "
                "different losses, so it has no one loss to unlearn by. Pass task=, an object "
                "with loss(model, batch) and predict(model, batch)."
            )
        losses.append(loss)

    def update(closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        nonlocal updated
        if closure is not None:
            closure()
        if len(optimizers) == 1:
            raise _StepTaken
        updated = True

    idle = dict.fromkeys(("toggle_optimizer", "untoggle_optimizer", "clip_gradients"), do_nothing)
    output = None
    with ExitStack() as stack:
        stack.enter_context(patched(model, manual_backward=backward, **idle))
        stack.enter_context(patched(model, toggled_optimizer=nullcontext))
        for optimizer in optimizers:
            inert = {"step": update, "zero_grad": do_nothing, "toggle_model": nullcontext}
            stack.enter_context(patched(optimizer, optimizer=optimizer, **inert))
        stack.enter_context(_Intercepting(backward))
        try:
            output = step()
        except _StepTaken:
            output = None
    return sum(losses[1:], losses[0]) if losses else output


class _Intercepting(TorchFunctionMode):
    """Catches a bare ``loss.backward()``."""

    def __init__(self, backward: Callable[..., None]) -> None:
        super().__init__()
        self._backward = backward

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return (self._backward if func is Tensor.backward else func)(*args, **(kwargs or {}))


def _optimizers_of(trainer: TrainerStandIn) -> Callable[..., Any]:
    def optimizers(use_pl_optimizer: bool = True) -> Any:
        return trainer.optimizers[0] if len(trainer.optimizers) == 1 else trainer.optimizers

    return optimizers


def _copied_state(metric: Metric) -> dict[str, Any]:
    state = {
        name: value.clone() if isinstance(value, Tensor) else copy.copy(value)
        for name, value in metric.metric_state.items()
    }
    return state | metric_counters(metric)
