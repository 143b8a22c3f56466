"""Sending each batch's indices along with it, from the worker to the training loop.

Queueing the sampler's output instead would mislabel batches whenever workers run ahead.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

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


def capturing(loader: DataLoader[Any], listener: Listener) -> DataLoader[Any]:
    """A copy of ``loader`` that tells ``listener`` the indices of each batch as it is taken.

    The copy keeps its class and shows the user's dataset; only its iterators differ.
    """
    visible = altered(loader)
    reference = weakref.ref(visible)

    def get_iterator() -> _Unwrapping:
        current: Any = reference()
        generators = owned_generators(current.dataset, current.collate_fn)
        hidden = altered(
            current,
            dataset=_Indexed(current.dataset, generators=generators),
            collate_fn=_Collate(current.collate_fn),
        )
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
