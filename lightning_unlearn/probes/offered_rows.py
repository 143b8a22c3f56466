"""Which rows a user's loader offers a probe, and how a head is to batch them."""

from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler, SubsetRandomSampler

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import batch_size_of, is_stream, offered_indices, row_sampler
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set
from lightning_unlearn.store.registry import UNKNOWN

_IN_ORDER = (SequentialSampler, list, tuple, range, np.ndarray)


def obstacle_in(loader: Any) -> str | None:
    """Why the loader's rows cannot be encoded once and kept, if that is so."""
    if is_stream(loader):
        return "its data is a stream, or no DataLoader. Use a dataset that has indices"
    if loader.batch_sampler is None:
        return "its loader has batch_size=None. Let the loader batch single rows"
    sampler = row_sampler(loader)
    if isinstance(sampler, (*_IN_ORDER, SubsetRandomSampler, DistributedSampler)):
        return None
    with isolated(loader):
        drawn = np.hstack([NO_NUMBERS, *sampler]) if sampler is loader.batch_sampler else [*sampler]
    if len(drawn) == len(as_set(drawn)) == len(loader.dataset):
        return None
    return (
        f"its {type(sampler).__name__} does not give each row once an epoch. Choose the rows with "
        "a Subset, and weight the loss instead of the rows"
    )


def kept_rows(
    fit_data: FitData, loader: DataLoader[Any], erased: Erased
) -> tuple[Numbers, Numbers]:
    """The indices on offer, less the erased ones, and the sample behind each.

    A validation row without an id gets a negative number from its index.
    """
    indices = offered_indices(loader)
    indices = indices[fit_data.kept(loader, erased)[indices]]
    samples = fit_data.samples(loader)[indices]
    return indices, np.where(samples == UNKNOWN, UNKNOWN - 1 - indices, samples)


def describe_batches(loader: DataLoader[Any]) -> dict[str, Any]:
    """All that a head needs to know of the loader, when there is no data any more."""
    sampler = row_sampler(loader)
    generator: Any = getattr(sampler, "generator", None)
    return {
        "size": batch_size_of(loader),
        "drop_last": bool(getattr(loader.batch_sampler, "drop_last", False)),
        "shuffle": bool(getattr(sampler, "shuffle", not isinstance(sampler, _IN_ORDER))),
        "seed": generator.initial_seed() % 2**32 if hasattr(generator, "initial_seed") else None,
    }
