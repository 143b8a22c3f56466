"""Sets of samples as streams of batches, and the rows inside a batch."""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import (
    Batch,
    copied_batch,
    count_rows,
    map_fields,
    map_tensors,
)

Samples: TypeAlias = Iterable[Batch] | Dataset[Any]
"""A loader, a dataset, a list of batches, or a tuple of tensors with a row a sample."""

BATCH_SIZE = 256
TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_IGNORED_LABEL = -100
_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def as_batches(name: str, data: object) -> Iterable[Batch]:
    """A loader or other iterable of batches as it is; a dataset or ``(x, y)`` in batches."""
    if isinstance(data, tuple) and data and all(isinstance(part, Tensor) for part in data):
        if len({part.shape[:1] for part in data}) > 1 or data[0].ndim == 0:
            shapes = ", ".join(str(tuple(part.shape)) for part in data)
            raise UnlearnError(
                f"The tensors in {name}= have the shapes {shapes}. Each needs a row a sample."
            )
        data = TensorDataset(*data)
    if isinstance(data, Tensor) and data.ndim:
        return data.split(BATCH_SIZE) if len(data) else ()
    if isinstance(data, Dataset):
        return DataLoader(data, batch_size=BATCH_SIZE)
    is_id_list = isinstance(data, list | tuple) and any(isinstance(x, int | str) for x in data)
    if is_id_list or isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise UnlearnError(
            f"{name}= is a {type(data).__name__} that holds no batches. Pass the samples "
            "themselves: a DataLoader, a dataset, a list of batches or a tuple of tensors."
        )
    return data


def dropped_rows(data: Iterable[Batch]) -> int:
    """How many samples a loader with ``drop_last`` never yields."""
    if not (isinstance(data, DataLoader) and data.drop_last and data.batch_size):
        return 0
    try:
        return len(data.sampler) % data.batch_size  # type: ignore[arg-type]
    except TypeError:
        return 0


def dataset_rows(data: Iterable[Batch]) -> set[tuple[int, int]]:
    """Which rows of which dataset a loader reads, where its sampler makes that plain."""
    if not isinstance(data, DataLoader) or data.batch_size is None:
        return set()
    dataset, sampler = data.dataset, data.sampler
    if isinstance(sampler, SubsetRandomSampler):
        rows = [int(row) for row in sampler.indices]
    elif isinstance(sampler, SequentialSampler | RandomSampler):
        rows = list(range(len(sampler.data_source)))
    else:
        return set()
    while isinstance(dataset, Subset):
        rows = np.asarray(dataset.indices)[rows].tolist()
        dataset = dataset.dataset
    return {(id(dataset), row) for row in rows}


def has_rows(batch: Batch) -> bool:
    try:
        return count_rows(batch) > 0
    except UnlearnError:
        # A task that scores samples itself may take batches without any tensor.
        return batch is not None


def target_of(batch: Batch, field: Hashable = None) -> Any:
    """That field; by default a tuple's second item, or a mapping's with a label's usual name."""
    if field is not None:
        return batch[field]
    if isinstance(batch, Mapping):
        return next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    return batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None


def with_target(batch: Batch, target: Tensor, field: Hashable = None) -> Batch:
    old = target_of(batch, field)
    return map_fields(batch, lambda value: target if value is old else value)


def row_digests(batch: Batch, size: int | None = None) -> list[bytes]:
    """A hash of each row without its padding, or nothing if the batch does not split into rows."""
    size = count_rows(batch) if size is None else size
    columns: list[Any] = []

    def gather(value: Any, content: Tensor | None = None) -> None:
        if isinstance(value, Mapping):
            # Sorted, so that the order of the fields does not matter.
            for key in sorted(value, key=str):
                gather(value[key], _content_mask(value, key))
        elif not _is_column(value):
            map_fields(value, gather)
        elif len(value) == size:
            columns.append(_cells(value, content))

    gather(batch)
    return [hashlib.sha256(b"".join(row)).digest()[:16] for row in zip(*columns, strict=True)]


def prepared(
    model: nn.Module, batch: Batch, datamodule: LightningDataModule | None = None
) -> Batch:
    """A copy of the batch on the model's device, after the transfer hooks that a Trainer runs."""
    tensors = chain(model.parameters(), model.buffers())
    device = next((tensor.device for tensor in tensors), torch.device("cpu"))
    # An ensemble has no hooks of its own, but its members do.
    owner = next((m for m in model.modules() if hasattr(m, "on_after_batch_transfer")), None)
    if owner is None and datamodule is None:
        return map_tensors(batch, lambda tensor: tensor.to(device, copy=True))

    def hook(name: str) -> Callable[..., Batch]:
        return getattr(datamodule if owner is None or _overrides(datamodule, name) else owner, name)

    batch = hook("on_before_batch_transfer")(copied_batch(batch), 0)
    return hook("on_after_batch_transfer")(hook("transfer_batch_to_device")(batch, device, 0), 0)


def _overrides(datamodule: LightningDataModule | None, name: str) -> bool:
    """Whether it has its own version of the hook, in either of Lightning's packages."""
    hook = getattr(datamodule, name, None)
    return hook is not None and not hook.__module__.endswith(".core.hooks")


def _is_column(value: object) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list | tuple) and all(isinstance(x, str | int | float) for x in value)


def _content_mask(batch: Mapping[Any, Any], key: Any) -> Tensor | None:
    """Where a field of tokens is not padding, by the conventions of Hugging Face's collators."""
    field, is_target = batch[key], key == "labels" or str(key).startswith("decoder_")
    guide = batch.get("labels" if is_target else "attention_mask")
    if not (isinstance(field, Tensor) and isinstance(guide, Tensor)):
        return None
    if field.ndim != 2 or field.shape != guide.shape:
        return None
    return guide != (_IGNORED_LABEL if is_target else 0)


def _cells(
    column: Tensor | np.ndarray | Sequence[object], content: Tensor | None
) -> Iterable[bytes | np.ndarray]:
    if not isinstance(column, Tensor):
        cells = column.tolist() if isinstance(column, np.ndarray) else column
        return [repr(cell).encode() for cell in cells]
    flat = column.detach().cpu().to_dense().flatten().contiguous()
    rows = flat.view(torch.uint8).reshape(len(column), flat.nbytes // max(len(column), 1)).numpy()
    if content is None:
        return rows
    kept = content.cpu().numpy().repeat(column.element_size(), axis=1)
    return [row[own] for row, own in zip(rows, kept, strict=True)]
