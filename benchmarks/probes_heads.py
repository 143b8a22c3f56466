"""The probes of the benchmark, and how their fits and requests are timed."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import torch
from probes_baselines import Figures, requests, timed
from probes_tasks import Task, accuracy, minilm, resnet
from sharded_models import megabytes, new_folder, trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_unlearn import LineageCallback
from lightning_unlearn.probes import PooledLayers, RidgeProbe, TrainedProbe

BATCH, RANDOM_FEATURES = 128, 2048


@dataclass(frozen=True)
class HeadSettings:
    layers: tuple[Any, ...]
    hidden: int
    epochs: int
    rate: float = 3e-3


# Those for text were chosen by probes_settings.py. Those for images were not tuned.
TEXT, TEXT_RIDGE_LAYERS = HeadSettings((0, 2, 4, 6), 256, 8), (3, 6)
IMAGES = HeadSettings(("layer1", "layer2", "layer3", "layer4"), 256, 20)


class MLPHead(L.LightningModule):
    def __init__(self, inputs: int, classes: int, settings: HeadSettings) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.rate = settings.rate
        self.layers = nn.Sequential(
            nn.BatchNorm1d(inputs, affine=False),
            nn.Linear(inputs, settings.hidden),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(settings.hidden, classes),
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)

    def training_step(self, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.05, fused=True)
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer,
            self.rate,
            total_steps=int(self.trainer.estimated_stepping_batches),
            pct_start=0.15,
            anneal_strategy="linear",
            cycle_momentum=False,
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def trained_probe(task: Task) -> Figures:
    settings = TEXT if task.is_text else IMAGES
    head = MLPHead(384 * len(settings.layers) if task.is_text else 960, task.classes, settings)
    return _measured(
        TrainedProbe(_encoder(task, TEXT.layers), head), task, settings.epochs, repeats=1
    )


def ridge_probe(task: Task) -> Figures:
    encoder = _encoder(task, TEXT_RIDGE_LAYERS)
    model = RidgeProbe(encoder, task.classes, features=RANDOM_FEATURES, ridge="auto")
    return _measured(model, task, 1, repeats=3)


def timed_request(store: Path, model: Any, ids: list[int], epochs: int, repeats: int) -> Figures:
    """The median time of the whole call, in a new Trainer and each time on a copy of the store."""
    times = []
    for _ in range(repeats):
        copy = shutil.copytree(store, new_folder() / "store")
        own: Any = trainer(LineageCallback(copy), epochs=epochs)
        times.append(timed(own.unlearn, ids, model=model)[0])
        shutil.rmtree(copy)
    return {name: median(each[name] for each in times) for name in ("cpu", "clock")}


def _encoder(task: Task, text_layers: tuple[int, ...]) -> nn.Module:
    if task.is_text:
        return PooledLayers(minilm(), text_layers)
    return PooledLayers(resnet(), IMAGES.layers)


def _measured(model: Any, task: Task, epochs: int, repeats: int) -> Figures:
    store, data = new_folder(), DataLoader(task.train.dataset(), BATCH, shuffle=True)
    fit = timed(trainer(LineageCallback(store), epochs=epochs).fit, model, data)[0]
    figures = {"fit": fit, "accuracy": accuracy(model, task.test), "MB": megabytes(store)}
    sizes = requests(task).items()
    times = {str(size): timed_request(store, model, ids, epochs, repeats) for size, ids in sizes}
    return figures | {"requests": times}
