"""How far a seeded generator has got, which shows whether a script was run again as before."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

GENERATORS = ("torch", "numpy", "python")
_MOST_DRAWS = 1 << 25
_LARGEST_STEP = 1 << 22
_SIGNATURE = 4

_Stream = Callable[[int], np.ndarray]


def moved(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The global generators whose next numbers differ between two ``global_state()``."""
    return [
        name
        for name in GENERATORS
        if not np.array_equal(
            _stream(name, before[name])(_SIGNATURE), _stream(name, after[name])(_SIGNATURE)
        )
    ]


def seed_of(state: Mapping[str, Any]) -> int:
    """The last seed that torch was given."""
    return torch.Generator().set_state(state["torch"]).initial_seed()


def draws_since_seeding(name: str, state: Mapping[str, Any], most: int = _MOST_DRAWS) -> int | None:
    """How many numbers that generator has given since it got torch's seed, if at most ``most``."""
    seed = seed_of(state)
    seeded = {
        "torch": lambda: torch.Generator().manual_seed(seed).get_state(),
        "numpy": lambda: np.random.RandomState(seed % 2**32).get_state(),
        "python": lambda: random.Random(seed).getstate(),
    }
    signature, stream = _stream(name, state[name])(_SIGNATURE), _stream(name, seeded[name]())
    passed, window = 0, stream(_SIGNATURE)
    while passed <= most:
        window = np.concatenate([window[-_SIGNATURE:], stream(min(passed + 4096, _LARGEST_STEP))])
        for place in np.flatnonzero(window[:-_SIGNATURE] == signature[0]).tolist():
            if np.array_equal(window[place : place + _SIGNATURE], signature):
                return passed + place if passed + place <= most else None
        passed += len(window) - _SIGNATURE
    return None


def _stream(name: str, state: Any) -> _Stream:
    """The raw numbers that follow ``state``. All three are Mersenne Twisters."""
    if name == "torch":
        generator = torch.Generator().set_state(state)
        return lambda n: torch.empty(n, dtype=torch.int32).random_(generator=generator).numpy()
    if name == "numpy":
        legacy = np.random.RandomState(0)
        legacy.set_state(state)
        return lambda n: np.frombuffer(legacy.bytes(4 * n), np.uint32)
    plain = random.Random(0)
    plain.setstate(state)
    return lambda n: np.frombuffer(plain.randbytes(4 * n), np.uint32)
