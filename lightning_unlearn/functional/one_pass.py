"""Every sample's gradient from one backward pass of the batch's loss."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from lightning_unlearn._runtime.internals import compiler_is_loaded, is_view
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.functional.gradients import LossFunction, full_precision
from lightning_unlearn.functional.layer_rules import RULES, Unsupported
from lightning_unlearn.functional.rows import GradientRows, Piece


def eagerly() -> AbstractContextManager[Any]:
    """A compiled model would hide its operations."""
    return (torch.compiler.set_stance if compiler_is_loaded() else nullcontext)("force_eager")


def rows_in_one_pass(
    model: nn.Module, parameters: Mapping[str, Tensor], loss: LossFunction, batch: Batch, count: int
) -> GradientRows:
    """Each sample's share of the batch's gradient. Right only if samples do not interact."""
    with eagerly(), _Recorder(parameters, count) as recorder:
        value = loss(model, batch)
    if not recorder.calls:
        raise Unsupported("no layer with a trainable parameter was seen")
    # Asking for the outputs' gradients alone spares autograd those of the weights.
    edges = [call.output for call in recorder.calls]
    grads = list(torch.autograd.grad(value, edges, allow_unused=True))
    pieces: dict[str, list[Piece]] = defaultdict(list)
    with torch.no_grad(), full_precision(parameters):
        while recorder.calls:
            call, grad = recorder.calls.pop(), grads.pop()
            for use, formula in call.formulas if grad is not None else ():
                piece = formula(grad)
                pieces[use.name].append(piece.transposed() if use.transposed else piece)
    return GradientRows(count, parameters, pieces)


@dataclass
class _Use:
    """A trainable parameter, or a cast or transpose of one."""

    tensor: Tensor
    name: str
    transposed: bool = False


@dataclass
class _Call:
    output: GradientEdge
    formulas: list[tuple[_Use, Callable[[Tensor], Piece]]]


_CASTS = (Tensor.to, Tensor.type_as, Tensor.float, Tensor.contiguous)
_TRANSPOSES = (Tensor.t, torch.t, Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]


class _Recorder(TorchFunctionMode):
    """Sees every operation on a parameter, so one without a rule cannot pass unnoticed."""

    def __init__(self, parameters: Mapping[str, Tensor], count: int) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._count = count
        self._uses = {id(tensor): _Use(tensor, name) for name, tensor in parameters.items()}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        uses = list(self._uses_in((*args, *kwargs.values())))
        if uses and func is F.embedding and args[0].ndim == 2 and len(args[0]) == 1:
            # Positions are looked up once and broadcast, which would sum the samples' gradients.
            args = (args[0].expand(self._count, -1), *args[1:])
        output = func(*args, **kwargs)
        if not uses or not _differentiable(output) or output is uses[0].tensor:
            return output
        if func in _CASTS and args[0] is not uses[0].tensor:
            return output
        flips = func in _TRANSPOSES and output.ndim == 2
        if flips or func in _CASTS:
            self._uses[id(output)] = _Use(output, uses[0].name, uses[0].transposed != flips)
            return output
        offered = RULES[func](self._count, *args, **kwargs) if func in RULES else []
        formulas = [(self._uses[id(arg)], f) for arg, f in offered if id(arg) in self._uses]
        if len(formulas) != len(uses):
            operation = getattr(func, "__name__", func)
            raise Unsupported(f"{uses[0].name} is used by {operation}, which has no rule")
        if is_view(output):
            # An in-place operation on a view would cut this edge out of the graph.
            output = output.clone()
        self.calls.append(_Call(get_gradient_edge(output), formulas))
        return output

    def _uses_in(self, values: Iterable[object]) -> Iterator[_Use]:
        for value in values:
            if id(value) in self._uses:
                yield self._uses[id(value)]
            elif isinstance(value, list | tuple):
                yield from self._uses_in(value)


def _differentiable(output: object) -> bool:
    if isinstance(output, list | tuple):
        return any(map(_differentiable, output))
    return isinstance(output, Tensor) and output.requires_grad
