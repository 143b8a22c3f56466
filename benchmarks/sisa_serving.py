"""What an ensemble costs to serve, beside one model, and what a single model gives up.

python benchmarks/sisa_serving.py [latency] [single]
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from sharded_models import (
    CNN,
    MLP,
    SLICES,
    Classifier,
    accuracy,
    loader,
    new_folder,
    one_id_a_slice,
    outputs,
    trainer,
)
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from lightning_unlearn import SISACallback, load

MEMBERS, ROUNDS, SECONDS_A_ROUND = 5, 31, 0.01


class Tabular(Classifier):
    def __init__(self) -> None:
        super().__init__()
        hidden = (nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 10))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad])


class Tiny(Tabular):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))


class Functional(Tabular):
    """``Tabular``, with its activations written as functions."""

    def __init__(self) -> None:
        super().__init__()
        self.first, _, self.second, _, self.third = self.layers
        del self.layers

    def forward(self, images: Tensor) -> Tensor:
        return self.third(F.relu(self.second(F.relu(self.first(images)))))


class FrozenBackbone(CNN):
    """Only the last layer trains."""

    def __init__(self) -> None:
        super().__init__()
        *backbone, head = self.layers
        self.layers = nn.Sequential(nn.Sequential(*backbone).requires_grad_(False), head)


MODELS: dict[str, tuple[type[Classifier], tuple[int, ...]]] = {
    "MLP 8-16-10": (Tiny, (8,)),
    "MLP 32-64-64-10": (Tabular, (32,)),
    "The same, with F.relu": (Functional, (32,)),
    "MLP 784-256-10": (MLP, (1, 28, 28)),
    "CNN": (CNN, (1, 28, 28)),
    "CNN, last layer trained": (FrozenBackbone, (1, 28, 28)),
}


def microseconds(*calls: Callable[[], object]) -> list[float]:
    """The median time of each. They take turns, so that a slow spell meets them all."""
    for call in calls * 3:
        call()
    started = time.process_time()
    calls[0]()
    repeats = max(round(SECONDS_A_ROUND / (time.process_time() - started) / 2), 1)
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(ROUNDS):
        for call, own in zip(calls, times, strict=True):
            started = time.process_time()
            for _ in range(repeats):
                call()
            own.append((time.process_time() - started) / repeats * 1e6)
    return [statistics.median(own) for own in times]


def one_by_one(model: nn.Module, rows: Tensor) -> Tensor:
    return torch.stack([member(rows) for member in model.members]).mean(0)


def latency() -> None:
    for name, (kind, shape) in MODELS.items():
        rows = torch.randn(250, *shape)
        model, one = kind(), kind().eval()
        data = loader(TensorDataset(rows[:40], torch.arange(40) % 10))
        trainer(SISACallback(new_folder(), shards=MEMBERS), epochs=1).fit(model, data)
        for batch in (rows[:1], rows):
            with torch.inference_mode():
                assert torch.allclose(model(batch), one_by_one(model, batch), atol=1e-4)
                calls = (one, model, partial(one_by_one, model))
                alone, together, apart = microseconds(*(partial(call, batch) for call in calls))
            print(
                f"{name}, {len(batch)} rows: one model {alone:,.0f} us; {MEMBERS} members "
                f"{together / alone:.2f}x, one by one {apart / alone:.2f}x",
                flush=True,
            )


def single() -> None:
    """Each fit keeps the members of the one before, so only the single model is trained again."""
    store = new_folder()
    for way in (None, "average", "distil"):
        callback = SISACallback(store, shards=MEMBERS, slices=SLICES, single=way, reuse="unchanged")
        own = trainer(callback)
        own.fit(MLP(), loader())
        served = load(store, MLP(), single=way is not None)
        # A sample of the middle slice costs about what the mean request does.
        gone, started = one_id_a_slice(store)[SLICES // 2], time.process_time()
        result = own.unlearn(gone)
        seconds = time.process_time() - started
        print(
            f"{way or 'ensemble'}: {accuracy(outputs(served)):.2f}%; a request takes "
            f"{seconds:.1f} CPU s, {result.samples_retrained:,} of {result.samples_full:,} visits",
            flush=True,
        )


if __name__ == "__main__":
    for part in sys.argv[1:] or ("latency", "single"):
        {"latency": latency, "single": single}[part]()
