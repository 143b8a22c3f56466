"""Stand-ins for a model that knows nothing. They give any loss or metric a scale."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.methods._approximate.context import Context


def without_weights(context: Context) -> AbstractContextManager[None]:
    return context.wearing({p: torch.zeros_like(p) for p in context.model.parameters()})


@contextmanager
def with_rows_mixed_up(context: Context) -> Iterator[None]:
    """The starting model, whose layers hand each sample's output to some other sample.

    Its outputs keep their usual range, so it is a fair guess even where targets lie far from zero.
    """
    chance = torch.Generator().manual_seed(0)

    def mix_up(layer: nn.Module, inputs: Any, output: Any) -> Any:
        if not isinstance(output, Tensor) or not output.ndim:
            return output
        return output[torch.randperm(len(output), generator=chance, device="cpu")]

    with ExitStack() as stack, context.original():
        for layer in context.model.modules():
            if next(layer.parameters(recurse=False), None) is not None:
                stack.enter_context(layer.register_forward_hook(mix_up))
        yield


def require_telling_batch(context: Context, forget: Batch) -> None:
    """Where only a batch has a loss, a few samples may have the same one under any model."""
    own = context.loss(context.place(forget))
    with with_rows_mixed_up(context):
        others = torch.stack([context.loss(context.place(forget)) for _ in range(4)])
    if not own.isfinite() or torch.allclose(others, own, rtol=1e-4):
        raise UnlearnError(
            f"The loss compares samples with each other, and that of a forget batch of "
            f"{counted(count_rows(forget), 'sample')} does not show what the model knows of them. "
            "Pass a task= whose loss(model, batch) is a mean over samples that each have a loss of "
            "their own, such as the distance to a fixed centre of their class. Or use an exact "
            "method."
        )
