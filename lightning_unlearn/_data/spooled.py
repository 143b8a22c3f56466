"""A stream's rows in a temporary file, so that they can be read by index."""

import io
import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_unlearn._data.indexed_loader import own_reads
from lightning_unlearn._data.rows import field_of
from lightning_unlearn._runtime.randomness import (
    isolated,
    owned_generators,
    seed_generators,
    seed_globals,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import explain_write_errors

_CHUNK = 64
_PLAIN_LOADERS = ("torch", "torchdata", "litdata")
_OR_LINEAGE = "or use LineageCallback and 'retrain'"


def can_spool(loader: Any) -> bool:
    """Whether it batches the single rows of a stream, and does nothing else to the batches."""
    if not (isinstance(loader, DataLoader) and isinstance(loader.dataset, IterableDataset)):
        return False
    package = type(loader).__iter__.__module__.partition(".")[0]
    return loader.batch_size is not None and package in _PLAIN_LOADERS


def spooled(loader: DataLoader[Any], ids: Any, subjects: Any) -> DataLoader[Any]:
    """A loader that batches the same rows in the same way. ``ids`` and ``subjects`` name fields."""
    return DataLoader(
        SpooledRows(loader, ids, subjects),
        batch_size=loader.batch_size,
        collate_fn=loader.collate_fn,
        drop_last=loader.drop_last,
        pin_memory=loader.pin_memory,
    )


class SpooledRows(Dataset[Any]):
    """The file has no name, so it goes with this object or with the process."""

    def __init__(self, loader: DataLoader[Any], ids: Any, subjects: Any) -> None:
        self._stream = f"The stream {type(loader.dataset).__name__}"
        if not all(isinstance(f, str | int) for f in (ids, ids if subjects is None else subjects)):
            raise UnlearnError(
                f"{self._stream} has no indices. Put the id in each row and name that field, as in "
                "ids='id' (or ids=2 for a tuple's third item), and likewise for subjects=."
            )
        self.ids: list[Any] = []
        self.subjects: list[Any] | None = None if subjects is None else []
        self._ends, self._places = array("q", [0]), dict[str, int]()
        with isolated(loader), own_reads:
            self._write(_rows_of(loader, seed=0), ids, subjects)
            self._require_repeatable([*islice(_rows_of(loader, seed=1), _CHUNK)], ids)
        del self._places
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        self._file.seek(self._ends[index])
        return pickle.loads(self._file.read(self._ends[index + 1] - self._ends[index]))

    def _write(self, rows: Iterator[Any], ids: Any, subjects: Any) -> None:
        with explain_write_errors("The temporary folder"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        for row in rows:
            name = self._field(row, ids, "ids")
            if self._places.setdefault(repr(name), len(self)) != len(self):
                raise UnlearnError(
                    f"{self._stream} yields the id {name!r} twice, and SISA reads it only once, to "
                    "its end. Have it yield each row once, divided among any workers; max_steps "
                    "or max_epochs then repeats the rows."
                )
            self.ids.append(name)
            if self.subjects is not None:
                self.subjects.append(self._field(row, subjects, "subjects"))
            packed = self._packed(row)
            with explain_write_errors("The temporary folder"):
                self._ends.append(self._ends[-1] + self._file.write(packed))
            if len(self) % _CHUNK == 0:
                self._require_room()

    def _require_room(self) -> None:
        """A stream that never ends must not fill the disk."""
        if self._ends[-1] > shutil.disk_usage(folder := tempfile.gettempdir()).free:
            raise UnlearnError(
                f"{self._stream} has filled half of the free space in {folder} with "
                f"{len(self):,} rows, and SISA reads it to its end. Have it end, or set TMPDIR to "
                f"a larger disk, {_OR_LINEAGE}."
            )

    def _packed(self, row: Any, *, memo: bool = True) -> bytes:
        pickler = _RowPickler(packed := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.fast = not memo
        try:
            pickler.dump(row)
        except (pickle.PicklingError, TypeError, AttributeError, ValueError) as error:
            raise UnlearnError(
                f"{self._stream} yields a row that cannot be kept in a file ({error}). Have it "
                f"yield tensors, numbers and text, {_OR_LINEAGE}."
            ) from error
        return packed.getvalue()

    def _settled(self, row: Any) -> bytes:
        """Without a memo, equal rows give equal bytes whichever of their parts are one object."""
        return self._packed(pickle.loads(self._packed(row)), memo=False)

    def _field(self, row: Any, name: str | int, what: str) -> Any:
        try:
            value = field_of(row, name)
        except LookupError:
            raise UnlearnError(
                f"{self._stream} yields a {type(row).__name__} without the field {name!r}. Put "
                f"that field in each row, or correct {what}=."
            ) from None
        return value.tolist() if hasattr(value, "tolist") else value

    def _require_repeatable(self, rows: list[Any], ids: Any) -> None:
        """A row's random draws would depend on the rows before it, and be the same each epoch."""
        for row in rows:
            name = self._field(row, ids, "ids")
            place = self._places.get(repr(name))
            if place is None or self._settled(row) != self._settled(self[place]):
                raise UnlearnError(
                    f"{self._stream} reads otherwise the second time, at the id {name!r}. It may "
                    "shuffle, but must yield the same rows. Move random augmentation to the "
                    f"collate_fn or to on_after_batch_transfer, {_OR_LINEAGE}."
                )


def _rows_of(loader: DataLoader[Any], seed: int) -> Iterator[Any]:
    seed_globals(seed)
    seed_generators(owned_generators(loader.dataset), seed)
    if not loader.num_workers:
        return iter(loader.dataset)
    chunks = DataLoader(
        loader.dataset,
        batch_size=_CHUNK,
        collate_fn=list,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    return chain.from_iterable(chunks)


class _RowPickler(pickle.Pickler):
    """torch would write the whole table that a row is a view of."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided:
            return NotImplemented
        flat = value.detach().cpu().resolve_conj().reshape(-1)
        flat = flat.clone(memory_format=torch.contiguous_format)
        return _tensor, (flat.view(torch.uint8).numpy().tobytes(), value.dtype, tuple(value.shape))


def _tensor(content: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype)
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.frombuffer(content, np.uint8)
    return tensor
