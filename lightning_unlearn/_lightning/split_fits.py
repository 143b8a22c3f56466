"""Fitting a module again whose weights a strategy has split, which Lightning can do only once."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch.distributed
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._runtime.internals import tree_map
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn._weights.split.modules import is_split, outermost
from lightning_unlearn._weights.split.tensors import as_dtensor, as_split
from lightning_unlearn._weights.stored import put_weights, state_of
from lightning_unlearn.errors import UnlearnError

_RESTORERS_HOOK = "on_load_checkpoint"
_interrupted: Remembered[list[Callable[[nn.Module], Any]]] = Remembered()


def split_as_for_a_fit(trainer: Trainer, module: LightningModule) -> None:
    """For the module that is attached to a connected Trainer."""
    if not is_split(module):
        internals.build_and_split(trainer)
    trainer.strategy.model = outermost(module)


def require_fitting_strategy(trainer: Trainer, module: nn.Module) -> None:
    name = type(module).__name__
    if is_split(module) and not splits_weights(trainer):
        raise UnlearnError(
            f"This {name} is split among ranks, and {type(trainer.strategy).__name__} cannot "
            "train it. Use the fit's strategy, or pass a newly built module."
        )
    if _interrupted.get(module) is not None:
        raise UnlearnError(
            f"A fit of this {name} ended in an error, after which FSDP may keep gradients or "
            "gathered weights. Pass model=, a newly built module."
        )


@contextmanager
def as_it_is_split(
    child: Trainer, module: LightningModule, checkpoint: dict[str, Any] | None
) -> Iterator[None]:
    """For a child's fit. The hooks that build and split the layers have run, and must not again.

    A splitting strategy restores weights and optimisers only from a file, so that is done here.
    """
    if not splits_weights(child):
        yield
        return
    users_hook = getattr(module, _RESTORERS_HOOK)

    def restore(loaded: dict[str, Any]) -> None:
        put_weights(module, loaded.pop("state_dict"))
        for optimizer, state in zip(child.optimizers, loaded.pop("optimizer_states"), strict=True):
            optimizer.load_state_dict(tree_map(as_dtensor, state))
        users_hook(loaded)

    internals.wrap_no_further(child, outermost(module))
    hooks = dict.fromkeys(("prepare_data", "setup", "configure_model", "teardown"), do_nothing)
    with patched(module, **hooks, **({_RESTORERS_HOOK: restore} if checkpoint else {})):
        yield


def dumping_own_parts(trainer: Trainer) -> AbstractContextManager[None]:
    """For a checkpoint that stays in this rank's memory, until :func:`as_it_is_split` gets it."""
    if not splits_weights(trainer):
        return nullcontext()
    return internals.own_parts_saved(
        trainer,
        lambda: state_of(trainer.lightning_module),
        lambda optimizer: tree_map(as_split, optimizer.state_dict()),
    )


def record_later(module: nn.Module, record: Callable[[nn.Module], Any]) -> None:
    """After an error, the other ranks may be gone, and split weights cannot be hashed."""
    _interrupted.set(module, [record])


def record_interrupted(module: nn.Module) -> None:
    """Where all ranks are about to use the module again."""
    waiting = _interrupted.get(module)
    if waiting:
        waiting.pop()(module)
        # The others go on only once they can read what the first has written.
        torch.distributed.barrier()
