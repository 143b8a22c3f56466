"""Differences between states, as the vectors that methods compute with."""

from torch import Tensor

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.functional.gradients import Vector, widened


def is_weight(name: str, value: object) -> bool:
    """By name, since a server may have the tensors without the module."""
    return isinstance(value, Tensor) and value.is_floating_point() and "running_" not in name


def change(before: State, after: State) -> Vector:
    """An infinity that both have, as in an attention mask, is no change."""
    return {
        name: (widened(after[name]) - widened(value)).nan_to_num(0.0)
        for name, value in before.items()
        if is_weight(name, value)
    }


def moved(state: State, by: Vector) -> State:
    return state | {name: (state[name] + part).to(state[name].dtype) for name, part in by.items()}
