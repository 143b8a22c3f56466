"""The sums of a ridge regression in integers, so that a row can be subtracted without a trace.

Values are rounded to a fixed grid and cut into limbs of 19 bits. A float64 matrix product of limbs
is exact, whatever the order of its additions, and the products are totalled in int64.
"""

from collections.abc import Mapping
from itertools import product

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.ridge import Penalty, penalised_factor

FINE_BITS = 28
"""The grid of targets and of plain features is 2**-28, which holds most float32 values exactly."""
LARGEST = 2.0**28
"""On that grid, smaller values fit three limbs."""
MOST_ROWS = 40_000_000
"""A row adds at most three products of limbs, of 2**36 each, to a total that must stay in int64."""

_LIMB = 2.0**19
# 2**36 times this many rows stays under 2**53.
_ROWS_AT_ONCE = 4096
# Only the bands on and under the diagonal are computed and kept.
_BAND = 256


class ExactSums:
    """ΦᵀΦ and ΦᵀY, where Φ is the features with a last column of ones.

    Args:
        bits: Features are rounded to multiples of ``2**-bits``.
        packed: What :meth:`packed` gave earlier. It is changed in place.
    """

    def __init__(self, bits: int, packed: Mapping[str, Tensor] | None = None) -> None:
        self._unit = 2.0**bits
        self._totals = dict(packed or {"shape": torch.zeros(3, dtype=torch.int64)})

    @property
    def rows(self) -> int:
        return int(self._totals["shape"][0])

    def add(self, features: Tensor, targets: Tensor, sign: int = 1) -> None:
        """Add these rows, or subtract them with a ``sign`` of -1. Values are below ``LARGEST``."""
        if (rows := self.rows + sign * len(features)) > MOST_ROWS:
            raise UnlearnError(
                f"A RidgeProbe sums at most {MOST_ROWS:,} rows exactly, and got more. Fit it on "
                "fewer, or under SISACallback."
            )
        self._totals["shape"] = torch.tensor([rows, features.shape[1] + 1, targets.shape[1]])
        parts = zip(features.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        for some_features, some_targets in parts:
            design = torch.nn.functional.pad(some_features.double(), (0, 1), value=1)
            limbs = _limbs(design.mul_(self._unit))
            target_limbs = _limbs(some_targets.double() * 2.0**FINE_BITS)
            for (power, left), (other, right) in product(limbs.items(), target_limbs.items()):
                self._total(f"moment/0/{power + other}", left.T @ right, sign)
            for (power, left), (other, right) in product(limbs.items(), repeat=2):
                for first in range(0, design.shape[1], _BAND):
                    band = left[:, first : first + _BAND].T @ right[:, : first + _BAND]
                    self._total(f"gram/{first}/{power + other}", band, sign)

    def packed(self) -> dict[str, Tensor]:
        """The same tensors for the same rows, whichever others came and went."""
        return {name: total for name, total in self._totals.items() if total.numpy().any()}

    def solve(self, ridge: Penalty) -> tuple[Tensor, Tensor]:
        """A linear layer's weight and bias, in float64. The bias is not penalised."""
        _, width, outputs = self._totals["shape"].tolist()
        gram = self._matrix("gram", (width, width), self._unit**2)
        moment = self._matrix("moment", (width, outputs), self._unit * 2.0**FINE_BITS)
        # The upper factor and two triangular solves spare LAPACK two transposed copies.
        factor = penalised_factor(gram, ridge, upper=True)
        halfway = torch.linalg.solve_triangular(factor.T, moment, upper=False)
        solution = torch.linalg.solve_triangular(factor, halfway, upper=True)
        return solution[:-1].T, solution[-1]

    def _total(self, name: str, products: Tensor, sign: int) -> None:
        if name in self._totals:
            self._totals[name].add_(products.long(), alpha=sign)
        else:
            self._totals[name] = products.long().mul_(sign)

    def _matrix(self, kind: str, shape: tuple[int, int], unit: float) -> Tensor:
        matrix = torch.zeros(shape, dtype=torch.float64)
        for name in sorted(name for name in self._totals if name.startswith(kind)):
            first, power = map(int, name.split("/")[1:])
            total = self._totals[name]
            band = matrix[first : first + len(total), : total.shape[1]]
            band.add_(total.double(), alpha=_LIMB**power / unit)
        return matrix


def _limbs(values: Tensor) -> dict[int, Tensor]:
    """The rounded values as digits from -2**18 to 2**18, by their power. Zeros are left out."""
    limbs: dict[int, Tensor] = {}
    rest = values.round_()
    for power in range(3):
        lowest, highest = rest.aminmax()
        if max(-lowest, highest) <= _LIMB / 2:
            return limbs | {power: rest}
        higher = (rest / _LIMB).round_()
        if (digit := rest.sub_(higher, alpha=_LIMB)).any():
            limbs[power] = digit
        rest = higher
    raise UnlearnError(f"A value lies beyond ±{LARGEST:,.0f}, so it cannot be summed exactly.")
