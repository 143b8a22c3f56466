"""What a request costs for each byte of weights: python benchmarks/large_weights.py [MILLIONS].

A network of that many million float32 parameters takes one step of plain SGD on four rows, so
nearly all that a request adds to the plain fit is hashing, saving and loading. The peak memory is
read from Linux's /proc, and is counted from before the module was built.
"""

import argparse
import gc
import logging
import re
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Store, load, weights_hash

WIDTH = 2000


class Net(L.LightningModule):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(depth)))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.layers(batch[0]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def trainer(*callbacks: L.Callback) -> L.Trainer:
    return L.Trainer(max_epochs=1, callbacks=list(callbacks), accelerator="cpu", barebones=True)


def measure(store: Path, depth: int) -> None:
    loader = DataLoader(TensorDataset(torch.randn(4, WIDTH)), batch_size=4)
    trainer().fit(Net(1), loader)
    before, model = memory("VmRSS"), Net(depth)
    size = sum(parameter.nbytes for parameter in model.parameters())
    print(f"{size / 4e6:,.0f} million parameters, {size / 1e6:,.0f} MB")

    @contextmanager
    def measured(title: str) -> Iterator[None]:
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")
        clock, cpu = time.perf_counter(), time.process_time()
        yield
        clock = (time.perf_counter() - clock) * 1e9 / size
        cpu = (time.process_time() - cpu) * 1e9 / size
        peak = (memory("VmHWM") - before) / size
        print(f"  {title:<16}{clock:7.1f} s/GB{cpu:7.1f} s/GB of CPU{peak:6.1f} times the weights")

    with measured("weights_hash"):
        weights_hash(model)
    with measured("Plain fit"):
        trainer().fit(model, loader)
    with measured("Recorded fit"):
        (own := trainer(LineageCallback(store))).fit(model, loader)
    with measured("Request"):
        assert own.unlearn([0]).status == "done"
    with measured("load"):
        load(store, model)
    kept = sum(path.stat().st_size for path in Store(store).path.glob("objects/*"))
    print(f"  The store keeps {kept / size:.1f} times the weights.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("millions", type=int, nargs="?", default=128)
    depth = max(parser.parse_args().millions * 10**6 // WIDTH**2, 1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), depth)


if __name__ == "__main__":
    main()
