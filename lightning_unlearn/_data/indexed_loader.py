"""Sending each batch's indices along with it, from the worker to the training loop.

Queueing the sampler's output instead would mislabel batches whenever workers run ahead.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from lightning_unlearn._data.loaders import altered
from lightning_unlearn._data.wrappers import Forwarding
from lightning_unlearn._runtime.internals import iterate_with, new_iterator
from lightning_unlearn._runtime.randomness import owned_generators, seed_generators, seed_globals
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.numbers import Numbers

Listener = Callable[[Numbers], None]


class SeededBatch(list[int]):
    """Indices that are read under a seed of their own, whichever worker reads them."""

    seed: int


class _OwnReads:
    """Marks the reads of the training loop, and of this library, as against a hook's."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


own_reads = _OwnReads()


def capturing(
    loader: DataLoader[Any], listener: Listener, *, gathers: bool = False
) -> DataLoader[Any]:
    """A copy of ``loader`` that tells ``listener`` the indices of each batch as it is taken.

    The copy keeps its class and shows the user's dataset; only its iterators differ. With
    ``gathers``, a batch of plain tensors is taken from them in one step, instead of row by row.
    """
    visible = altered(loader)
    reference = weakref.ref(visible)

    def get_iterator() -> _Unwrapping:
        current: Any = reference()
        generators = owned_generators(current.dataset, current.collate_fn)
        dataset: Any = _Indexed(current.dataset, generators=generators)
        collate = current.collate_fn
        if gathers and collate is default_collate and _is_tensors(current.dataset):
            dataset, collate = _Gathered(current.dataset), list
        hidden = altered(current, dataset=dataset, collate_fn=_Collate(collate))
        before = dict(vars(hidden))
        with own_reads:
            iterator = new_iterator(hidden)
        # A loader that resumes in the middle of an epoch has now used up its saved place.
        changed = {k: v for k, v in vars(hidden).items() if k not in before or v is not before[k]}
        vars(current).update(changed)
        return _Unwrapping(iterator, listener=listener)

    iterate_with(visible, get_iterator)
    return visible


class _Indexed(Forwarding):
    def __len__(self) -> int:
        return len(self.wrapped)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return index, self.wrapped[index]

    def __getitems__(self, indices: Any) -> tuple[Any, Any]:
        if isinstance(indices, SeededBatch):
            seed_globals(indices.seed)
            seed_generators(self.generators, indices.seed)
        dataset = self.wrapped
        if read_many := getattr(dataset, "__getitems__", None):
            return indices, read_many(indices)
        return indices, [dataset[index] for index in indices]


def _is_tensors(dataset: Any) -> bool:
    """Whether stacking its rows gives the very bytes and layout that indexing its tensors does."""
    if type(dataset) is Subset:
        return _is_tensors(dataset.dataset)
    return type(dataset) is TensorDataset and all(
        type(t) is Tensor
        and t.layout == torch.strided
        and t.is_contiguous()
        and not t.requires_grad
        for t in dataset.tensors
    )


class _Gathered(Forwarding):
    def __len__(self) -> int:
        return len(self.wrapped)

    def __getitems__(self, indices: Any) -> tuple[Any, Any]:
        dataset: Any = self.wrapped
        rows = indices
        while isinstance(dataset, Subset):
            dataset, rows = dataset.dataset, [int(dataset.indices[row]) for row in rows]
        places = torch.from_numpy(np.asarray(rows, np.int64) % len(dataset))
        return indices, [t.index_select(0, places.to(t.device)) for t in dataset.tensors]


class _Collate:
    def __init__(self, collate: Callable[[Any], Any]) -> None:
        self.collate = collate

    def __call__(self, read: tuple[Any, Any]) -> tuple[Any, Any]:
        indices, rows = read
        return np.asarray(indices).reshape(-1), self.collate(rows)


class _Unwrapping(Forwarding):
    def __iter__(self) -> "_Unwrapping":
        return self

    def __len__(self) -> int:
        return len(self.wrapped)

    def __next__(self) -> Any:
        with own_reads:
            indices, batch = next(self.wrapped)
        if indices.dtype.kind not in "iu":
            raise UnlearnError(
                f"A batch cannot be attributed: the sampler gave {indices[:3].tolist()}, not row "
                "numbers. Index the dataset with integers, and pass the keys as ids=."
            )
        self.listener(indices)
        return batch
