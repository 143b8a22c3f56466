"""Modules whose state is legal, but is not a plain list of dense float tensors."""

from collections import Counter
from enum import Enum

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.data import DataLoader

from lightning_unlearn import (
    LineageCallback,
    SISACallback,
    UnlearnError,
    load,
    verify,
    weights_hash,
)
from tests.living.parts import ALL, Net, table, trainer, without


class Phase(Enum):
    WARM = 1


def with_extra_state(value):
    class Extra(nn.Identity):
        def get_extra_state(self):
            return value

        def set_extra_state(self, state):
            self.loaded = state

    return lambda module: module.net.append(Extra())


def with_buffer(value, **options):
    return lambda module: module.register_buffer("held", value.clone(), **options)


def huge_sparse():
    return torch.sparse_coo_tensor([[0], [5]], [1.0], (10**6, 10**6), check_invariants=True)


def tied(module):
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    module.net.extend([first, second])


STATES = {
    "sparse": with_buffer(torch.eye(4).to_sparse()),
    "csr": with_buffer(torch.eye(4).to_sparse_csr()),
    "complex": with_buffer(torch.ones(3, dtype=torch.complex128) * 1j),
    "empty": with_buffer(torch.zeros(0, 3)),
    "bool": with_buffer(torch.tensor(True)),
    "nan": with_buffer(torch.tensor([float("nan"), float("-inf")])),
    "bfloat16": with_buffer(torch.rand(5, generator=torch.Generator()).bfloat16()),
    "transposed": with_buffer(torch.arange(6.0).reshape(2, 3).T),
    "expanded": lambda module: module.register_buffer("held", torch.arange(3).expand(2, 3)[:1]),
    "unsaved": with_buffer(torch.ones(2), persistent=False),
    "none": lambda module: module.register_buffer("held", None),
    "extra": with_extra_state({"steps": 3, 4: (1.5, None), "seen": {1, 2}, "raw": b"x"}),
    "extra arrays": with_extra_state([np.arange(3), np.float32(2), Counter("aab")]),
    "extra dtype": with_extra_state(torch.float16),
    "adjacency": lambda module: setattr(module, "edges", huge_sparse()),
    "tied": tied,
    "lazy": lambda module: module.net.append(nn.LazyLinear(3)),
    "spectral norm": lambda module: parametrizations.spectral_norm(module.net[0]),
    "orthogonal": lambda module: parametrizations.orthogonal(module.net[0]),
    "pruned": lambda module: prune.random_unstructured(module.net[0], "weight", 0.3),
    "scripted": lambda module: module.net.append(torch.jit.script(nn.Linear(3, 3))),
}


def built(state):
    module = Net()
    STATES[state](module)
    return module


def data(rows):
    return DataLoader(table(rows), 32, shuffle=True)


@pytest.mark.parametrize("state", STATES)
def test_it_is_retrained_exactly_loads_and_replays(state):
    twin, left = built(state), without(7)
    trainer().fit(twin, data(left))
    own = trainer(LineageCallback("store", ids=ALL))
    own.fit(built(state), data(ALL))
    result = own.unlearn([7])
    assert result.weights_after == weights_hash(twin) == weights_hash(load("store", built(state)))
    auditors = trainer(LineageCallback("store", ids=left))
    given = {"trainer": auditors, "model": built(state), "train_dataloaders": data(left)}
    assert (audit := verify(result, **given, require=["replay"])).ok, audit


def test_state_that_only_a_pickle_could_hold_is_refused_by_name():
    module = Net()
    with_extra_state({"phase": Phase.WARM})(module)
    with pytest.raises(UnlearnError, match=r"_extra_state/phase' is a Phase"):
        trainer(LineageCallback("store")).fit(module, data(ALL))


@pytest.mark.parametrize("state", ["sparse", "extra", "tied", "spectral norm", "pruned"])
def test_it_is_sharded_exactly(state):
    def fitted(store, rows):
        own = trainer(SISACallback(store, shards=2, slices=2, ids=rows))
        own.fit(built(state), data(rows))
        return own

    fitted("twin", without(7))
    twin = load("twin", built(state))
    assert fitted("store", ALL).unlearn([7]).weights_after == weights_hash(twin)
