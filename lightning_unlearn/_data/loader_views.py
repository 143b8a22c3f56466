"""A loader like the user's, over chosen rows of one or more datasets."""

import copy
from typing import Any

from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_unlearn._data.loaders import COMBINED, altered, row_sampler
from lightning_unlearn.store.numbers import Numbers


class _Chosen(Subset[Any]):
    """Hooks and ``worker_init_fn`` expect the attributes of the user's own dataset."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "own" not in vars(self):
            raise AttributeError(name)
        return getattr(vars(self)["own"], name)


def view_of(loader: Any, datasets: list[Any], indices: Numbers, batching: dict[str, Any]) -> Any:
    """``indices`` count through ``datasets``, the loader's own first. None for a custom sampler."""
    old, batches = row_sampler(loader), loader.batch_sampler
    whole = datasets[0] if len(datasets) == 1 else ConcatDataset(datasets)
    dataset: Any = _Chosen(whole, indices.tolist())
    dataset.own = loader.dataset
    sampler = _sampler_over(old, dataset, len(loader.dataset), indices)
    if sampler is None or old is batches:
        return None
    if batches is None:
        return altered(loader, dataset=dataset, sampler=sampler)
    options = {"batch_size": batches.batch_size, "drop_last": batches.drop_last} | batching
    batches = BatchSampler(sampler, **options)
    return altered(loader, dataset=dataset, sampler=sampler, batch_sampler=batches, **options)


def collection_with(collection: Any, loaders: list[Any]) -> Any:
    """What a ``train_dataloader`` hook returned, with other loaders in the same places."""
    is_combined = isinstance(collection, COMBINED)
    combined = copy.copy(collection) if is_combined else COMBINED[0](collection)
    combined.flattened = loaders
    return combined if is_combined else combined.iterables


def _sampler_over(old: Any, dataset: Any, rows: int, indices: Numbers) -> Any:
    new = copy.copy(old)
    if type(old) in (SequentialSampler, RandomSampler) and len(old.data_source) == rows:
        new.data_source = dataset
    elif type(old) is SubsetRandomSampler:
        new.indices = range(len(dataset))
    elif isinstance(old, list | tuple | range) and all(isinstance(index, int) for index in old):
        new = range(len(dataset))
    elif type(old) is WeightedRandomSampler and len(old.weights) == rows > indices.max(initial=0):
        new.weights = old.weights[indices]
        new.num_samples = len(indices) if old.num_samples == rows else old.num_samples
    elif type(old) is DistributedSampler:
        options = (old.num_replicas, old.rank, old.shuffle, old.seed, old.drop_last)
        new = DistributedSampler(dataset, *options)
    else:
        return None
    return new
