"""Small networks that have memorised mislabelled digits."""

import copy
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn


def network():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def train(x, y, seed, steps=150):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), 0.02, fused=True)
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model


@cache
def digits():
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return torch.tensor(x, dtype=torch.float32)[order] / 8 - 0.6, torch.tensor(y)[order]


@dataclass(frozen=True)
class Case:
    sets: dict
    original: nn.Module
    retrained: list


@cache
def mislabelled():
    x, y = digits()
    shift = torch.randint(1, 10, (60,), generator=torch.Generator().manual_seed(1))
    y = torch.cat([(y[:60] + shift) % 10, y[60:]])
    sets = {
        "forget": (x[:60], y[:60]),
        "retain": (x[60:500], y[60:500]),
        "test": (x[500:], y[500:]),
    }
    retrained = [train(*sets["retain"], seed) for seed in range(1, 5)]
    return Case(sets, train(x[:500], y[:500], 0), retrained)


def ascended(model, x, y, steps=40):
    """Gradient ascent with nothing to stop it."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        (-F.cross_entropy(model(x), y)).backward()
        optimizer.step()
    return model


class Lookup(nn.Module):
    """A model with chosen outputs: its input is a row number."""

    def __init__(self, outputs):
        super().__init__()
        self.register_buffer("outputs", torch.as_tensor(outputs))

    def forward(self, rows):
        return self.outputs[rows]


def numbered(targets, forget, retain):
    """Sets for ``Lookup``: the first rows are forgotten, the next retained, the rest unseen."""
    targets = torch.as_tensor(targets)
    parts = torch.arange(len(targets)).tensor_split([forget, forget + retain])
    return {
        name: (rows, targets[rows])
        for name, rows in zip(("forget", "retain", "test"), parts, strict=True)
    }
