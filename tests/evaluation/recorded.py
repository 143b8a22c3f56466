"""Recorded fits of a network that memorises mislabelled digits."""

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset

from tests.evaluation.cases import digits, network
from tests.models import seeded, trainer

WRONG, ROWS = 40, 200


class Digits(Dataset):
    """The first rows have wrong labels."""

    def __init__(self, rows=slice(ROWS)):
        x, y = digits()
        shift = torch.randint(1, 10, (WRONG,), generator=torch.Generator().manual_seed(1))
        self.x, self.y = x[rows], torch.cat([(y[:WRONG] + shift) % 10, y[WRONG:]])[rows]

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        return self.x[row], self.y[row]


class Memoriser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network()

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03, fused=True)


def sets():
    parts = {"forget": slice(WRONG), "retain": slice(WRONG, ROWS), "test": slice(ROWS, 900)}
    return {name: Digits(rows)[:] for name, rows in parts.items()}


def held_out():
    return DataLoader(Digits(slice(900, 1100)), 200)


def fitted(callback, epochs=25):
    tracked = trainer(callback, max_epochs=epochs)
    tracked.fit(seeded(Memoriser), DataLoader(Digits(), 100, shuffle=True))
    return tracked
