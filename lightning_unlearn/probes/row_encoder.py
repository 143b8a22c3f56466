"""Encoding rows so that each one's features repeat bit for bit, whichever others there are.

The width, the size of the batch and the place in it all change float results. So a row's own
length decides its width, every batch has one size, and a hash of the row decides its place.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import move_data_to_device
from numpy.typing import NDArray
from torch import Tensor, nn

from lightning_unlearn._runtime.draws import moved
from lightning_unlearn._runtime.randomness import global_state
from lightning_unlearn._weights.hashes import bytes_of
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.functional.batches import copied_batch, map_fields, map_tensors
from lightning_unlearn.probes.probe import Probe

OPAQUE = 0
"""The digest of a row whose content cannot be read, and so never counts as unchanged."""
_MASK = "attention_mask"
_SMALL_ENCODER = 1_000_000
_CPU_BATCH, _ACCELERATOR_BATCH = 8, 32
_SAME_BUT_FOR_ROUNDING = 0.01


@dataclass(slots=True)
class SingleRow:
    """``inputs`` and ``targets`` are batches of one, and ``features`` lack that dimension."""

    sample: int
    digest: int
    inputs: Any
    targets: Tensor
    features: NDArray[Any] | None = None


def batch_size_for(trainer: Trainer, probe: Probe) -> int:
    """A small encoder gains less from batches than filling their empty places would cost."""
    if probe.encode_batch:
        return probe.encode_batch
    if trainer.strategy.root_device.type != "cpu":
        return _ACCELERATOR_BATCH
    is_small = sum(p.numel() for p in probe.encoder.parameters()) < _SMALL_ENCODER
    return 1 if is_small else _CPU_BATCH


class RowEncoder:
    """The probe must be on the Trainer's device, and gradients must be off."""

    def __init__(self, trainer: Trainer, probe: Probe) -> None:
        self._probe, self._size = probe, batch_size_for(trainer, probe)
        self._plugin, self._device = trainer.precision_plugin, trainer.strategy.root_device
        self._is_plain = self._device.type == "cpu" and trainer.precision == "32-true"
        self._heeds_mask: bool | None = None
        self._is_tested = False
        configs = (getattr(part, "config", None) for part in probe.encoder.modules())
        limits = (getattr(config, "max_position_embeddings", None) or 0 for config in configs)
        self._widest = min((limit for limit in limits if limit > 0), default=2**31)

    def row(self, sample: int, inputs: Any, targets: Tensor) -> SingleRow:
        """Without the padding that other rows may have caused."""
        if _has_mask(inputs):
            if self._heeds_mask is None:
                self._heeds_mask = self._ignores_padding(inputs)
            if self._heeds_mask:
                inputs = _with_width(inputs, _length(inputs))
        digest = hashlib.sha256()
        is_read = _hash(digest, inputs) and _hash(digest, targets)
        number = int.from_bytes(digest.digest()[:7]) + 1 if is_read else OPAQUE
        return SingleRow(sample, number, inputs, targets)

    def encode(self, rows: Iterable[SingleRow]) -> None:
        """Give each row its features, and let go of its inputs."""
        waiting: dict[Any, dict[int, list[SingleRow]]] = defaultdict(dict)
        for row in rows:
            if not self._is_tested:
                self._test_on(row)
            elif self._size == 1 or not _can_stack(row.inputs):
                row.features, row.inputs = self._run(_copy(row.inputs))[0], None
            if row.features is None:
                row.inputs = self._padded(row.inputs)
                places = waiting[_shape_of(row.inputs)]
                places.setdefault(row.digest % self._size, []).append(row)
                if len(places) == self._size:
                    self._encode_one_batch(places)
        for places in waiting.values():
            while places:
                self._encode_one_batch(places)

    def _encode_one_batch(self, places: dict[int, list[SingleRow]]) -> None:
        rows = {place: queue.pop() for place, queue in places.items()}
        filler = next(iter(rows.values()))
        features = self._run(_stacked([rows.get(n, filler).inputs for n in range(self._size)]))
        for place, row in rows.items():
            row.features, row.inputs = features[place], None
            if not places[place]:
                del places[place]

    def _run(self, inputs: Any) -> NDArray[Any]:
        if self._is_plain:
            features = self._probe.encode(inputs)
        else:
            inputs = move_data_to_device(self._plugin.convert_input(inputs), self._device)
            with self._plugin.forward_context():
                features = self._probe.encode(inputs)
        return as_array(features)

    def _test_on(self, row: SingleRow) -> None:
        """Whether the encoder mixes rows or is random. A row that goes alone is encoded by it."""
        before, alone = global_state(), self._size == 1 or not _can_stack(row.inputs)
        inputs = [row.inputs] if alone else [self._padded(row.inputs)] * self._size
        first = self._run(_stacked(inputs))
        if first.shape[:1] != (len(inputs),):
            raise UnlearnError(
                f"The encoder gave features of the shape {first.shape} for {len(inputs)} rows. "
                "Have it keep the batch as the first dimension, also for a batch of one."
            )
        may_be_random = self._device.type != "cpu" or moved(before, global_state())
        if may_be_random and not _same(first[0], self._run(_stacked(inputs))[0]):
            raise UnlearnError(
                "The encoder gives other features each time, so they could not be repeated. Turn "
                "off its randomness in evaluation mode, or move it into the dataset."
            )
        if not alone:
            others = [map_tensors(inputs[0], lambda tensor: tensor.flip(-1))] * (self._size - 1)
            if not _same(first[0], self._run(_stacked([inputs[0], *others]))[0]):
                warn("The encoder mixes the rows of a batch, so each row is encoded alone.")
                self._size = 1
                return self._test_on(row)
        else:
            row.features, row.inputs = first[0], None
        self._is_tested = True
        return None

    def _ignores_padding(self, inputs: Any) -> bool:
        length = _length(inputs)
        wider = max(min(length + 4, self._widest), inputs[_MASK].shape[1])
        try:
            short, long = (self._run(_copy(_with_width(inputs, n))) for n in (length, wider))
        except (RuntimeError, IndexError, ValueError):
            # It takes only one width.
            return False
        bound = _SAME_BUT_FOR_ROUNDING * np.linalg.norm(short)
        return short.shape == long.shape and bool(np.linalg.norm(short - long) <= bound)

    def _padded(self, inputs: Any) -> Any:
        """To one of a few widths, so that batches fill."""
        if not (self._heeds_mask and _has_mask(inputs)):
            return inputs
        length = inputs[_MASK].shape[1]
        step = max(4, 1 << max(length.bit_length() - 3, 0))
        return _with_width(inputs, max(min(-(-length // step) * step, self._widest), length))


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A copy. NumPy lacks some of the short float types, and float32 holds them all."""
    is_short = tensor.is_floating_point() and tensor.dtype.itemsize < 4
    return (tensor.float() if is_short else tensor).numpy(force=True).copy()


def _same(one: NDArray[Any], other: NDArray[Any]) -> bool:
    return one.tobytes() == other.tobytes()


def _has_mask(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and getattr(inputs.get(_MASK), "ndim", 0) == 2


def _length(inputs: Any) -> int:
    shown = inputs[_MASK][0].nonzero()
    return int(shown[-1]) + 1 if len(shown) else 1


def _with_width(inputs: Any, width: int) -> Any:
    shape = inputs[_MASK].shape
    # Padding by a negative amount cuts.
    return map_tensors(
        inputs, lambda t: nn.functional.pad(t, (0, width - shape[1])) if t.shape == shape else t
    )


def _hash(digest: Any, value: Any) -> bool:
    """False if some part of the value is of a type that cannot be read."""
    if isinstance(value, Tensor):
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(bytes_of(value))
        return True
    if isinstance(value, Mapping):
        return all(_hash(digest, item) for item in sorted(value.items(), key=lambda kv: str(kv[0])))
    if isinstance(value, list | tuple):
        return all(_hash(digest, item) for item in value)
    digest.update(ascii(value).encode())
    return value is None or isinstance(value, str | bytes | int | float)


def _can_stack(inputs: Any) -> bool:
    fields = inputs.values() if isinstance(inputs, Mapping) else [inputs]
    return all(
        field.shape[:1] == (1,) if isinstance(field, Tensor) else isinstance(field, str | None)
        for field in fields
    ) and any(isinstance(field, Tensor) for field in fields)


def _shape_of(inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return tuple((name, _shape_of(value)) for name, value in inputs.items())
    return (inputs.dtype, inputs.shape) if isinstance(inputs, Tensor) else inputs


def _copy(inputs: Any) -> Any:
    """New memory is always aligned alike, and alignment can choose the kernel."""
    return inputs.clone() if isinstance(inputs, Tensor) else copied_batch(inputs)


def _stacked(rows: list[Any]) -> Any:
    first = rows[0]
    if len(rows) == 1:
        return _copy(first)
    if isinstance(first, Tensor):
        return torch.cat(rows)
    batch = map_fields(first, lambda value: value)
    for name in [name for name, value in first.items() if isinstance(value, Tensor)]:
        batch[name] = torch.cat([row[name] for row in rows])
    return batch
