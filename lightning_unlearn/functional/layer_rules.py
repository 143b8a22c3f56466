"""For each operation on a parameter, the per-sample gradients from its input and output gradient.

A rule takes the number of samples and then the operation's own arguments. It returns the
arguments that it has a formula for, each with a function from the output's gradient to a piece.
Rules belong to functions, not modules, so subclasses, LoRA and hand-written layers need none.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.grad
from torch import Tensor

from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.functional.rows import Lookup, Piece, dense, outer, worth_factoring

Formulas = list[tuple[object, Callable[[Tensor], Piece]]]
PerAxis = int | Sequence[int]


class Unsupported(Exception):
    """The model does something that one backward pass cannot split by sample."""


def by_sample(tensor: Tensor, count: int, trailing: int) -> Tensor:
    """Reshape to (samples, positions, *the last dimensions). The layout is checked later."""
    leading = tensor.shape[: tensor.ndim - trailing]
    if len(leading) > 1 and leading[0] != count and leading[1] == count:
        tensor = tensor.transpose(0, 1)
    elif not leading or leading[0] % count:
        raise Unsupported(f"a layer's tensor of shape {tuple(tensor.shape)} has no row a sample")
    return tensor.reshape(count, -1, *tensor.shape[len(leading) :])


def _summed(values: Tensor, parameter: Tensor, count: int) -> Piece:
    """The gradient of a parameter that was broadcast to the shape of ``values``."""
    shape = parameter.shape[1:] if parameter.ndim == values.ndim else parameter.shape
    if shape.numel() != parameter.numel():
        raise Unsupported(f"a parameter of shape {tuple(parameter.shape)} is not shared by samples")
    rows = widened(by_sample(values, count, len(shape))).sum_to_size(count, 1, *shape)
    return dense(rows, parameter)


def _by_channel(values: Tensor, parameter: Tensor, count: int) -> Piece:
    rows = by_sample(values.reshape(*values.shape[:2], -1), count, 2)
    return dense(widened(rows).sum((1, 3)), parameter)


def _linear(count: int, input: Tensor, weight: Tensor, bias: Any = None) -> Formulas:
    return [
        (weight, lambda grad: outer(by_sample(grad, count, 1), by_sample(input, count, 1))),
        (bias, lambda grad: _summed(grad, bias, count)),
    ]


def _matmul(count: int, input: Tensor, other: Tensor) -> Formulas:
    if other.ndim != 2:
        return []
    return [(other, lambda grad: outer(by_sample(input, count, 1), by_sample(grad, count, 1)))]


def _addmm(count: int, input: Tensor, mat1: Tensor, mat2: Tensor) -> Formulas:
    return [*_matmul(count, mat1, mat2), (input, lambda grad: _summed(grad, input, count))]


def _add(count: int, input: Any, other: Any) -> Formulas:
    return [(term, partial(_summed, parameter=term, count=count)) for term in (input, other)]


def _expand(count: int, input: Tensor, *sizes: object) -> Formulas:
    return [(input, lambda grad: _summed(grad, input, count))]


def _mul(count: int, input: Any, other: Any) -> Formulas:
    return [
        (input, lambda grad: _summed(grad * other, input, count)),
        (other, lambda grad: _summed(grad * input, other, count)),
    ]


def _embedding(
    count: int, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: object
) -> Formulas:
    def piece(grad: Tensor) -> Piece:
        indices, right = by_sample(input, count, 0).long(), widened(by_sample(grad, count, 1))
        if padding_idx is not None:
            right = right * (indices != padding_idx % len(weight))[..., None]
        return Lookup(indices, right, len(weight))

    return [] if options.get("scale_grad_by_freq") else [(weight, piece)]


def _convolution(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Formulas:
    piece = partial(_kernel_gradient, count, weight, stride, padding, dilation, groups)
    return [(weight, partial(piece, input)), (bias, lambda grad: _by_channel(grad, bias, count))]


def _transposed_convolution(
    count: int,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PerAxis | str = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Formulas:
    """The same as a convolution, with the input and the output's gradient changing places."""
    piece = partial(_kernel_gradient, count, weight, stride, padding, dilation, groups)
    return [
        (weight, lambda grad: piece(grad, input)),
        (bias, lambda grad: _by_channel(grad, bias, count)),
    ]


def _kernel_gradient(
    count: int,
    weight: Tensor,
    stride: PerAxis,
    padding: PerAxis | str,
    dilation: PerAxis,
    groups: int,
    image: Tensor,
    response: Tensor,
) -> Piece:
    """Each sample's correlation of ``image`` with ``response``, the gradient of its output."""
    kernel, positions = weight.shape[2:], response.shape[2:]
    stride, dilation = _per_axis(stride, len(kernel)), _per_axis(dilation, len(kernel))
    spans = [spacing * (size - 1) + 1 for spacing, size in zip(dilation, kernel, strict=True)]
    if padding == "same":
        margins = [((span - 1) // 2, span // 2) for span in spans]
    else:
        widths = 0 if isinstance(padding, str) else padding
        margins = [(m, m) for m in _per_axis(widths, len(kernel))]

    sides = [side for margin in reversed(margins) for side in margin]
    image, response = widened(image.detach()), widened(response)
    images, height, width = len(image), len(weight), weight[0].numel()
    if groups == 1 and worth_factoring(positions.numel() * images // count, height, width):
        image = F.pad(image, sides) if any(sides) else image
        steps = image.stride()[2:]
        taps = [step * spacing for step, spacing in zip(steps, dilation, strict=True)]
        moves = [step * jump for step, jump in zip(steps, stride, strict=True)]
        patches = image.as_strided(
            (images, *positions, image.shape[1], *kernel),
            (image.stride(0), *moves, image.stride(1), *taps),
        ).reshape(images, -1, width)
        return outer(by_sample(response.flatten(2).mT, count, 1), by_sample(patches, count, 1))
    if any(before != after for before, after in margins):
        image, margins = F.pad(image, sides), [(0, 0)] * len(kernel)
    # As groups of channels of a single image, the samples do not get summed.
    stacked = getattr(torch.nn.grad, f"conv{len(kernel)}d_weight")(
        image.flatten(0, 1)[None],
        (images * height, *weight.shape[1:]),
        response.flatten(0, 1)[None],
        stride,
        [before for before, _ in margins],
        dilation,
        images * groups,
    )
    rows = by_sample(stacked.reshape(images, -1), count, 1)
    return dense(rows if images == count else rows.sum(1), weight)


def _per_axis(value: PerAxis, axes: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * axes if len(values) == 1 else values


def _normalisation(
    function: Callable[..., Tensor], reduce: Callable[..., Piece]
) -> Callable[..., Formulas]:
    def rule(count: int, input: Tensor, *args: Any, **options: Any) -> Formulas:
        weight, bias = options.pop("weight", None), options.pop("bias", None)
        if options.get("training"):
            raise Unsupported("BatchNorm uses the batch's own statistics, which mixes samples")

        def scale(grad: Tensor) -> Piece:
            return reduce(grad * function(input, *args, **options), weight, count)

        return [(weight, scale), (bias, lambda grad: reduce(grad, bias, count))]

    return rule


RULES: dict[object, Callable[..., Formulas]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    Tensor.expand: _expand,
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.addmm, Tensor.addmm), _addmm),
    **dict.fromkeys((torch.add, Tensor.add), _add),
    **dict.fromkeys((torch.mul, Tensor.mul), _mul),
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), _convolution),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d), _transposed_convolution
    ),
    **{f: _normalisation(f, _summed) for f in (F.layer_norm, F.rms_norm)},
    **{f: _normalisation(f, _by_channel) for f in (F.batch_norm, F.group_norm, F.instance_norm)},
}
