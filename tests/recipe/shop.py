"""Recipes as a user writes them: a CSV file, pandas, a scikit-learn scaler and a DataModule."""

import pickle
from pathlib import Path

import lightning as L
import numpy as np
import pandas as pd
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Setup, SISACallback
from tests.models import trainer

COLUMNS = ["visits", "spend"]


def write_customers(without=()):
    source = np.random.default_rng(0)
    table = pd.DataFrame(source.normal(size=(40, 2)), columns=COLUMNS)
    table["id"] = [f"c-{number}" for number in range(40)]
    table["email"] = [f"owner{number // 2}@example.com" for number in range(40)]
    table["left"] = (table["spend"] < 0).astype(int)
    table[~table["id"].isin(without)].to_csv("customers.csv", index=False)


class Churn(L.LightningModule):
    def __init__(self, rate: float = 0.05):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)

    def training_step(self, batch, index):
        loss = torch.nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.rate)


class Customers(L.LightningDataModule):
    def __init__(self, table, scale=True):
        super().__init__()
        self.table, self.scaler = table, StandardScaler(with_mean=scale, with_std=scale)

    def setup(self, stage):
        x = torch.tensor(self.scaler.fit_transform(self.table[COLUMNS])).float()
        self.rows = TensorDataset(x, torch.tensor(self.table["left"].to_numpy()))

    def train_dataloader(self):
        return DataLoader(self.rows, 8, shuffle=True)


def kept_customers(run):
    table = pd.read_csv("customers.csv")
    return table[run.keeps(table["id"], table["email"])]


def scaled(run, scale=True, callbacks=(), **flags):
    L.seed_everything(1, verbose=False)
    table = kept_customers(run)
    sisa = SISACallback(run.store, shards=2, ids=table["id"], subjects=table["email"])
    return Setup(trainer(sisa, *callbacks, **flags), Churn(), datamodule=Customers(table, scale))


def unscaled(run):
    return scaled(run, scale=False)


def with_outputs(run):
    """It writes checkpoints, logs and a file of its own."""
    logger = CSVLogger("logs", version=0)
    checkpoints = ModelCheckpoint("checkpoints", save_last=True)
    setup = scaled(run, False, [checkpoints], logger=logger, log_every_n_steps=1)
    Path("columns.pickle").write_bytes(pickle.dumps(setup.datamodule.table.describe()))
    return setup


def from_config(run):
    table = kept_customers(run)
    defaults = {"callbacks": [LineageCallback(run.store, ids=table["id"])]}
    cli = LightningCLI(Churn, run=False, args=["--config=config.yaml"], trainer_defaults=defaults)
    return Setup(cli.trainer, cli.model, datamodule=Customers(table))
