"""Small probes, their data, and a search of a store's bytes."""

from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader

from lightning_unlearn import LineageCallback, weights_hash
from lightning_unlearn.probes import RidgeProbe, TrainedProbe
from tests.models import Rows, loader, trainer

GONE = [3, 17, 40, 41]


class Encoder(nn.Sequential):
    """It counts its rows on the class, where no copy or snapshot resets the count."""

    rows = 0

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.GELU(), nn.Dropout(0.5))

    def forward(self, x):
        Encoder.rows += len(x)
        return super().forward(x)


class Head(L.LightningModule):
    def __init__(self, width=12):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(width, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
        self.steps = 0

    def forward(self, features):
        return self.net(features)

    def training_step(self, batch):
        features, targets = batch
        self.steps += 1
        return nn.functional.cross_entropy(self(features), targets) * (1 + 1 / self.steps)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", nn.functional.cross_entropy(self(batch[0]), batch[1]))

    def test_step(self, batch, batch_idx):
        self.log("accuracy", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def ridge(encoder=None, **options):
    return RidgeProbe(encoder or Encoder(), **{"outputs": 3, "ridge": 0.5} | options)


def wide(encoder=None, **options):
    return ridge(encoder, **{"features": 300, "ridge": "auto"} | options)


def trained(encoder=None, width=12, **options):
    encoder = encoder or Encoder()
    torch.manual_seed(1)
    return TrainedProbe(encoder, Head(width), **options)


def recording(*callbacks, store="store", naming=None, **flags):
    return trainer(LineageCallback(store, **{"ids": "ids"} | (naming or {})), *callbacks, **flags)


def fitted(build, rows=None, store="store", **flags):
    model, own = build(), recording(store=store, **flags)
    own.fit(model, rows if isinstance(rows, DataLoader) else loader(rows))
    return own, model


def twin(build, rows=None, **flags):
    """The weights hash of a fit in a new store, by default without the rows ``GONE``."""
    store = f"twin-{len(list(Path().glob('twin-*')))}"
    return weights_hash(fitted(build, rows or Rows(without=GONE), store, **flags)[1])


def in_store(tensor, store="store"):
    wanted = tensor.detach().numpy().tobytes()
    return any(wanted in path.read_bytes() for path in Path(store).rglob("*") if path.is_file())


def features_of(number):
    return Encoder().eval()(Rows([number])[0][0][None])
