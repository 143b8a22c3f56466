"""What the queue costs at a million rows and 1,000 waiting requests, and at other sizes.

    python benchmarks/request_queue.py [ROWS ...]
    python benchmarks/request_queue.py --records-only [ROWS ...]

A small network is fitted for two epochs on one thread. There is a request for each thousand rows,
half by id and half by person. Each step is a whole process, start-up included. The baseline for
``serve`` is the same retraining as one request, on a copy of the store.

``--records-only`` writes the records of a fit without training, and so times the queue's own work.
"""

import argparse
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn import Store
from lightning_unlearn.requests import Service, open_request
from lightning_unlearn.store import Model
from lightning_unlearn.store.backlog import Backlog
from lightning_unlearn.store.columns import Ids
from lightning_unlearn.store.numbers import Numbers, as_set, without
from lightning_unlearn.store.records import INPUTS

COMMAND = ("-m", "lightning_unlearn.cli")
RECIPE = """
import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Recipe, Setup

torch.set_num_threads(1)


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
        )

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def build(run):
    L.seed_everything(0)
    ids = np.arange({rows})
    x = np.random.default_rng(0).standard_normal((len(ids), 16), np.float32)
    kept = run.keeps(ids, ids // 2)
    x, ids = torch.from_numpy(x[kept]), ids[kept]
    callback = LineageCallback(run.store, ids=ids, subjects=ids // 2)
    trainer = L.Trainer(max_epochs=2, callbacks=[callback], accelerator="cpu", barebones=True)
    data = DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=1024, shuffle=True)
    return Setup(trainer, Net(), train_dataloaders=data)


recipe = Recipe(build, "unlearn")
"""


def timed(folder: Path, *arguments: str) -> tuple[float, float]:
    """The seconds that a Python process takes: by the clock, and of CPU."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    clock, used = time.perf_counter(), cpu()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(done.stdout + done.stderr)
    return time.perf_counter() - clock, cpu() - used


def show(title: str, *runs: tuple[float, float]) -> None:
    clock, cpu = map(statistics.median, zip(*runs, strict=True))
    print(f"  {title:<34}{clock:8.2f} s{cpu:8.2f} s of CPU", flush=True)


def size(store: Store) -> int:
    """In bytes, less the logs of batches."""
    store.journal.refresh()
    logs = {visits.blob for run in store.records.runs.values() for visits in run.visits}
    whole = sum(path.stat().st_size for path in store.path.rglob("*") if path.is_file())
    return whole - sum(len(store.journal.ledger.get(blob)) for blob in logs)


def requested(rows: int) -> tuple[range, range]:
    """The ids, and the people, who own two rows each."""
    return range(0, rows, 2000), range(500, rows // 2, 1000)


def fill_queue(folder: Path, rows: int) -> None:
    store, (ids, people) = Store(folder / "unlearn"), requested(rows)
    with store.journal.transaction():
        for number in ids:
            store.queue.add([str(number)], [], None, f"DSR-{number}")
        for number in people[5:]:
            store.queue.add([], [str(number)], None, f"DSR-P{number}")
    last = [("request", "--subject", str(n), "--ticket", f"DSR-P{n}") for n in people[:5]]
    show("request (median of 5)", *(timed(folder, *COMMAND, *words) for words in last))
    show("status", timed(folder, *COMMAND, "status"))


def require_served(folder: Path) -> None:
    states = {(r.status, len(r.receipts)) for r in Store(folder / "unlearn").requests()}
    assert states == {("done", 1)}, states
    show("certificate", timed(folder, *COMMAND, "certificate", "1", "--id", "0"))


def measure_training(folder: Path, rows: int) -> None:
    queued, single = folder / "queued", folder / "single"
    queued.mkdir()
    (queued / "train.py").write_text(RECIPE.format(rows=rows))
    show("Recipe.fit", timed(queued, "-c", "import train; train.recipe.fit()"))
    shutil.copytree(queued, single)
    store, baseline = Store(queued / "unlearn"), Store(single / "unlearn")
    fitted, (ids, people) = size(store), requested(rows)
    fill_queue(queued, rows)

    alone = timed(single, "-c", f"import train; train.recipe.unlearn({ids}, subjects={people})")
    served = timed(queued, *COMMAND, "serve", "--recipe", "train:build")
    show("the retraining, as one request", alone)
    show("serve", served)
    clock, cpu = (ours / theirs - 1 for ours, theirs in zip(served, alone, strict=True))
    print(f"  serve adds {clock:.1%} by the clock and {cpu:.1%} of CPU")
    assert store.models()[0].weights == baseline.models()[0].weights
    require_served(queued)
    each = (size(store) - fitted) / (len(ids) + len(people))
    print(
        f"  Beyond the log of batches, the store grew by {(size(baseline) - fitted) / 1e3:,.0f} kB "
        f"for the one request, and by {each / 1e3:,.1f} kB for each of the queue's."
    )


def record_fit(store: Store, samples: Numbers, **details: Any) -> Model:
    with store.journal.transaction():
        recipe = {INPUTS: store.journal.put_set(samples)}
        model = store.recording.begin_model("model", "fit", recipe=recipe, **details)
        run = store.recording.begin_run(model, members=samples)
        store.recording.add_visits(run, "train", 0, [samples])
        store.recording.finish_run(run)
    return model


def measure_records(folder: Path, rows: int) -> None:
    store = Store(folder / "unlearn", create=True)
    samples = store.registry.register("sample", Ids(range(rows)))
    store.registry.link(
        store.registry.register("subject", Ids(range(rows // 2))).repeat(2), samples
    )
    store.recording.publish(record_fit(store, as_set(samples)), "old")
    fill_queue(folder, rows)

    def clocks() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time()])

    # What serve does before and after the training, which is left out of the time.
    started, store = clocks(), Store(store.path)
    numbers = [request.id for request in Backlog(store).waiting]
    with open_request(store, requests=numbers) as cycle:
        number, paused = cycle.record(), clocks()
        kept, old = without(as_set(samples), cycle.erased.samples), store.models()[0]
        draft = record_fit(store, kept, replaces=old, request=number)
        started += clocks() - paused
        cycle.publish(Service("model", "retrain", "exact", weights_after="new"), draft)
        cycle.finish(receipts=False)
    with open_request(store, requests=numbers) as cycle:
        cycle.finish()
    store.requests()
    show("serve, without the training", tuple(clocks() - started))
    require_served(folder)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=int, nargs="*")
    parser.add_argument("--records-only", action="store_true")
    options = parser.parse_args()
    measure, sizes = measure_training, (100_000, 1_000_000)
    if options.records_only:
        measure, sizes = measure_records, (1_000_000, 10_000_000)
    for rows in options.rows or sizes:
        print(f"{rows:,} rows, {sum(map(len, requested(rows))):,} requests")
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), rows)


if __name__ == "__main__":
    main()
