"""What the probes are measured against: fine-tuning the same encoder, whole and in shards."""

import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import lightning as L
import numpy as np
import torch
from probes_tasks import Split, Task, accuracy, minilm, resnet, trimmed
from sharded_models import new_folder, trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler

from lightning_unlearn import SISACallback

T = TypeVar("T")
Figures = dict[str, Any]
BATCH, SHARDS, REQUEST_SIZES = 32, 5, (1, 10, 100, 1000)


class FineTuned(L.LightningModule):
    """The whole encoder and a linear layer, under fused AdamW with warm-up and linear decay.

    Args:
        groups: SISA orders its own batches, so their lengths are mixed. Each then goes through the
            encoder in this many groups of like length, which spares it most of the padding.
    """

    def __init__(self, task: Task, groups: int = 1) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.encoder = (minilm() if task.is_text else resnet()).train()
        self.head = nn.Linear(384 if task.is_text else 512, task.classes)
        self.rate, self.groups = 1.5e-4 if task.is_text else 1.5e-3, groups

    def forward(self, inputs: Any) -> Tensor:
        if isinstance(inputs, Tensor):
            return self.head(self.encoder(inputs))
        order = inputs["attention_mask"].sum(1).argsort()
        groups = (
            {name: v[rows] for name, v in inputs.items()} for rows in order.chunk(self.groups)
        )
        return self.head(torch.cat([self._pooled(trimmed(g)) for g in groups])[order.argsort()])

    def _pooled(self, tokens: Any) -> Tensor:
        mask = tokens["attention_mask"][..., None]
        return (self.encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)

    def training_step(self, batch: Any) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1], label_smoothing=0.1)

    def configure_optimizers(self) -> Any:
        groups = [{"params": self.encoder.parameters()}, {"params": self.head.parameters()}]
        groups[1]["lr"] = 5e-3
        optimizer = torch.optim.AdamW(groups, self.rate, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class LikeLengths(Sampler[list[int]]):
    """Shuffles, sorts each fifty batches' worth by length, and shuffles the batches."""

    def __init__(self, lengths: Tensor) -> None:
        self.lengths = lengths

    def __len__(self) -> int:
        return -(-len(self.lengths) // BATCH)

    def __iter__(self) -> Iterator[list[int]]:
        pools = torch.randperm(len(self.lengths)).split(50 * BATCH)
        batches = torch.cat([pool[self.lengths[pool].argsort()] for pool in pools]).split(BATCH)
        return (batches[index].tolist() for index in torch.randperm(len(batches)))


def timed(action: Callable[..., T], *arguments: Any, **options: Any) -> tuple[Figures, T]:
    """The CPU seconds of this process and the seconds by the clock, and the action's result."""
    cpu, clock = time.process_time(), time.perf_counter()
    value = action(*arguments, **options)
    return {"cpu": time.process_time() - cpu, "clock": time.perf_counter() - clock}, value


def requests(task: Task) -> dict[int, list[int]]:
    """Random ids for each size of request. No id is in two."""
    ids = iter(np.random.default_rng(0).permutation(len(task.train)).tolist())
    return {size: [next(ids) for _ in range(size)] for size in REQUEST_SIZES}


def fine_tuning(task: Task, epochs: int) -> Figures:
    """A Trainer without any callback. This is what each deletion costs without the library."""
    model = FineTuned(task)
    seconds = timed(trainer(epochs=epochs).fit, model, _loader(task.train))[0]
    return {**seconds, "accuracy": accuracy(model, task.test)}


def sisa(task: Task) -> Figures:
    """Times the request for one id. The larger ones are scaled from it, by their dry runs' cost."""
    model, own = (
        FineTuned(task, groups=3),
        trainer(SISACallback(new_folder(), shards=SHARDS), epochs=3),
    )
    fit = timed(own.fit, model, DataLoader(task.train.dataset(), BATCH, shuffle=True))[0]
    figures: Figures = {"fit": fit, "accuracy": accuracy(model, task.test)}
    ids = requests(task)
    visits = {size: own.unlearn(ids[size], dry_run=True).samples_retrained for size in ids}
    one = timed(own.unlearn, ids[1])[0]
    figures["requests"] = {
        str(size): {name: seconds * visits[size] / visits[1] for name, seconds in one.items()}
        for size in ids
    }
    return figures


def _loader(split: Split) -> DataLoader[Any]:
    if isinstance(split.inputs, Tensor):
        return DataLoader(split.dataset(), BATCH, shuffle=True)
    sampler = LikeLengths(split.inputs["attention_mask"].sum(1))
    return DataLoader(split.dataset(), batch_sampler=sampler)
