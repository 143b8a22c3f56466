"""A small table whose rows carry their ids, and a module that draws random numbers."""

import lightning as L
import torch
from torch import nn
from torch.utils.data import TensorDataset

ALL = list(range(96))
Y = torch.arange(96) % 7 % 3
X = torch.randn(96, 6, generator=torch.Generator().manual_seed(1)) + 2 * torch.eye(6)[Y]


class Net(L.LightningModule):
    """Building one sets the seed. Its schedule depends on the loader's length."""

    def __init__(self):
        super().__init__()
        L.seed_everything(0, verbose=False)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))

    def training_step(self, batch, index):
        scale = 1 / min(self.trainer.num_training_batches, 100)
        return scale * nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.5)


def table(rows):
    return TensorDataset(X[rows], Y[rows], torch.tensor(rows))


def without(*gone):
    return [row for row in ALL if row not in gone]


def trainer(*callbacks, **flags):
    off = ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing")
    defaults = dict.fromkeys(off, False) | {"max_epochs": 2, "accelerator": "cpu"}
    return L.Trainer(callbacks=list(callbacks), **defaults | flags)
