"""What recording costs: python benchmarks/lineage.py [overhead] [ids] [scale].

overhead  An MLP on all of Fashion-MNIST, fitted with and without LineageCallback.
ids       A request's work on 60,000 ids: the first in a process, and a repeat.
scale     A fit, a trace and a request at one and ten million samples, each in a new process.
"""

import argparse
import logging
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from fashion_mnist import fashion_mnist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn import LineageCallback, Store, weights_hash
from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._data.fit_data import FitData

EPOCHS, STEPS_A_TURN = 10, 25
TRACED = 1000
SPAWN = multiprocessing.get_context("spawn")
NAMINGS: dict[str, Callable[[int], dict[str, Any]]] = {
    "positions": lambda size: {},
    "integers": lambda size: {"ids": np.arange(size) * 7, "subjects": np.arange(size) // 10},
    "text": lambda size: {"ids": [f"row-{row}" for row in range(size)]},
}
TRACE = """
import sys, time
from lightning_unlearn import Store
started = time.perf_counter()
exposures = Store(sys.argv[1]).trace(sys.argv[2:])
print(time.perf_counter() - started)
assert [exposure.verdict for exposure in exposures] == ["trained"] * len(sys.argv[2:])
"""


class MLP(L.LightningModule):
    """Calls ``pause`` every few steps, so that two fits can take turns on one core."""

    def __init__(self, sizes: tuple[int, int, int], pause: Callable[[], None] | None) -> None:
        super().__init__()
        L.seed_everything(0, verbose=False)
        inputs, hidden, outputs = sizes
        self.net = nn.Sequential(
            nn.Flatten(), nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs)
        )
        self.pause = pause

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        if self.pause and index % STEPS_A_TURN == 0:
            self.pause()
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 1e-3)


def trainer(callback: LineageCallback | None, **flags: Any) -> L.Trainer:
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    torch.set_num_threads(1)
    return L.Trainer(
        accelerator="cpu",
        callbacks=[callback] if callback else [],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **flags,
    )


def bytes_a_visit(store: Store) -> float:
    """The ledger's file, less the tokens of samples and subjects and the links between them."""
    records = store.records
    table = [*records.tokens["sample"], *records.tokens["subject"], *records.links]
    size = (store.path / "ledger.sqlite").stat().st_size
    size -= sum(len(store.journal.ledger.get(blob)) for blob in table)
    return size / sum(run.samples_trained for run in records.runs.values())


def fit_in_turns(pipe: Connection) -> None:
    """Runs only between an order and its answer, which is None until the fit has ended."""

    def pause() -> None:
        pipe.send(None)
        pipe.recv()

    loader = DataLoader(fashion_mnist(train=True), batch_size=128, shuffle=True)
    trainer(None, max_steps=20).fit(MLP((784, 256, 10), None), loader)
    pipe.send(None)
    while True:
        store, model = pipe.recv(), MLP((784, 256, 10), pause)
        started = time.process_time()
        trainer(LineageCallback(store) if store else None, max_epochs=EPOCHS).fit(model, loader)
        cpu_seconds = time.process_time() - started
        pause()
        pipe.send((weights_hash(model), cpu_seconds))


def interleaved(pipes: list[Connection], stores: list[Path | None]) -> NDArray[np.float64]:
    """Each fit's seconds by the clock and of CPU, from building its Trainer to the end."""
    seconds, hashes = np.zeros((2, 2)), [None, None]
    while not all(hashes):
        for side, pipe in enumerate(pipes):
            started = time.perf_counter()
            pipe.send(stores[side])
            if answer := pipe.recv():
                hashes[side], seconds[side, 1] = answer
            else:
                seconds[side, 0] += time.perf_counter() - started
    if hashes[0] != hashes[1]:
        raise SystemExit("The two fits ended with different weights.")
    return seconds


def side_by_side(first: NDArray[np.float64], second: NDArray[np.float64]) -> str:
    return "; ".join(
        f"{one:.2f} s and {other:.2f} s {kind} ({other / one - 1:+.1%})"
        for one, other, kind in zip(first, second, ("by the clock", "of CPU"), strict=True)
    )


def overhead(folder: Path, rounds: int) -> None:
    ours, theirs = zip(SPAWN.Pipe(), SPAWN.Pipe(), strict=True)
    workers = [SPAWN.Process(target=fit_in_turns, args=(pipe,), daemon=True) for pipe in theirs]
    for worker, mine, other in zip(workers, ours, theirs, strict=True):
        worker.start()
        other.close()
        mine.recv()
    first, second = interleaved(list(ours), [None, None])
    print(f"Two plain fits: {side_by_side(first, second)}")
    costs = []
    for number in range(rounds):
        store = folder / f"overhead-{number}"
        # The processes swap roles, in case one of them is quicker.
        plain, recorded = interleaved(list(ours)[:: 1 if number % 2 else -1], [None, store])
        costs.append(recorded / plain - 1)
        print(f"Plain and recorded: {side_by_side(plain, recorded)}")
    for worker in workers:
        worker.terminate()
        worker.join()
    clock, cpu = np.median(costs, axis=0)
    print(f"Recording costs {clock:.1%} by the clock, {cpu:.1%} of CPU (target 5%)")
    print(f"and {bytes_a_visit(Store(store)):.2f} bytes a visit (target 8)")


class Synthetic(Dataset[Any]):
    """Rows that cost almost nothing to hold or read, so that the ids' share is plain to see."""

    def __init__(self, size: int) -> None:
        self.size = size

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        rows = torch.from_numpy(np.asarray(index))
        return torch.stack([rows % 5, rows % 7], -1).float(), rows % 2

    __getitems__ = __getitem__


def synthetic(size: int) -> DataLoader[Any]:
    return DataLoader(Synthetic(size), batch_size=4096, shuffle=True, collate_fn=list)


def id_work(folder: Path, rounds: int, size: int = 60_000) -> None:
    loader = synthetic(size)
    for case, id_columns in NAMINGS.items():
        given, times = id_columns(size), []
        for number in range(5 * rounds):
            # Each store has its own key, so this process has never hashed under it.
            path = folder / f"ids-{case}-{number}"
            Store(path, create=True).registry.register(
                "sample", map(str, given.get("ids", range(size)))
            )
            for _ in ("first", "repeat"):
                store = Store(path)
                started = time.perf_counter()
                FitData(store, IdColumns(**given), loader).members("train", store.erasures.all())
                times.append(1000 * (time.perf_counter() - started))
        first, repeat = statistics.median(times[::2]), statistics.median(times[1::2])
        print(f"{size:,} {case}: {first:.1f} ms, then {repeat:.1f} ms")


def spread_ids(size: int, case: str) -> list[Any]:
    rows = range(0, size, size // TRACED)
    return [{"positions": row, "integers": row * 7, "text": f"row-{row}"}[case] for row in rows]


def measure(step: str, path: Path, size: int, case: str) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GB. A plain fit holds the user's ids too."""
    ids, given = spread_ids(size, case), NAMINGS[case](size)
    model, loader = MLP((2, 8, 2), None), synthetic(size)
    trainer(None, max_steps=1).fit(MLP((2, 8, 2), None), synthetic(10))
    started = time.perf_counter()
    if step == "retrain":
        tracked = trainer(LineageCallback(path, **given), max_epochs=1)
        result = tracked.unlearn(ids, model=model, train_dataloaders=loader)
        assert (result.status, result.samples_retrained) == ("done", size - TRACED)
    else:
        callback = LineageCallback(path, **given) if step == "recorded fit" else None
        trainer(callback, max_epochs=1).fit(model, loader)
    seconds = time.perf_counter() - started
    unit = 1 if sys.platform == "darwin" else 1024
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def scale(folder: Path, sizes: list[int], cases: list[str]) -> None:
    for case in cases:
        for size in sizes:
            path = folder / f"scale-{case}-{size}"
            print(f"{size:,} samples, ids as {case}")
            for step in ("plain fit", "recorded fit", "retrain"):
                with ProcessPoolExecutor(1, SPAWN) as process:
                    seconds, peak = process.submit(measure, step, path, size, case).result()
                print(f"  {step:<13}{seconds:7.2f} s {peak:6.2f} GB", flush=True)
                if step == "recorded fit":
                    ledger = (path / "ledger.sqlite").stat().st_size
                    print(f"  ledger       {ledger / 1e6:7.0f} MB")
                    command = [sys.executable, "-c", TRACE, path, *spread_ids(size, case)]
                    seconds = float(subprocess.check_output(list(map(str, command))))
                    print(f"  trace        {seconds:7.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=["overhead", "ids", "scale"])
    parser.add_argument("--rounds", type=int, default=2, help="even, as roles swap")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--cases", nargs="+", choices=NAMINGS, default=list(NAMINGS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        parts = {
            "overhead": lambda: overhead(Path(name), options.rounds),
            "ids": lambda: id_work(Path(name), options.rounds),
            "scale": lambda: scale(Path(name), options.sizes, options.cases),
        }
        if strange := set(options.parts) - parts.keys():
            parser.error(f"{strange.pop()!r} is not one of {', '.join(parts)}")
        for part in options.parts:
            parts[part]()


if __name__ == "__main__":
    main()
