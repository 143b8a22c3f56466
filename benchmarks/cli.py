"""How long the command takes to answer, start-up included.

Each store records a SISA fit (20 shards, 5 slices, 3 passes a stage) and five requests.
No model is trained, since these commands read no weights.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from lightning_unlearn import Store
from lightning_unlearn.requests import open_request
from lightning_unlearn.store.id_files import MAX_ROWS

SHARDS, SLICES, PASSES, BATCH = 20, 5, 3, 128
ROUNDS = 5


def build_store(folder: Path, size: int) -> None:
    store = Store(folder, create=True)
    numbers = store.registry.register("sample", map(str, range(size)))
    recording = store.recording
    with store.journal.transaction():
        model = recording.begin_model("model", "sisa", recipe={})
        for shard, rows in enumerate(np.array_split(numbers, SHARDS)):
            for slice_ in range(SLICES):
                members = rows[: len(rows) * (slice_ + 1) // SLICES]
                run = recording.begin_run(model, members=members, shard=shard, slice=slice_)
                batches = np.array_split(members, len(members) // BATCH + 1)
                for epoch in range(PASSES):
                    recording.add_visits(run, "train", epoch, batches)
                recording.finish_run(run)
        recording.publish(model, "0" * 64)
    for sample in range(5):
        with open_request(store, [sample]) as cycle:
            cycle.record()


def seconds(arguments: list[str], folder: Path, status: int = 0) -> float:
    times = []
    for _ in range(ROUNDS):
        started = time.perf_counter()
        command = [sys.executable, "-m", "lightning_unlearn.cli", *arguments]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        times.append(time.perf_counter() - started)
        if done.returncode != status:
            raise SystemExit(done.stderr)
    return statistics.median(times)


def main() -> None:
    for size in (60_000, 1_000_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            build_store(folder / "unlearn", size)
            (folder / "ids.txt").write_text("\n".join(map(str, range(10_000))))
            (folder / "too-many.txt").write_text("1234567\n" * 2 * MAX_ROWS)
            print(f"A store of {size:,} samples")
            for command, status in (
                ("--help", 0),
                ("status", 0),
                ("trace 123", 0),
                ("trace --ids-file ids.txt --json", 0),
                ("trace --ids-file too-many.txt", 2),
            ):
                print(f"  {command:<34}{seconds(command.split(), folder, status):.2f} s")


if __name__ == "__main__":
    main()
