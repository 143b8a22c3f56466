"""A row's digest depends on its content alone, and not on the rows that are read with it."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import Store
from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.item_digests import ItemReader

ROWS = 300


def item(draw, depth=2):
    leaves = [
        lambda: torch.ones(draw.choice([2, 3]), dtype=draw.choice([torch.float32, torch.int32])),
        lambda: np.full(2, draw.randrange(3)),
        lambda: [1] * draw.choice([3, 9]),
        draw.random,
    ]
    nested = [
        lambda: {"a": item(draw, depth - 1), draw.choice("bc"): 1},
        lambda: (item(draw, depth - 1), item(draw, depth - 1)),
        lambda: [item(draw, depth - 1)] * 9,
    ]
    return draw.choice(leaves + nested * bool(depth))()


def digests(folder, dataset, *groups):
    loader = DataLoader(dataset)
    fit_data = FitData(Store(folder, create=True), IdColumns(ids=range(len(dataset))), loader)
    reader = ItemReader(fit_data, b"key")
    return [value for rows in groups for value in reader.digests(loader, rows, rows).tolist()]


@pytest.mark.parametrize("size", [1, 2, 7])
def test_mixed_items_read_alike_in_groups_of_any_size(tmp_path, size):
    draw = random.Random(size)
    items, rows = [item(draw) for _ in range(ROWS)], np.arange(ROWS)
    together = digests(tmp_path, items, rows)
    assert digests(tmp_path, items, *np.array_split(rows, ROWS // size)) == together
    assert len(set(together)) > ROWS / 3


def test_tensors_in_bulk_read_as_their_items_do_and_show_one_changed_value(tmp_path):
    images = torch.arange(ROWS * 6.0).reshape(ROWS, 2, 3).transpose(1, 2)
    data, rows = TensorDataset(images, torch.arange(ROWS) % 2 == 0), np.arange(ROWS)[::-1].copy()
    before = digests(tmp_path, data, rows)
    assert digests(tmp_path, [*data], rows) == before
    images[290, 2, 1] += 1
    assert rows[np.not_equal(digests(tmp_path, data, rows), before)].tolist() == [290]
