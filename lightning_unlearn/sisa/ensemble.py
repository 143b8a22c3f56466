"""The shards' models as one module."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._learners.binding.outputs import (
    combine_outputs,
    is_being_exported,
    map_together,
)
from lightning_unlearn._learners.bound_module import MODULE, bind, bound_ensemble, describe_in_state
from lightning_unlearn._lightning.module_copies import copy_of, require_copyable
from lightning_unlearn._runtime.internals import submodule
from lightning_unlearn.sisa.aggregates import Aggregate as Aggregate
from lightning_unlearn.sisa.aggregates import aggregated
from lightning_unlearn.sisa.aggregates import check_aggregate as check_aggregate
from lightning_unlearn.sisa.generation import generate_together, holds_generator
from lightning_unlearn.sisa.inference.runner import EachOutput, Runner
from lightning_unlearn.sisa.inference.scripted import scriptable
from lightning_unlearn.sisa.inference.stacked import Stacked, share_of


class ShardEnsemble(nn.Module):
    """Runs every member and combines their outputs, which keep their type and structure.

    It also has the methods and attributes of the members' class, combined in the same way.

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
        self.register_state_dict_post_hook(describe_in_state)
        self._runner = Runner()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if is_being_exported():
            return combine_outputs([m(*args, **kwargs) for m in self.members], self.combine)
        outputs = self._runner(self._modules["members"], args, kwargs)
        if type(outputs) is Stacked:
            return aggregated(outputs.members, self.aggregate)
        return combine_outputs(self._apart(outputs), self.combine)

    def each_output(self, *args: Any, **kwargs: Any) -> list[Any]:
        """What each member returns, before the outputs are combined."""
        return self._apart(self._runner(self.members, args, kwargs))

    def combine(self, tensors: Sequence[Tensor]) -> Tensor:
        """One tensor from that of each member, by ``aggregate``."""
        return aggregated(torch.stack(list(tensors)), self.aggregate, is_being_exported())

    def generate(self, *args: Any, **options: Any) -> Any:
        """transformers' ``generate``, with each token chosen from the members' combined logits."""

        if hasattr(first := self.members[0], "generate") and not holds_generator(first):
            return self._bound_module().generate(*args, **options)

        def combine(*logits: Tensor) -> Tensor:
            combined = self.combine(logits)
            return combined.log() if self.aggregate == "vote" else combined

        return generate_together(list(self.members), combine, *args, **options)

    def extra_repr(self) -> str:
        return f"aggregate={self.aggregate!r}"

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            members: Any = submodule(self, "members")
            if name.startswith("_") or not members or not hasattr(members[0], name):
                raise
        return getattr(self._bound_module(), name)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in super().__getstate__().items() if k not in ("_runner", MODULE)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._runner = Runner()

    def __prepare_scriptable__(self) -> nn.Module:
        return scriptable(self.members, self.aggregate)

    def _bound_module(self) -> Any:
        """One of the members' class that answers with this ensemble."""
        if bound_ensemble(vars(self).get(MODULE)) is not self:
            require_copyable(first := self.members[0])
            bind(copy_of(first, sharing=dict(first.named_parameters())), self)
        return vars(self)[MODULE]

    def _apart(self, outputs: Any) -> list[Any]:
        if type(outputs) is EachOutput:
            return outputs
        return [map_together(partial(share_of, n), outputs) for n in range(len(self.members))]
