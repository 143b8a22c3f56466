"""Turning rows into model inputs, and those into padded batches. Other columns are kept."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.huggingface.models import library

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

IGNORED = -100
"""The label of a position that has no loss."""

Row = Mapping[str, Any]
Batch = Mapping[str, Any]

_TOKENS = ("input_ids", "decoder_input_ids")
_ZERO_PADDED = ("attention_mask", "decoder_attention_mask", "token_type_ids", "position_ids")
_FEATURES = ("input_features", "pixel_values")


def require_columns(available: Collection[str], wanted: Collection[str]) -> None:
    if missing := [name for name in wanted if name not in available]:
        raise UnlearnError(
            f"The data has no column {some(missing)}; it has {some(list(available), 12)}. Name one "
            "of those, and keep it out of remove_columns in map()."
        )


def encoded(
    rows: Iterable[Row],
    encode: Callable[[Row], Row],
    columns: Sequence[str],
    *,
    bulky: Sequence[str] = (),
) -> Any:
    """``rows`` with the fields of ``encode`` added, and without the ``bulky`` columns.

    A ``datasets`` object stays one. Unless it streams, every row is encoded now, so that a bad
    one is found before any training.
    """
    datasets = library("datasets")
    if isinstance(rows, Mapping):
        raise UnlearnError(
            f"The data is a {type(rows).__name__} of {some(list(rows))}. Pass one split, as in "
            "data['train'], or a list of rows."
        )

    def encode_row(row: Row, place: int) -> Row:
        if not isinstance(row, Mapping):
            raise UnlearnError(
                f"Row {place} is a {type(row).__name__}. Pass rows that are dicts of columns."
            )
        require_columns(row, columns)
        try:
            if empty := [name for name in columns if row[name] is None]:
                raise UnlearnError(f"It has no value in {some(empty)}. Fill it, or drop the row.")
            return encode(row)
        except UnlearnError as error:
            raise UnlearnError(f"Row {place} cannot be encoded. {error}") from None

    if isinstance(rows, datasets.Dataset | datasets.IterableDataset):
        require_columns(rows.column_names or columns, columns)
        return rows.with_format(None).map(encode_row, with_indices=True, remove_columns=[*bulky])
    return [{**encode_row(row, place), **_others(row, bulky)} for place, row in enumerate(rows)]


def _others(row: Row, bulky: Sequence[str]) -> dict[str, Any]:
    made = (*_TOKENS, *_ZERO_PADDED, *_FEATURES, "labels", *bulky)
    return {name: value for name, value in row.items() if name not in made}


def pad_token_of(tokenizer: PreTrainedTokenizerBase) -> int:
    if tokenizer.pad_token_id is None:
        raise UnlearnError(
            f"The tokenizer of {tokenizer.name_or_path or 'this model'!r} has no pad token, so "
            "rows of different lengths cannot share a batch. Set one first: "
            "tokenizer.pad_token = tokenizer.eos_token."
        )
    return int(tokenizer.pad_token_id)


def collate(rows: Sequence[Row], pad: int, side: str = "right") -> dict[str, Any]:
    """Model inputs become tensors; every other column becomes a list, so that ids stay in."""
    fills = dict.fromkeys(_TOKENS, pad) | dict.fromkeys(_ZERO_PADDED, 0) | {"labels": IGNORED}
    batch: dict[str, Any] = {}
    for name in [name for name in (*fills, *_FEATURES) if name in rows[0]]:
        values = [_tensor(row[name]) for row in rows]
        if name in fills and values[0].ndim == 1:
            batch[name] = padded(values, fills[name], side)
        else:
            batch[name] = torch.stack(values)
    if "input_ids" in batch and not batch.keys() & {"attention_mask", "position_ids"}:
        lengths = [torch.ones(len(row["input_ids"]), dtype=torch.long) for row in rows]
        batch["attention_mask"] = padded(lengths, 0, side)
    elif "position_ids" in batch and not batch.keys() & {"attention_mask", "labels"}:
        # A packed row's texts are told apart by their positions, which a mask would override.
        batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, IGNORED)
    return batch | {name: [row.get(name) for row in rows] for name in rows[0] if name not in batch}


def padded(rows: Sequence[Tensor], fill: int, side: str = "right") -> Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=fill, padding_side=side)


def _tensor(value: object) -> Tensor:
    tensor = value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
    return tensor.float() if tensor.dtype == torch.float64 else tensor
