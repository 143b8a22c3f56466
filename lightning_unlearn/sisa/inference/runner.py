"""Choosing how to run the members: stacked, with shared frozen passes, or one after another."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn._runtime.internals import MODULE_BOOKKEEPING, call_hooks
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.sisa.inference.frozen_passes import SharedPasses, is_plain
from lightning_unlearn.sisa.inference.stacked import NotStackable, Stacked
from lightning_unlearn.sisa.inference.stacked_layers import StackedMembers
from lightning_unlearn.sisa.inference.watches import watch_attributes, watch_structure

# Beyond this, arithmetic outweighs the cost of calling each member.
_MOST_ROWS = 64
_MOST_REBUILDS_IN_A_ROW = 3
_PLAIN = (bool, int, float, str, type(None))


class EachOutput(list[Any]):
    """One output for each member, as against a single one that holds stacked tensors."""


class Runner:
    """Both short cuts use shallow copies of the members, which are made again after any change."""

    def __init__(self) -> None:
        self._plan: _Plan | None = None
        self._rebuilds = 0

    def __call__(self, members: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        plan = self._plan
        if plan is None or not plan.is_for(members):
            plan = self._new_plan(members)
        else:
            self._rebuilds = 0
        if plan and plan.stacks and _is_small(*args, *kwargs.values()):
            try:
                output = plan.stacked()(*args, **kwargs)
                if plan.copies_as_seen() and (type(output) is Stacked or is_plain(output)):
                    return output
            except (Exception, NotStackable):
                pass
            # If the input is at fault, this raises what a single model would.
            outputs = _one_by_one(members, args, kwargs)
            plan.stacks = False
            return outputs
        if plan and plan.shared:
            outputs = EachOutput(plan.shared(args, kwargs))
            if plan.shared_as_seen():
                return outputs
            plan.shared = None
        return _one_by_one(members, args, kwargs)

    def _new_plan(self, members: nn.ModuleList) -> "_Plan | None":
        """Members that change at every call, as when ``forward`` sets an attribute, get none."""
        self._rebuilds += 1
        is_futile = self._rebuilds > _MOST_REBUILDS_IN_A_ROW
        # It is tried again now and then, since the changes may have ended.
        self._plan = None if is_futile and self._rebuilds % 256 else _Plan(members)
        return self._plan


class _Plan:
    def __init__(self, members: nn.ModuleList) -> None:
        self._list, self._members = members, list(members)
        self._stacked: Callable[..., Any] | None = None
        parts = [dict(member.named_modules(remove_duplicate=False)) for member in members]
        is_regular = len(parts) > 1 and all(own.keys() == parts[0].keys() for own in parts)
        unlike = {
            path
            for path in (parts[0] if is_regular else ())
            if not _run_alike([own[path] for own in parts])
        }
        self.stacks = is_regular and not unlike and StackedMembers.suits(self._members)
        self.shared = SharedPasses.of(self._members, unlike) if is_regular else None
        self.shared_as_seen = watch_attributes(self.shared.copies if self.shared else ())
        self._tables_as_seen = watch_structure(members)
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []

    def is_for(self, members: nn.ModuleList) -> bool:
        if members is not self._list or not self._tables_as_seen():
            return False
        # ``to`` and ``half`` give a parameter new memory, and leave the tables as they were.
        return [*map(Tensor.data_ptr, self._tensors)] == self._addresses

    def stacked(self) -> Callable[..., Any]:
        if self._stacked is None:
            stacked = StackedMembers(self._members)
            self.copies_as_seen = watch_attributes(stacked.copies, with_contents=True)
            self._addresses = [*map(Tensor.data_ptr, stacked.tensors)]
            self._tensors, self._stacked = stacked.tensors, stacked.forward
        return self._stacked


def _one_by_one(members: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> EachOutput:
    return EachOutput([member(*args, **kwargs) for member in members])


def _is_small(*values: Any) -> bool:
    if torch.is_grad_enabled():
        return False
    for value in values:
        if type(value) is Tensor:
            if value.ndim and value.shape[0] > _MOST_ROWS:
                return False
        elif not isinstance(value, _PLAIN):
            return False
    return True


def _run_alike(parts: list[nn.Module]) -> bool:
    """Whether they differ in their weights at most, and nothing else hears of their calls."""
    first, settings = parts[0], _settings(parts[0])
    return all(
        type(part) is type(first)
        and not (part.training or any(call_hooks(part)) or "forward" in vars(part))
        and not isinstance(part, torch.jit.ScriptModule)
        and _settings(part) == settings
        for part in parts
    )


def _settings(part: nn.Module) -> dict[str, str]:
    """Copies of other objects, such as a tokenizer, cannot be compared and are taken as equal."""
    values = {k: v for k, v in vars(part).items() if k not in MODULE_BOOKKEEPING}
    return {
        name: digest_of(value)
        for name, value in values.items()
        if isinstance(value, (*_PLAIN, tuple, list, dict, Tensor, np.ndarray)) or name == "_hparams"
    }
