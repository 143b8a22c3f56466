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
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

TRAINED, EPOCHS, FEW = 10_000, 30, 500
ERASED_CLASS = 3


class CNN(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = small_cnn()

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters(), 4e-3)
        return [optimizer], [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)]


def loader(dataset: Dataset[Any], *, shuffle: bool = False) -> DataLoader[Any]:
    return DataLoader(dataset, batch_size=128, shuffle=shuffle)


def trainer(folder: str | None = None) -> L.Trainer:
    return L.Trainer(max_epochs=EPOCHS, accelerator="cpu", default_root_dir=folder, barebones=True)


class Data:
    """Training, stopping and proxy images are disjoint parts of the official training set."""

    def __init__(self) -> None:
        self.images, self.test = fashion_mnist(train=True), fashion_mnist(train=False)
        self.train = Subset(self.images, range(TRAINED))
        self.held_out = Subset(self.images, range(TRAINED, TRAINED + 2000))
        labels = self.images.tensors[1][:TRAINED]
        order = torch.randperm(TRAINED, generator=torch.Generator().manual_seed(0))
        self.forget: dict[str, list[int]] = {
            "random": order[:FEW].sort().values.tolist(),
            "class": (labels == ERASED_CLASS).nonzero().flatten().tolist(),
        }

    def kept(self, case: str, count: int | None = None, seed: int = 0) -> Subset[Any]:
        rows = torch.tensor(sorted(set(range(TRAINED)) - set(self.forget[case])))
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
        return Subset(self.images, rows[order[:count]].tolist())

    def proxy(self, case: str, seed: int) -> TensorDataset:
        """Images that no model has seen, at half the resolution and with less contrast."""
        images, labels = self.images[20_000 + 1000 * seed : 21_000 + 1000 * seed]
        images = 0.8 * F.interpolate(F.avg_pool2d(images, 2), scale_factor=2, mode="bilinear")
        wanted = (labels != ERASED_CLASS) | (case != "class")
        return TensorDataset(images[wanted][:FEW], labels[wanted][:FEW])


def original(cache: Path, data: Data, seed: int) -> CNN:
    return _fitted(cache / f"original-{seed}.safetensors", data.train, seed)[0]


def retrained(cache: Path, data: Data, case: str, seed: int) -> tuple[CNN, float]:
    """A model that never saw the case's samples, and the seconds of its plain Lightning fit."""
    return _fitted(cache / f"retrained-{case}-{seed}.safetensors", data.kept(case), 100 + seed)


def _fitted(path: Path, dataset: Dataset[Any], seed: int) -> tuple[CNN, float]:
    L.seed_everything(seed, verbose=False)
    model = CNN()
    if not path.exists():
        start = time.process_time()
        trainer().fit(model, loader(dataset, shuffle=True))
        path.with_suffix(".json").write_text(json.dumps(time.process_time() - start))
        save_model(model, str(path))
    load_model(model, path)
    return model, json.loads(path.with_suffix(".json").read_text())
