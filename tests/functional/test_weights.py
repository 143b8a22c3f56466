import math
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn._weights.state_files import from_bytes, to_bytes


def test_the_hash_follows_names_dtypes_shapes_and_values_but_not_layout():
    weight = torch.arange(6.0).reshape(2, 3)
    variants = [
        {"a": weight},
        {"b": weight},
        {"a": weight.reshape(3, 2)},
        {"a": weight.view(torch.int32)},
        {"a": weight.nextafter(weight + 1)},
    ]
    assert len(set(map(weights_hash, variants))) == len(variants)
    assert weights_hash({"a": weight.T.contiguous().T}) == weights_hash({"a": weight})
    layer = nn.Linear(2, 2)
    assert weights_hash(layer) == weights_hash(dict(reversed(layer.state_dict().items())))


def test_nested_state_comes_back_with_its_types():
    plain = {
        1: (None, True, "text", b"\0", {2}),
        "rates": [math.inf, 0.1],
        "milestones": Counter({3: 1}),
        "recent": deque([1], 4),
        "ordered": OrderedDict(a=np.float32(0.5)),
    }
    assert repr(from_bytes(to_bytes(plain))) == repr(plain)
    weight = torch.ones(1000, dtype=torch.bfloat16)
    data = to_bytes({"tied": [weight, weight], "array": np.eye(2)})
    assert len(data) < 3000
    assert all(torch.equal(copy, weight) for copy in from_bytes(data)["tied"])
    assert np.array_equal(from_bytes(data)["array"], np.eye(2))


def test_flat_weights_open_in_any_safetensors_reader():
    state = nn.Linear(2, 3).state_dict()
    assert weights_hash(safetensors.torch.load(to_bytes(state))) == weights_hash(state)


def test_what_needs_pickling_is_refused_both_ways(tmp_path):
    with pytest.raises(UnlearnError, match="'a/0' is a builtin_function"):
        to_bytes({"a": [print]})
    torch.save({"a": 1}, tmp_path / "pickled")
    with pytest.raises(UnlearnError, match="not one that lightning-unlearn wrote"):
        from_bytes((tmp_path / "pickled").read_bytes())
