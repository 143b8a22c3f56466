"""The sufficient statistics of a ridge regression."""

from collections.abc import Iterable, Mapping
from typing import Literal, Self

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError

Penalty = float | Literal["auto"]
AUTO_SHARE = 0.1


class RidgeSums:
    """ΦᵀΦ and ΦᵀY in float64, where Φ is the features with a last column of ones."""

    def __init__(self) -> None:
        self._gram = self._moment = torch.empty(0)

    @property
    def rows(self) -> int:
        return int(self._gram[-1, -1]) if self._gram.numel() else 0

    def add(self, features: Tensor, targets: Tensor) -> None:
        device = "cpu" if features.device.type == "mps" else features.device
        features, targets = (part.detach().to(device).double() for part in (features, targets))
        if not (features.isfinite().all() and targets.isfinite().all()):
            raise UnlearnError(
                "A batch has features or targets that are NaN or infinite, which would spoil the "
                "whole head. Mend or drop those rows."
            )
        design = torch.nn.functional.pad(features, (0, 1), value=1)
        if not self._gram.numel():
            self._gram = design.new_zeros(design.shape[1], design.shape[1])
            self._moment = design.new_zeros(design.shape[1], targets.shape[1])
        if design.shape[1] != len(self._gram):
            raise UnlearnError(
                f"A batch has {features.shape[1]} features a row, and the one before had "
                f"{len(self._gram) - 1}. Have the encoder pool them to one size."
            )
        self._gram.addmm_(design.T, design)
        self._moment.addmm_(design.T, targets)

    def packed(self) -> dict[str, Tensor]:
        """On the CPU, with half of the symmetric matrix."""
        return {"gram": self._gram.cpu()[_lower(len(self._gram))], "moment": self._moment.cpu()}

    @classmethod
    def total(cls, parts: Iterable[Mapping[str, Tensor]]) -> Self:
        """Of packed sums. Subtracting a part instead would leave its rounding errors behind."""
        remaining = iter(parts)
        sums = {name: value.clone() for name, value in next(remaining).items()}
        for part in remaining:
            for name, value in sums.items():
                value += part[name]
        whole, size = cls(), len(sums["moment"])
        lower = sums["gram"].new_zeros(size, size).masked_scatter_(_lower(size), sums["gram"])
        whole._gram, whole._moment = lower + lower.tril(-1).T, sums["moment"]
        return whole

    def solve(self, ridge: Penalty) -> tuple[Tensor, Tensor]:
        """A linear layer's weight and bias. The bias is not penalised."""
        factor = penalised_factor(self._gram.clone(), ridge, upper=False)
        solution = torch.cholesky_solve(self._moment, factor)
        return solution[:-1].T, solution[-1]


def penalised_factor(gram: Tensor, ridge: Penalty, *, upper: bool) -> Tensor:
    """Add the penalty in place, and give the Cholesky factor. Only the lower half is read."""
    gram.diagonal()[:-1] += _automatic_penalty(gram) if ridge == "auto" else ridge
    factor, failed = torch.linalg.cholesky_ex(gram.T if upper else gram, upper=upper)
    if failed:
        raise UnlearnError(
            f"ridge={ridge!r} is too small for the scale of these features. Give a larger one."
        )
    return factor


def _automatic_penalty(gram: Tensor) -> float:
    """A share of the features' total variance, so their scale does not matter."""
    means, squares = gram[-1, :-1] / gram[-1, -1], gram.diagonal()[:-1] / gram[-1, -1]
    # Features that never vary still need a penalty that rounding cannot swallow.
    least = 1e-12 * float(gram.diagonal().sum())
    return max(AUTO_SHARE * float((squares - means.square()).sum()), least)


def _lower(size: int) -> Tensor:
    return torch.ones(size, size, dtype=torch.bool).tril()
