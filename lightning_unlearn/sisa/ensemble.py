"""The shards' models as one module."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lightning_unlearn._runtime.internals import tree_map
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.sisa.generation import generate_together

Aggregate = Literal["mean", "probs", "vote"] | Callable[[Tensor], Tensor]


class ShardEnsemble(nn.Module):
    """Runs every member and combines their outputs, tensor by tensor.

    Args:
        members: One model for each shard that has samples.
        aggregate: ``"mean"`` of the outputs; ``"probs"``, the log of the mean softmax; ``"vote"``,
            each class's share of the members' votes; or a function of the outputs stacked along a
            new first dimension.
        shards: The shard of each member.
    """

    def __init__(
        self,
        members: Iterable[nn.Module],
        aggregate: Aggregate = "mean",
        shards: Iterable[int] | None = None,
    ) -> None:
        super().__init__()
        check_aggregate(aggregate)
        self.members = nn.ModuleList(members)
        self.aggregate = aggregate
        self.shards = list(range(len(self.members)) if shards is None else shards)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return tree_map(self._combine, *(member(*args, **kwargs) for member in self.members))

    def generate(self, *args: Any, **options: Any) -> Any:
        """transformers' ``generate``, with each token chosen from the members' combined logits."""

        def combine(*logits: Tensor) -> Tensor:
            combined: Tensor = self._combine(*logits)
            return combined.log() if self.aggregate == "vote" else combined

        return generate_together(list(self.members), combine, *args, **options)

    def extra_repr(self) -> str:
        return f"aggregate={self.aggregate!r}"

    def _combine(self, *outputs: Any) -> Any:
        if not isinstance(outputs[0], Tensor):
            if any(output != outputs[0] for output in outputs):
                raise UnlearnError(
                    f"The members returned different {type(outputs[0]).__name__} values, which "
                    "cannot be combined. Have forward return tensors, or tuples or dicts of them."
                )
            return outputs[0]
        stacked = torch.stack(outputs)
        if callable(self.aggregate):
            return self.aggregate(stacked)
        if not stacked.is_floating_point():
            return stacked.mode(0).values
        return _AGGREGATES[self.aggregate](stacked)


def check_aggregate(aggregate: Any) -> None:
    if not callable(aggregate) and aggregate not in list(_AGGREGATES):
        raise UnlearnError(
            f"aggregate={aggregate!r} is unknown. Use {some(_AGGREGATES)} or a function."
        )


def _class_dimension(stacked: Tensor) -> int:
    # Classes come last, except in images: members, batch, classes, height, width.
    dimension = 2 if stacked.ndim >= 5 else -1
    if stacked.ndim < 2 or stacked.shape[dimension] < 2:
        raise UnlearnError(
            f"Outputs of shape {tuple(stacked.shape[1:])} have no class dimension for 'probs' or "
            "'vote'. Use aggregate='mean' or a function."
        )
    return dimension


def _probs(stacked: Tensor) -> Tensor:
    return stacked.log_softmax(_class_dimension(stacked)).logsumexp(0) - math.log(len(stacked))


def _vote(stacked: Tensor) -> Tensor:
    dimension = _class_dimension(stacked)
    winners = stacked.argmax(dimension, keepdim=True)
    return torch.zeros_like(stacked).scatter_(dimension, winners, 1).mean(0)


_AGGREGATES: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": lambda stacked: stacked.mean(0),
    "probs": _probs,
    "vote": _vote,
}
