"""The memory and the disk that a fit of a 100 MB model takes, in 3 shards and 2 slices."""

import resource
from typing import Any

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from sharded_models import megabytes, new_folder, trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import SISACallback

WIDTH, ROWS = 2500, 96


class Wide(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(4)))

    def training_step(self, batch: list[Tensor]) -> Any:
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main() -> None:
    store, saved = new_folder(), new_folder()
    print(f"After the imports: {peak_megabytes():,.0f} MB")
    callbacks = SISACallback(store, shards=3, slices=2), ModelCheckpoint(saved)
    own = trainer(*callbacks, epochs=2, enable_checkpointing=True)
    own.fit(Wide(), DataLoader(TensorDataset(torch.randn(ROWS, WIDTH)), batch_size=32))
    print(f"Peak of the fit: {peak_megabytes():,.0f} MB")
    print(f"Store: {megabytes(store):,.0f} MB; Lightning's checkpoints: {megabytes(saved):,.0f} MB")
    own.unlearn([0])
    print(f"Peak with a request: {peak_megabytes():,.0f} MB")


if __name__ == "__main__":
    main()
