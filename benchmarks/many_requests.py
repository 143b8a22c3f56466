"""Whether requests stay quick: python benchmarks/many_requests.py [--requests 1000].

A tiny network, in 10 shards of 2 slices on 20,000 rows, serves one request after another, each for
one id. The retraining is short on purpose, so that the store's own work shows. A second store
stops before its 20th request. In the end both serve the same further ids in turn, so that they do
the same work on an equally busy machine.
"""

import argparse
import logging
import shutil
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import SISACallback, Store

ROWS, EARLY, TURNS = 20_000, 20, 31


class Net(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 2)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


class Project:
    def __init__(self, store: Path) -> None:
        L.seed_everything(0, verbose=False)
        x = torch.randn(ROWS, 8)
        self.store, self.model = store, Net()
        self.loader = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=500)
        callback = SISACallback(store, shards=10, slices=2)
        self.trainer = L.Trainer(
            max_epochs=2, callbacks=[callback], accelerator="cpu", barebones=True
        )

    def request(self, row: int) -> tuple[float, float]:
        """Its milliseconds, by the clock and of CPU."""
        clock, cpu = time.perf_counter(), time.process_time()
        result = self.trainer.unlearn([row], model=self.model, train_dataloaders=self.loader)
        assert result.status == "done" and result.samples_retrained
        return 1e3 * (time.perf_counter() - clock), 1e3 * (time.process_time() - cpu)

    def opening(self) -> float:
        """The milliseconds of CPU that a new process spends on reading the journal."""
        started = time.process_time()
        Store(self.store)
        return 1e3 * (time.process_time() - started)


def serve(store: Path, rows: list[int]) -> None:
    """A request for each of the rows. A store that was kept goes on from where it was."""
    project = Project(store)
    if not store.exists():
        project.trainer.fit(project.model, project.loader)
    for row in rows[len(Store(store).records.requests) :]:
        project.request(row)


def measure(folder: Path, kept: Path, count: int) -> None:
    rows = np.random.default_rng(0).permutation(ROWS).tolist()[::-1]
    for name, number in (("young", EARLY), ("old", count)):
        serve(kept / name, rows[: number - 1])
    copies = shutil.copytree(kept, folder / "copies")
    young, old = Project(copies / "young"), Project(copies / "old")
    times = np.array([[young.request(row), old.request(row)] for row in rows[ROWS // 2 :][:TURNS]])
    medians = np.median(times, axis=0)
    for project, number, (clock, cpu) in zip((young, old), (EARLY, count), medians, strict=True):
        opening = statistics.median(project.opening() for _ in range(5))
        print(
            f"From request {number:>5,}: {clock:6.1f} ms, {cpu:6.1f} ms of CPU (median of {TURNS})."
            f" Opening the store anew takes {opening:.0f} ms of CPU."
        )
    clock, cpu = np.median(times[:, 1] / times[:, 0], axis=0)
    print(f"The median ratio for the same id is {clock:.2f} by the clock and {cpu:.2f} in CPU.")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the stores for another run.")
    options = parser.parse_args()
    if not EARLY < options.requests <= ROWS // 2:
        parser.error(f"--requests must be more than {EARLY}, and at most {ROWS // 2}.")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        measure(Path(folder), options.keep or Path(folder, "kept"), options.requests)


if __name__ == "__main__":
    main()
