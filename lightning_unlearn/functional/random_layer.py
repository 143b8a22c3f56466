"""A fixed random ReLU layer (McDonnell et al., arXiv 2307.02251), with integer weights."""

import hashlib
import math

import torch
from torch import Tensor, nn

LAYER_BITS = 13
"""The grid of the exact layer's inputs and outputs is 2**-13."""
# The input that the last column of weights multiplies.
_CONSTANT = 0.25
# The root mean square of a random signed byte.
_WEIGHT_SIZE = 74


def random_weights(seed: int, inputs: int, features: int) -> Tensor:
    """Signed bytes from a hash, which no version of a library can change."""
    stream = hashlib.shake_256(f"random layer {seed}".encode()).digest(features * (inputs + 1))
    return torch.frombuffer(bytearray(stream), dtype=torch.int8).reshape(features, inputs + 1)


def expand(inputs: Tensor, weights: Tensor) -> Tensor:
    """The layer's outputs, which have about the size of its inputs."""
    scaled = weights.to(inputs.dtype) / _divisor(weights)
    return nn.functional.linear(inputs, scaled[:, :-1], scaled[:, -1] * _CONSTANT).relu()


def expand_exactly(inputs: Tensor, weights: Tensor) -> Tensor:
    """As :func:`expand` on rounded inputs, with no rounding error. So no batch changes a bit."""
    unit = 2.0**LAYER_BITS
    whole = nn.functional.pad(inputs.double(), (0, 1), value=_CONSTANT).mul_(unit).round_()
    return (whole @ weights.double().T).relu_().div_(unit * _divisor(weights))


def largest_input(inputs: int) -> float:
    """Below this size, the sums in :func:`expand_exactly` stay under 2**53."""
    return 2.0 ** (53 - LAYER_BITS - 7 - inputs.bit_length())


def _divisor(weights: Tensor) -> float:
    """A power of two, so that dividing is exact."""
    return 2.0 ** round(math.log2(_WEIGHT_SIZE * math.sqrt(weights.shape[1])))
