"""Sending each batch's indices along with it, from the worker to the training loop.

Queueing the sampler's output instead would mislabel batches whenever workers run ahead.
"""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.training.loaders import altered
from lightning_unlearn.training.randomness import owned_generators, seed_generators, seed_globals

Listener = Callable[[Numbers], None]


class SeededBatch(list[int]):
    """Indices that are read under a seed of their own, whichever worker reads them."""

    seed: int


class Forwarding:
    """Stands in for ``wrapped``, since ``worker_init_fn`` and others expect its attributes."""

    wrapped: Any

    def __init__(self, wrapped: Any, **own: Any) -> None:
        vars(self).update(wrapped=wrapped, **own)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.wrapped, name, value)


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
        return _Unwrapping(hidden._get_iterator(), listener=listener)

    vars(visible)["_get_iterator"] = get_iterator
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
        indices, batch = next(self.wrapped)
        if indices.dtype.kind not in "iu":
            raise UnlearnError(
                f"A batch cannot be attributed: the sampler gave {indices[:3].tolist()}, not row "
                "numbers. Index the dataset with integers, and pass the keys as ids=."
            )
        self.listener(indices)
        return batch
