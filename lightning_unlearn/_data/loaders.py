"""Copies of a user's DataLoader with other rows. The user's own is never changed."""

import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lightning.fabric.utilities.distributed
import lightning.pytorch
import lightning_fabric.utilities.distributed
import numpy as np
import pytorch_lightning
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_unlearn._data.wrappers import Forwarding
from lightning_unlearn._runtime.internals import unstarted_copy
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers

Mask = NDArray[np.bool_]
Undivide = Callable[[Any], Any]
"""Gives the sampler inside one of Lightning's that divides it among the ranks."""
_LISTS = (list, tuple, range, np.ndarray)
_TORCHDATA_SAMPLERS = "torchdata.stateful_dataloader.sampler"
_DIVIDING = (
    lightning.fabric.utilities.distributed.DistributedSamplerWrapper,
    lightning_fabric.utilities.distributed.DistributedSamplerWrapper,
)
COMBINED = (lightning.pytorch.utilities.CombinedLoader, pytorch_lightning.utilities.CombinedLoader)


def is_stream(loader: Any) -> bool:
    return not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)


def loaders_in(collection: Any) -> list[Any]:
    """The loaders in whatever a ``train_dataloader`` or ``val_dataloader`` may return."""
    if collection is None:
        return []
    whole: Any = collection if isinstance(collection, COMBINED) else COMBINED[0](collection)
    return list(whole.flattened)


def altered(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    """A shallow copy. It keeps the class, whose constructor we could not call."""
    twin = unstarted_copy(loader)
    vars(twin).update(attributes)
    return twin


def with_batches(
    loader: DataLoader[Any], batches: Iterable[Any], **attributes: Any
) -> DataLoader[Any]:
    """A copy that yields the given lists of indices."""
    return altered(loader, batch_sampler=batches, sampler=batches, **attributes)


def read_by_workers(chunks: Any, loader: DataLoader[Any]) -> DataLoader[Any]:
    """Gives each of ``chunks`` as a list, from workers that are set up like the loader's."""
    return DataLoader(
        chunks,
        batch_size=None,
        collate_fn=list,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def row_sampler(loader: DataLoader[Any]) -> Any:
    """What chooses the rows: the sampler, or a batch sampler of the user's own."""
    batches = loader.batch_sampler
    if type(batches) is BatchSampler:
        return batches.sampler
    return loader.sampler if batches is None else batches


def batch_size_of(loader: Any) -> int | None:
    return getattr(getattr(loader, "batch_sampler", None), "batch_size", None)


def offered_indices(loader: DataLoader[Any]) -> Numbers:
    """The indices that the loader may yield."""
    sampler = row_sampler(loader)
    listed = sampler.indices if type(sampler) is SubsetRandomSampler else sampler
    if isinstance(listed, _LISTS) or hasattr(listed, "tolist"):
        return np.concatenate([NO_NUMBERS, *map(np.ravel, listed)]).astype(np.int64)
    return np.arange(len(loader.dataset))  # type: ignore[arg-type]


def is_rebuildable(loader: DataLoader[Any]) -> bool:
    """Whether :func:`restricted` gives the very order of a dataset that lacks the rows."""
    sampler, rows = row_sampler(loader), len(loader.dataset)  # type: ignore[arg-type]
    keep = np.ones(rows, np.bool_)
    return type(sampler) in _DIVIDING or _rebuilt(sampler, keep) is not None


def restricted(loader: DataLoader[Any], keep: Mask, undivide: Undivide | None) -> DataLoader[Any]:
    """A copy that never reads the indices that ``keep`` leaves out."""
    if keep[offered_indices(loader)].all():
        return altered(loader)
    old, batches = row_sampler(loader), loader.batch_sampler
    if undivide and type(old) in _DIVIDING:
        sampler = _divided(old, undivide(old), keep)
    else:
        sampler = _rebuilt(old, keep)
    if sampler is None or (old is batches and not _is_torchdatas(old, "BatchSampler")):
        sampler = _Filtered(old, keep)
    if batches is None:
        return altered(loader, sampler=sampler)
    if type(batches) is BatchSampler:
        batches = BatchSampler(sampler, batches.batch_size, batches.drop_last)
        return altered(loader, sampler=sampler, batch_sampler=batches)
    return altered(loader, batch_sampler=sampler)


def _divided(old: Any, inner: Any, keep: Mask) -> Any:
    """Erased rows go before the division, so that the ranks get equally many batches."""
    inner = _rebuilt(inner, keep) or _Filtered(inner, keep)
    return type(old)(inner, old.num_replicas, old.rank, old.shuffle, old.seed, old.drop_last)


def _rebuilt(old: Any, keep: Mask) -> Any:
    kept, new = np.flatnonzero(keep), copy.copy(old)
    if type(old) is SubsetRandomSampler:
        new.indices = [int(index) for index in old.indices if keep[index]]
        return new
    if isinstance(old, _LISTS) and all(np.ndim(index) == 0 for index in old):
        return [int(index) for index in old if keep[index]]
    if _is_torchdatas(old, "BatchSampler"):
        new.sampler = _rebuilt(old.sampler, keep)
        return None if new.sampler is None else new
    is_plain = type(old) in (SequentialSampler, RandomSampler)
    if (is_plain or _is_torchdatas(old, "RandomSampler")) and len(old.data_source) == len(keep):
        new.data_source = range(len(kept))
    elif type(old) is WeightedRandomSampler and len(old.weights) == len(keep):
        new.weights = old.weights[kept]
        new.num_samples = len(kept) if old.num_samples == len(keep) else old.num_samples
    elif type(old) is DistributedSampler:
        new = DistributedSampler(
            range(len(kept)),  # type: ignore[arg-type]
            old.num_replicas,
            old.rank,
            old.shuffle,
            old.seed,
            old.drop_last,
        )
    else:
        return None
    return _Renumbered(new, kept)


def _is_torchdatas(sampler: object, name: str) -> bool:
    """``StatefulDataLoader`` builds its own versions of torch's samplers."""
    return (type(sampler).__module__, type(sampler).__name__) == (_TORCHDATA_SAMPLERS, name)


class _Wrapper:
    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def set_epoch(self, epoch: int) -> None:
        for sampler in (self.inner, getattr(self.inner, "sampler", None)):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]

    @property
    def sampler(self) -> "_Wrapper":
        """Where Lightning looks for ``set_epoch`` on a batch sampler."""
        return self


class _Renumbered(_Wrapper):
    """A sampler over the kept rows alone, translated back to the dataset's indices."""

    def __init__(self, inner: Any, kept: Numbers) -> None:
        super().__init__(inner)
        self.kept = kept

    def __len__(self) -> int:
        return len(self.inner) if len(self.kept) else 0

    def __iter__(self) -> Iterator[int]:
        return _RenumberedDraws(iter(self.inner if len(self.kept) else ()), kept=self.kept)


class _RenumberedDraws(Forwarding):
    """It draws when the sampler's own iterator would, and saves its place if that one can."""

    def __iter__(self) -> "_RenumberedDraws":
        return self

    def __next__(self) -> int:
        return int(self.kept.item(next(self.wrapped)))


class _Filtered(_Wrapper):
    """A sampler that we cannot rebuild, with the erased rows struck from its output."""

    def __init__(self, inner: Any, keep: Mask) -> None:
        super().__init__(inner)
        self.keep = keep
        self._length: int | None = None

    def __len__(self) -> int:
        if self._length is None:
            len(self.inner)
            with isolated(self.inner):
                self._length = sum(1 for _ in self._struck())
        return self._length

    def __iter__(self) -> Iterator[Any]:
        # Lightning validates and steps schedulers at the announced last batch, so an epoch that
        # lost more draws than the counted one is topped up from its start.
        length = len(self) if hasattr(self.inner, "__len__") else None
        drawn: list[Any] = []
        for item in self._struck():
            if len(drawn) == length:
                return
            if length is not None:
                drawn.append(item)
            yield item
        yield from drawn[: (length or 0) - len(drawn)]

    def _struck(self) -> Iterator[Any]:
        for item in self.inner:
            if np.ndim(item) == 0:
                if self.keep[item]:
                    yield item
            elif batch := [index for index in item if self.keep[index]]:
                yield batch
