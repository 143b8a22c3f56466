"""The matrix G of per-sample gradients, a row a sample, kept in factors and never built whole.

Each use of a parameter gives a *piece*: for each of the k samples, a matrix with the shape of
the parameter, flattened after its first dimension. A shared parameter has several pieces, and its
gradient is their sum.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_unlearn.functional.gradients import Vector, widened

BLOCK = 2**19
"""The most values in one temporary, so that it stays in the processor's cache."""


@dataclass
class Dense:
    """Gradients written out, of shape (k, height, width)."""

    values: Tensor

    def band(self, start: int, stop: int) -> Tensor:
        return self.values[:, start:stop]

    def dot(self, matrix: Tensor) -> Tensor:
        return self.values.flatten(1) @ matrix.flatten()

    def combine(self, weights: Tensor) -> Tensor:
        return (weights @ self.values.flatten(1)).view(self.values.shape[1:])

    def take(self, row: int) -> "Dense":
        return Dense(self.values[row : row + 1])

    def transposed(self) -> "Dense":
        return Dense(self.values.mT)


@dataclass
class Outer:
    """Sums of outer products over T positions, from (k, T, height) and (k, T, width)."""

    left: Tensor
    right: Tensor

    def band(self, start: int, stop: int) -> Tensor:
        return self.left[:, :, start:stop].mT @ self.right

    def dot(self, matrix: Tensor) -> Tensor:
        if matrix.shape[0] <= matrix.shape[1]:
            return ((self.right @ matrix.T) * self.left).sum((1, 2))
        return ((self.left @ matrix) * self.right).sum((1, 2))

    def combine(self, weights: Tensor) -> Tensor:
        return (self.left * weights[:, None, None]).flatten(0, 1).T @ self.right.flatten(0, 1)

    def take(self, row: int) -> "Outer":
        return Outer(self.left[row : row + 1], self.right[row : row + 1])

    def transposed(self) -> "Outer":
        return Outer(self.right, self.left)


@dataclass
class Lookup:
    """An embedding: outer products whose left factors are one-hot, given by (k, T) indices."""

    left: Tensor
    right: Tensor
    height: int

    def band(self, start: int, stop: int) -> Tensor:
        count, stop = len(self.left), min(stop, self.height)
        sample, position = ((self.left >= start) & (self.left < stop)).nonzero(as_tuple=True)
        band = self.right.new_zeros(count, stop - start, self.right.shape[2])
        where = (sample, self.left[sample, position] - start)
        return band.index_put_(where, self.right[sample, position], accumulate=True)

    def dot(self, matrix: Tensor) -> Tensor:
        return (matrix[self.left] * self.right).sum((1, 2))

    def combine(self, weights: Tensor) -> Tensor:
        total = self.right.new_zeros(self.height, self.right.shape[2])
        weighted = self.right * weights[:, None, None]
        return total.index_add_(0, self.left.flatten(), weighted.flatten(0, 1))

    def take(self, row: int) -> "Lookup":
        return Lookup(self.left[row : row + 1], self.right[row : row + 1], self.height)

    def transposed(self) -> Dense:
        return Dense(self.band(0, self.height).mT)


Piece = Dense | Outer | Lookup


def dense(values: Tensor, parameter: Tensor) -> Dense:
    """A piece from gradients whose first dimension is the sample."""
    return Dense(widened(values).reshape(len(values), *_as_matrix(parameter.shape)))


def outer(left: Tensor, right: Tensor) -> Dense | Outer:
    """A piece from its two factors, multiplied out if that takes less memory."""
    piece = Outer(widened(left.detach()), widened(right.detach()))
    positions, height, width = *left.shape[1:], right.shape[2]
    return piece if worth_factoring(positions, height, width) else Dense(piece.band(0, height))


def worth_factoring(positions: int, height: int, width: int) -> bool:
    return positions * (height + width) < height * width


class GradientRows:
    """What OrthoGrad needs of G: the products GGᵀ, Gv and Gᵀc."""

    def __init__(
        self, count: int, parameters: Mapping[str, Tensor], pieces: Mapping[str, Sequence[Piece]]
    ) -> None:
        self.count = count
        self._parameters = parameters
        self._pieces = pieces

    def gram(self, dtype: torch.dtype) -> Tensor:
        """GGᵀ on the CPU, in float64, from products taken in at least ``dtype``."""
        total = torch.zeros(self.count, self.count, dtype=torch.float64)
        for name, pieces in self._pieces.items():
            shape = _as_matrix(self._parameters[name].shape)
            total += _gram(pieces, self.count, *shape, dtype).cpu()
        return total.triu() + total.triu(1).T

    def dot(self, vector: Vector) -> Tensor:
        """Gv on the CPU, in float64."""
        total = torch.zeros(self.count, dtype=torch.float64)
        for name, pieces in self._pieces.items():
            matrix = vector[name].reshape(_as_matrix(vector[name].shape))
            for piece in pieces:
                total += piece.dot(matrix).cpu()
        return total

    def combine(self, weights: Tensor) -> Vector:
        """Gᵀc: the sum of the rows, each with its weight."""
        combined = {}
        for name, parameter in self._parameters.items():
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            scales = weights.to(dtype).to(parameter.device)
            parts = [piece.combine(scales) for piece in self._pieces.get(name, ())]
            parts = parts or [torch.zeros_like(parameter, dtype=dtype)]
            combined[name] = sum(parts[1:], parts[0]).reshape(parameter.shape)
        return combined

    def squares(self) -> Vector:
        """The diagonal of GᵀG: each value's squares, summed over the rows."""
        summed = {}
        for name, parameter in self._parameters.items():
            pieces = self._pieces.get(name, ())
            total = _squares(pieces, self.count, *_as_matrix(parameter.shape)) if pieces else None
            summed[name] = (
                torch.zeros_like(parameter) if total is None else total.view_as(parameter)
            )
        return summed

    def row(self, row: int) -> Vector:
        pieces = {name: [p.take(row) for p in pieces] for name, pieces in self._pieces.items()}
        return GradientRows(1, self._parameters, pieces).combine(torch.ones(1))


def _as_matrix(shape: torch.Size) -> tuple[int, int]:
    return (shape[0], shape[1:].numel()) if shape else (1, 1)


def _raised(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    # Apple's GPUs have no float64.
    tensor = tensor.cpu() if tensor.is_mps and dtype == torch.float64 else tensor
    return tensor.to(torch.promote_types(tensor.dtype, dtype))


def _squares(pieces: Sequence[Piece], count: int, height: int, width: int) -> Tensor:
    first = pieces[0]
    if len(pieces) == 1 and isinstance(first, Outer) and first.left.shape[1] == 1:
        return first.left[:, 0].square().T @ first.right[:, 0].square()
    step, parts = max(1, BLOCK // (count * width)), []
    for start in range(0, height, step):
        bands = [piece.band(start, start + step) for piece in pieces]
        parts.append(sum(bands[1:], bands[0]).square().sum(0))
    return torch.cat(parts)


def _gram(
    pieces: Sequence[Piece], count: int, height: int, width: int, dtype: torch.dtype
) -> Tensor:
    """One parameter's part of GGᵀ's upper triangle, by the way with fewer multiplications."""
    factored = [piece for piece in pieces if not isinstance(piece, Dense)]
    positions = sum(piece.left.shape[1] for piece in factored)
    left_cost = height if any(isinstance(piece, Outer) for piece in pieces) else 1
    if len(factored) == len(pieces) and positions**2 * (left_cost + width) < height * width:
        parts = [_gram_of_factors(a, b, dtype) for a in factored for b in factored]
        return sum(parts[1:], parts[0])
    step, half = max(1, BLOCK // (count * width)), count // 2
    for start in range(0, height, step):
        bands = [piece.band(start, start + step) for piece in pieces]
        band = _raised(sum(bands[1:], bands[0]), dtype).flatten(1)
        if start == 0:
            total = band.new_zeros(count, count)
        total[:half] += band[:half] @ band.T
        total[half:, half:] += band[half:] @ band[half:].T
    return total


def _gram_of_factors(first: Outer | Lookup, second: Outer | Lookup, dtype: torch.dtype) -> Tensor:
    """The inner product of two outer products is the product of their factors' inner products."""
    if isinstance(first, Lookup) and isinstance(second, Outer):
        return _gram_of_factors(second, first, dtype).T
    count, positions = first.left.shape[:2]
    rights = _raised(second.right, dtype).flatten(0, 1)
    lefts = second.left.flatten(0, 1)
    lefts = lefts if isinstance(second, Lookup) else _raised(lefts, dtype)
    step = max(1, 8 * BLOCK // (positions * len(rights)))
    bands = []
    for start in range(0, count, step):
        left, right = (f[start : start + step].flatten(0, 1) for f in (first.left, first.right))
        if isinstance(first, Lookup):
            overlap = left[:, None] == lefts
        elif isinstance(second, Lookup):
            overlap = left[:, lefts]
        else:
            overlap = _raised(left, dtype) @ lefts.T
        products = (_raised(right, dtype) @ rights.T).mul_(overlap.to(rights.device))
        bands.append(products.view(-1, positions, count, second.left.shape[1]).sum((1, 3)))
    return torch.cat(bands)
