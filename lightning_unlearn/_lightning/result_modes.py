"""A request leaves the user's module in evaluation mode, and a later fit gets its modes back.

Lightning does not call ``train()``, so that fit would otherwise run without dropout.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_unlearn._lightning.internals import before_fits
from lightning_unlearn._lightning.snapshot import MODES_BEFORE
from lightning_unlearn._runtime.internals import uncompiled


def evaluate_until_next_fit(module: nn.Module) -> None:
    if in_training := [name for name, part in module.named_modules() if part.training]:
        vars(module)[MODES_BEFORE] = in_training
        before_fits(give_modes_back)
    module.eval()


@contextmanager
def modes_as_for_a_fit(module: Any) -> Iterator[None]:
    """For a request or a replay, which may be given the module that an earlier request left."""
    was_left = isinstance(module, nn.Module) and MODES_BEFORE in vars(uncompiled(module))
    if was_left:
        give_modes_back(module)
    try:
        yield
    finally:
        if was_left:
            evaluate_until_next_fit(uncompiled(module))


def give_modes_back(module: Any) -> None:
    """Unless the user has set the modes since."""
    module = uncompiled(module)
    in_training = set(vars(module).pop(MODES_BEFORE, ()))
    if in_training and not any(part.training for part in module.modules()):
        for name, part in module.named_modules():
            part.training = name in in_training
