"""Noise that sums to zero over the copies, and the weights under which it does."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.mpu.secret import Secret


def strengths(secret: Secret, copies: int) -> list[float]:
    """Each copy's alpha, from 1 to 2. They are secret: with them, averaging removes the noise."""
    return (1.5 + secret.part("strengths").uniform(copies).double() / 2).tolist()


def harmonic_weights(secret: Secret, copies: int) -> list[float]:
    inverses = [1 / alpha for alpha in strengths(secret, copies)]
    return [inverse / sum(inverses) for inverse in inverses]


def noise_scales(
    weights: Mapping[str, Tensor], base: Mapping[str, Tensor] | None, noise: float
) -> dict[str, float]:
    """For each tensor, ``noise`` times the root mean square of its distance from the base."""
    if base is None:
        return {name: noise * _rms(weight) for name, weight in weights.items()}
    unlike = [n for n, w in weights.items() if n not in base or base[n].shape[1:] != w.shape[1:]]
    if unlike:
        raise UnlearnError(
            f"base= has no tensor of the model's shape for {some(unlike)}. Pass the public model "
            "that this one was fine-tuned from, or leave base= out."
        )
    distances = {name: _distance(weight, base[name]) for name, weight in weights.items()}
    if not all(map(math.isfinite, distances.values())):
        raise UnlearnError("base= has weights that are not finite. Load it again.")
    if noise and not any(distances.values()):
        raise UnlearnError(
            "base= has the model's own weights, so the copies would get no noise. Pass the public "
            "model that this one was fine-tuned from, or leave base= out."
        )
    return {name: noise * distance for name, distance in distances.items()}


class ZeroSumNoise:
    """Noise ``alpha_k * sqrt(m / (m - 1)) * (z_k - mean z)`` for copy after copy.

    Each ``z_k - mean z`` is drawn given the sum of those before it. That is the same distribution
    as drawing all m at once, from one running sum and m - 1 draws.
    """

    def __init__(self, secret: Secret, copies: int, scales: Mapping[str, float]) -> None:
        self._secret, self._copies, self._scales = secret, copies, scales
        self._strengths = strengths(secret, copies)
        self._sums: dict[str, Tensor] = {}

    @torch.no_grad()
    def add_to(self, weights: Mapping[str, Tensor], copy: int) -> None:
        """Call it for each copy in turn, from 0."""
        left = self._copies - copy
        factor = self._strengths[copy] * math.sqrt(self._copies / (self._copies - 1))
        for name, weight in weights.items():
            if not self._scales[name]:
                continue
            if copy == 0:
                self._sums[name] = torch.zeros_like(weight)
            part = self._sums[name] / -left
            if left > 1:
                draw = self._secret.part("noise", copy, name).normal(*weight.shape)
                part.add_(draw, alpha=math.sqrt((left - 1) / left))
            self._sums[name].add_(part)
            weight.add_(part, alpha=factor * self._scales[name])


def _distance(weight: Tensor, base: Tensor) -> float:
    # Tokens that were added to the vocabulary have no row in the base.
    rows = min(len(weight), len(base))
    return _rms(widened(weight.detach()[:rows]) - base.detach()[:rows].to(weight.device))


def _rms(tensor: Tensor) -> float:
    return float(widened(tensor.detach()).square().mean().sqrt())
