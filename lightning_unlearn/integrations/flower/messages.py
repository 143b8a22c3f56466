"""What the server and its clients send each other, beyond the messages of Flower's FedAvg."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from flwr.app import ArrayRecord
from torch import Tensor

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError

T = TypeVar("T")

FORMAT = 1
IDENTIFY = "unlearn_identify"
"""The action of a query. Each task of a method is an action of a train message."""
SEED, EPOCHS = "unlearn-seed", "unlearn-epochs"
"""Keys that each train message's config gains."""
ROWS = "num-examples"


def to_arrays(state: State) -> ArrayRecord:
    """The tensors. NumPy has no bfloat16, and float32 holds each of its values."""
    return ArrayRecord(
        {
            name: value.float() if value.dtype == torch.bfloat16 else value
            for name, value in state.items()
            if isinstance(value, Tensor)
        }
    )


def to_state(arrays: ArrayRecord) -> State:
    try:
        return dict(arrays.to_torch_state_dict())
    except Exception as error:
        raise UnlearnError(
            f"The {type(arrays).__name__} does not hold arrays of numbers ({error}). Make it with "
            "ArrayRecord(model.state_dict())."
        ) from error


def only(records: Mapping[str, T], kind: str) -> T:
    """As in Flower's FedAvg, a record's key is free."""
    if len(records) != 1:
        raise UnlearnError(f"The message has {len(records)} {kind}s. Send exactly one.")
    return next(iter(records.values()))
