"""Saving, restoring and seeding the global generators, and those that loaders own."""

import os
import random
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from lightning_unlearn._runtime.internals import (
    BACK_REFERENCES,
    has_mps_generator,
    numpy_global_generator,
)

_SEED_VARIABLES = ("PL_GLOBAL_SEED", "PL_SEED_WORKERS")
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_SEARCH_LIMIT = 2000
_SMALL_CONTAINER = 32


def global_state() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [],
        "numpy": np.random.get_state(),
        "python": random.getstate(),
        "environment": {name: os.environ.get(name) for name in _SEED_VARIABLES},
        **({"mps": torch.mps.get_rng_state()} if has_mps_generator() else {}),
    }


def restore_global_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    for device, device_state in zip(range(torch.cuda.device_count()), state["cuda"], strict=False):
        torch.cuda.set_rng_state(device_state, device)
    if "mps" in state and has_mps_generator():
        torch.mps.set_rng_state(state["mps"])
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])
    for name in _SEED_VARIABLES:
        os.environ.pop(name, None)
        if state["environment"][name] is not None:
            os.environ[name] = state["environment"][name]


def seed_globals(seed: int) -> None:
    """Quick enough for every batch; ``torch.manual_seed`` takes thirty times as long."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)
    if has_mps_generator():
        torch.mps.manual_seed(seed)


@contextmanager
def isolated(*owners: object) -> Iterator[None]:
    """Leave the global generators, and those that ``owners`` hold, as they were."""
    generators = owned_generators(*owners)
    state, states = global_state(), states_of(generators)
    try:
        yield
    finally:
        restore_global_state(state)
        restore_states(generators, states)


@contextmanager
def deterministic_kernels(device: torch.device) -> Iterator[None]:
    """On a GPU, ask for kernels that repeat their bits. An operation without one only warns.

    So does the backward pass of fused attention, which repeats only if torch may raise instead.
    """
    if device.type not in ("cuda", "mps") or torch.are_deterministic_algorithms_enabled():
        yield
        return
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    benchmark, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.backends.cudnn.benchmark = benchmark


def owned_generators(*owners: object) -> list[Any]:
    """The generators in reach of a loader, sampler, dataset or transform, in a stable order."""
    found, seen = [], {id(torch.default_generator), id(numpy_global_generator())}
    queue = deque(owners)
    while queue and len(seen) < _SEARCH_LIMIT:
        value = queue.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, _GENERATORS):
            if not isinstance(value, random.SystemRandom):
                found.append(value)
        elif isinstance(value, list | tuple | dict):
            if len(value) <= _SMALL_CONTAINER:
                queue.extend(value.values() if isinstance(value, dict) else value)
        elif not isinstance(value, type | ModuleType | FunctionType | torch.Tensor):
            attributes = getattr(value, "__dict__", {}).items()
            queue.extend(item for name, item in attributes if name not in BACK_REFERENCES)
    return found


def states_of(generators: list[Any]) -> list[Any]:
    return [[type(generator).__name__, _state_of(generator)] for generator in generators]


def restore_states(generators: list[Any], states: list[Any]) -> bool:
    """False if the states are those of other generators."""
    if [type(generator).__name__ for generator in generators] != [kind for kind, _ in states]:
        return False
    for generator, (_, state) in zip(generators, states, strict=True):
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = state
        elif isinstance(generator, random.Random):
            generator.setstate(state)
        else:
            generator.set_state(state)
    return True


def seed_generators(generators: list[Any], seed: int) -> None:
    for place, generator in enumerate(generators, start=1):
        own = (seed + place) % 2**32
        if isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        elif isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(own)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()
