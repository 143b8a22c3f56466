"""Small real modules and datasets for the tests, with everything that can break exactness."""

import random

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

ROWS = 60


class Rows(Dataset):
    """Each row follows from its id alone, so leaving ids out deletes rows physically."""

    def __init__(self, ids=range(ROWS), *, without=(), augment=False, forbidden=()):
        self.ids = [i for i in ids if i not in set(without)]
        self.augment, self.forbidden = augment, set(forbidden)

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, index):
        number = self.ids[index]
        assert number not in self.forbidden, f"row {number} was read"
        x = torch.sin(torch.arange(1.0, 7.0) * (number + 1))
        if self.augment:
            x = x + 0.05 * torch.randn(6) + 0.05 * (np.random.rand() + random.random())
        return x, number % 3, number


def loader(dataset=None, **options):
    options = {"batch_size": 8, "shuffle": "sampler" not in options} | options
    return DataLoader(Rows() if dataset is None else dataset, **options)


class Steps:
    """Mixed into either package's LightningModule."""

    def __init__(self, seed=0, schedule=True):
        super().__init__()
        torch.manual_seed(seed)
        self.net = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3)
        )
        self.schedule = schedule
        self.trained_on, self.validated_on = [], []

    def forward(self, x):
        return self.net(x)

    def loss(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, index):
        self.trained_on.append(batch[2].tolist())
        loss = self.loss(batch)
        self.log("train_loss", loss, batch_size=len(batch[0]))
        return loss

    def validation_step(self, batch, index):
        self.validated_on.append(batch[2].tolist())
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, index):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, index):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], 0.01)
        if not self.schedule:
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cycle, "interval": "step"}}


class Net(Steps, L.LightningModule):
    pass


def trainer(*callbacks, package=L, **flags):
    quiet = {
        "max_epochs": 2,
        "accelerator": "cpu",
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": any("Checkpoint" in type(c).__name__ for c in callbacks),
    }
    return package.Trainer(callbacks=list(callbacks), **quiet | flags)


def seeded(make=Net, **options):
    """A new module, with every generator in the state that a script's start would give it."""
    L.seed_everything(0, workers=True, verbose=False)
    return make(**options)


def recorded_batches(store, ids=range(200), name="model", use="train"):
    """A model's batches as ids, read back from the store."""
    ids = list(ids)
    numbers = store.registry.numbers("sample", map(str, ids)).tolist()
    names = dict(zip(numbers, ids, strict=True))
    runs = store.lineage.runs(store.lineage.require(name))
    return [
        [names[number] for number in batch.tolist()]
        for run in runs
        for _, batch in store.lineage.batches(run, use)
    ]


def folder_content(path):
    return {str(p): p.read_bytes() for p in path.rglob("*") if p.is_file() and p.suffix != ".lock"}


def averaging(decay):
    if not hasattr(L.pytorch.callbacks, "EMAWeightAveraging"):
        pytest.skip("Lightning has EMAWeightAveraging from version 2.6")
    return L.pytorch.callbacks.EMAWeightAveraging(decay=decay)
