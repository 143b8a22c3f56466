"""A small classifier that has memorised its training set, and ways to get at it."""

import warnings

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn import LineageCallback, UnlearnWarning, load, weights_hash
from tests.models import trainer

TRAINED, ROWS, CLASSES = 400, 800, 4
FORGET = list(range(60))
NAMES = [
    "orthograd",
    "gradient_ascent",
    "neggrad_plus",
    "finetune",
    "influence",
    "scrub",
    "ssd",
    "salun",
    "gdr_gma",
    "duck",
    "scar",
    "amun",
    "shrink_repair",
]


def blobs():
    """Classes that overlap, so that a model scores far better on the rows that it has seen."""
    chance = torch.Generator().manual_seed(0)
    labels = torch.arange(ROWS) % CLASSES
    centres = 0.3 * torch.randn(CLASSES, 40, generator=chance)
    return TensorDataset(centres[labels] + torch.randn(ROWS, 40, generator=chance), labels)


DATA = blobs()
CLASS_ZERO = list(range(0, TRAINED, CLASSES))


def rows(indices, data=DATA, **options):
    return DataLoader(Subset(data, list(indices)), **{"batch_size": 50} | options)


def kept(*erased):
    gone = {row for part in erased for row in part}
    return [row for row in range(TRAINED) if row not in gone]


def training(data=DATA):
    return rows(range(TRAINED), data, shuffle=True)


def held_out(data=DATA):
    return rows(range(TRAINED, ROWS), data, batch_size=200)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Linear(40, 96), nn.BatchNorm1d(96), nn.ReLU(), nn.Dropout(0.05), nn.Linear(96, 4)
        )

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch, index):
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(callback, epochs=10):
    L.seed_everything(0, verbose=False)
    trainer(callback, max_epochs=epochs).fit(Classifier(), training())


def fit_with_other_rounding(seed):
    """The same fit from a start that differs in each weight's last bit, as on another processor."""
    L.seed_everything(0, verbose=False)
    model, chance = Classifier(), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data = weight.data.nextafter(1e9 * torch.randn(weight.shape, generator=chance))
    trainer(max_epochs=10).fit(model, training())
    return model


class Later:
    """A new Trainer and a new module on a store, as in a process that starts weeks later."""

    def __init__(self, store, callback=None, module=None, **flags):
        self.store, self.module = store, module or Classifier()
        self.trainer = trainer(callback or LineageCallback(store), **{"max_epochs": 10} | flags)

    def unlearn(self, ids=FORGET, **options):
        data = {"train_dataloaders": training(), "val_dataloaders": held_out()}
        return self.trainer.unlearn(ids, **{"model": self.module} | data | options)

    def published(self):
        with warnings.catch_warnings(action="ignore", category=UnlearnWarning):
            return weights_hash(load(self.store, Classifier()))


@torch.no_grad()
def accuracy(model, indices):
    inputs, labels = DATA[list(indices)]
    return float((model.eval()(inputs).argmax(1) == labels).float().mean())


@torch.no_grad()
def losses(model, indices):
    inputs, labels = DATA[list(indices)]
    return F.cross_entropy(model.eval()(inputs), labels, reduction="none")
