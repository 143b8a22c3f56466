"""A CNN that has memorised 10,000 Fashion-MNIST images, with its data and its retrained twins."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from fashion_mnist import fashion_mnist, small_cnn
from safetensors.torch import load_model, save_model
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset

TRAINED, EPOCHS, ERASED = 10_000, 30, 1000
ERASED_CLASS = 3


class CNN(L.LightningModule):
    def __init__(self, epochs: int = EPOCHS) -> None:
        super().__init__()
        self.layers, self.epochs = small_cnn(), epochs

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 4e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.epochs)]


def loader(dataset: Dataset[Any], *, shuffle: bool = False) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=128, shuffle=shuffle)


def trainer(folder: str | None = None, epochs: int = EPOCHS) -> L.Trainer:
    return L.Trainer(max_epochs=epochs, accelerator="cpu", default_root_dir=folder, barebones=True)


def fit(model: CNN, dataset: Dataset[Any]) -> float:
    """A plain Lightning fit. Returns its CPU seconds."""
    start = time.process_time()
    trainer(epochs=model.epochs).fit(model, loader(dataset, shuffle=True))
    return time.process_time() - start


class Data:
    """Training and stopping images are disjoint parts of the official training set."""

    def __init__(self) -> None:
        self.images, self.test = fashion_mnist(train=True), fashion_mnist(train=False)
        self.train = Subset(self.images, range(TRAINED))
        self.held_out = Subset(self.images, range(TRAINED, TRAINED + 2000))
        labels = self.images.tensors[1][:TRAINED]
        order = torch.randperm(TRAINED, generator=torch.Generator().manual_seed(3))
        self.forget: dict[str, list[int]] = {
            "random": order[:ERASED].sort().values.tolist(),
            "class": (labels == ERASED_CLASS).nonzero().flatten().tolist(),
        }

    def kept(self, case: str, count: int | None = None, seed: int = 0) -> Subset[Any]:
        rows = torch.tensor(sorted(set(range(TRAINED)) - set(self.forget[case])))
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        return Subset(self.images, rows[order[:count]].tolist())


def original(cache: Path, data: Data, seed: int) -> CNN:
    return _fitted(cache / f"original-{seed}.safetensors", data.train, seed)[0]


def retrained(cache: Path, data: Data, case: str, seed: int) -> tuple[CNN, float]:
    """A model that never saw the case's samples, and the seconds of its plain Lightning fit."""
    return _fitted(cache / f"retrained-{case}-{seed}.safetensors", data.kept(case), 100 + seed)


def _fitted(path: Path, dataset: Dataset[Any], seed: int) -> tuple[CNN, float]:
    L.seed_everything(seed, verbose=False)
    model = CNN()
    if not path.exists():
        path.with_suffix(".json").write_text(json.dumps(fit(model, dataset)))
        save_model(model, str(path))
    load_model(model, path)
    return model, json.loads(path.with_suffix(".json").read_text())
