"""The models of the SISA benchmark, and how their fits and requests are timed."""

import logging
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import lightning as L
import numpy as np
import torch
from fashion_mnist import fashion_mnist, small_cnn
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_unlearn import Store

T = TypeVar("T")
EPOCHS, ROWS, SLICES = 10, 60_000, 5


@dataclass
class Row:
    model: str
    setting: str
    speed_up: float
    accuracy: float
    details: dict[str, Any]

    def __str__(self) -> str:
        details = ", ".join(f"{name} {np.round(value, 2)}" for name, value in self.details.items())
        return (
            f"{self.model}, {self.setting}: {self.speed_up:.2f}x, {self.accuracy:.2f}%; {details}"
        )


class Classifier(L.LightningModule):
    layers: nn.Sequential

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: Sequence[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])


class MLP(Classifier):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


class CNN(Classifier):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = small_cnn()

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.Adam(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


@cache
def images(*, train: bool = True) -> TensorDataset:
    return fashion_mnist(train=train)


def loader(dataset: Dataset[Any] | None = None) -> DataLoader[Any]:
    return DataLoader(images() if dataset is None else dataset, batch_size=128, shuffle=True)


def trainer(*callbacks: L.Callback, epochs: int = EPOCHS, **flags: Any) -> L.Trainer:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    switches = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    quiet: dict[str, Any] = dict.fromkeys(switches, False)
    return L.Trainer(max_epochs=epochs, callbacks=list(callbacks), **quiet | flags)


def timed(action: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    started = time.perf_counter()
    value = action(*arguments, **options)
    return time.perf_counter() - started, value


def plain_retrain(kind: type[Classifier], epochs: int = EPOCHS) -> tuple[float, Classifier]:
    """The baseline: a Trainer without any callback, on all rows but one."""
    model, remaining = kind(), loader(TensorDataset(*images()[1:]))
    return timed(trainer(epochs=epochs).fit, model, remaining)[0], model


@torch.no_grad()
def outputs(model: Callable[[Tensor], Tensor], *, train: bool = False) -> Tensor:
    return torch.cat([model(batch) for batch in images(train=train).tensors[0].split(250)])


def accuracy(scores: Tensor) -> float:
    return 100 * (scores.argmax(1) == images(train=False).tensors[1]).float().mean().item()


def one_id_a_slice(
    store: Path, name: str = "model", among: Iterable[int] = range(3000)
) -> list[str]:
    """The first id in each slice that is still trained on."""
    seen = Store(store).trace(among)
    found = {e.slice: e.id for e in reversed(seen) if (e.model, e.verdict) == (name, "trained")}
    return [str(found[number]) for number in sorted(found, key=str)]


def megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 1e6


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=_scratch().name))
