from collections import UserDict, namedtuple
from dataclasses import dataclass

import pytest
import torch

from lightning_unlearn import UnlearnError
from lightning_unlearn.functional.batches import count_rows, pick_rows

Pair = namedtuple("Pair", "x y")


@dataclass(frozen=True)
class Frozen:
    x: torch.Tensor
    y: list


SHAPES = {
    "tensor": lambda x, names: x,
    "list": lambda x, names: [x, x + 1],
    "named tuple": lambda x, names: Pair(x, tuple(names)),
    "two views": lambda x, names: ([x, x + 1], x),
    "mapping": lambda x, names: UserDict(x=x, names=names, inner={"x": x}, flag=True),
    "dataclass": lambda x, names: Frozen(x, names),
    "detection": lambda x, names: (
        [torch.zeros(3, int(row)) for row in x],
        [{"boxes": torch.ones(int(row) + 4)} for row in x],
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count", [2, 3])
def test_picking_rows_equals_collating_only_those(shape, count):
    x, names = torch.arange(count), ["a", "b", "c"][:count]
    batch = SHAPES[shape](x, names)
    assert count_rows(batch) == count
    picked = pick_rows(batch, [1])
    assert type(picked) is type(batch)
    assert repr(picked) == repr(SHAPES[shape](x[1:2], ["b"]))
    assert count_rows(picked) == 1
    assert repr(batch) == repr(SHAPES[shape](x, names))


def test_a_batch_without_rows_is_named():
    with pytest.raises(UnlearnError, match="type object holds no tensor"):
        count_rows(object())
