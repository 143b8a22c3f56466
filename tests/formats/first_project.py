"""The project behind the store of format 1. Neither this file nor that store may change.

A new format gets a folder and a project of its own.
"""

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, SISACallback, Store
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.sisa import RidgeProbe

IDS = [f"row-{number}" for number in range(24)]


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)


MODULES = {"shards": Net, "plain": Net, "ridge": lambda: RidgeProbe(torch.nn.Identity(), 2)}


def data():
    numbers = torch.arange(24)
    x = torch.stack([numbers % 2, numbers % 3, numbers % 5], 1) / 4
    return DataLoader(TensorDataset(x, numbers % 2), batch_size=4, shuffle=True)


def trainer(name, store="store"):
    naming = {"name": name, "ids": IDS, "subjects": [f"owner-{n // 2}" for n in range(24)]}
    sharding = {"shards": {"shards": 2, "slices": 2}, "ridge": {"shards": 2}}.get(name)
    callback = (SISACallback if sharding else LineageCallback)(store, **naming, **sharding or {})
    return L.Trainer(max_epochs=2, callbacks=[callback], accelerator="cpu", barebones=True)


def unlearn(name, ids=(), **options):
    return trainer(name).unlearn(ids, model=MODULES[name](), train_dataloaders=data(), **options)


def make():
    L.seed_everything(0)
    for name in ("plain", *MODULES):
        trainer(name).fit(MODULES[name](), data())
    Store("store").retire("plain@1")
    for name in MODULES:
        unlearn(name, ["row-3", "stranger"], subjects=["owner-4"], unknown="record")
    Store("store").readmit(["stranger"], reason="Renewed consent.")
    unlearn("plain", ["row-20"], method=GradientAscent(goal="suppress"))
