"""The calls and bytes of a store in a bucket: python -m benchmarks.remote_store [ROWS ...].

A small network is fitted in 10 shards of 2 slices, with a subject for every ten rows. The bucket is
moto's server on loopback, which counts each call with its headers. A "new machine" has an empty
cache. The same requests are served from a folder, and must give the same bits.
"""

import argparse
import logging
import os
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn import SISACallback, Store, UnlearnResult
from lightning_unlearn.store.keys import signing_key
from tests.store.buckets import keep_aws_offline
from tests.store.s3_server import S3

KINDS = ("objects", "blobs", "log", "packs", "receipts", "locks")


class Rows(Dataset[Any]):
    def __init__(self, count: int) -> None:
        self.x = torch.randn(count, 16, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, row: int) -> torch.Tensor:
        return self.x[row]

    def __getitems__(self, rows: list[int]) -> torch.Tensor:
        return self.x[rows]


class Net(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2)
        )

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layers(x), (x[:, 0] > 0).long())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def as_it_is(batch: Any) -> Any:
    return batch


def set_up(store: str, rows: Rows) -> tuple[L.Trainer, Net, DataLoader[Any]]:
    L.seed_everything(0, verbose=False)
    ids = np.arange(len(rows))
    callback = SISACallback(store, shards=10, slices=2, ids=ids, subjects=ids // 10)
    trainer = L.Trainer(max_epochs=2, callbacks=[callback], accelerator="cpu", barebones=True)
    return trainer, Net(), DataLoader(rows, batch_size=4096, collate_fn=as_it_is)


def request(store: str, rows: Rows, row: int) -> UnlearnResult:
    trainer, model, loader = set_up(store, rows)
    return trainer.unlearn([row], model=model, train_dataloaders=loader)


@contextmanager
def counted(s3: S3, title: str, cache: Path) -> Iterator[None]:
    os.environ["LIGHTNING_UNLEARN_CACHE"] = str(cache)
    s3.traffic()
    started = time.process_time()
    yield
    seconds, calls = time.process_time() - started, s3.traffic()
    up, down = Counter[str](), Counter[str]()
    for call, sent, received in calls:
        kind = next((kind for kind in KINDS if f"/{kind}/" in call.partition("?")[0]), "other")
        up[kind] += sent
        down[kind] += received
    print(
        f"  {title:<34}{len(calls):5,} calls{up.total() / 1e3:10,.0f} kB up"
        f"{down.total() / 1e3:10,.0f} kB down{seconds:7.2f} s of CPU"
    )
    parts = (f"{kind} {up[kind] / 1e3:,.0f}/{down[kind] / 1e3:,.0f}" for kind in sorted(up))
    print(f"      kB up/down: {', '.join(parts)}", flush=True)


def files_of(store: Store) -> dict[str, str]:
    return store.models()[0].files


def measure(s3: S3, folder: Path, count: int) -> None:
    url, local, rows = f"s3://bench/{count}", str(folder / "local"), Rows(count)
    with counted(s3, "Fit", folder / "trainer"):
        trainer, model, loader = set_up(url, rows)
        trainer.fit(model, loader)
    before = files_of(Store(url))
    Store(url).copy_to(local)
    with counted(s3, "Serve one id, with a warm cache", folder / "trainer"):
        warm = request(url, rows, 7)
    store = Store(url)
    sizes = {
        role: store.journal.objects.path(digest).stat().st_size
        for role, digest in files_of(store).items()
        if digest not in before.values()
    }
    print(f"      It retrained {warm.shards}, and its new files have these bytes: {sizes}")
    with counted(s3, "Serve one id, on a new machine", folder / "worker"):
        cold = request(url, rows, 8)
    started = time.process_time()
    assert request(local, rows, 7).weights_after == warm.weights_after
    print(f"  The first of them takes {time.process_time() - started:.2f} s of CPU in a folder.")
    assert request(local, rows, 8).weights_after == cold.weights_after
    with counted(s3, "Record one id, on a new machine", folder / "web-1"):
        assert Store(url).record([100], ticket="DSR-1").outstanding
    with counted(s3, "Record a subject, on a new machine", folder / "web-2"):
        assert Store(url).record(subjects=[50], ticket="DSR-2").samples == 10
    with counted(s3, "Record one id, with a warm cache", folder / "worker"):
        assert Store(url).record([200], ticket="DSR-3").outstanding


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("rows", type=int, nargs="*", default=[100_000, 1_000_000])
    counts = parser.parse_args().rows
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    keep_aws_offline()
    s3 = S3()
    try:
        os.environ.update(s3.environment)
        s3.new_bucket("bench")
        with tempfile.TemporaryDirectory() as name:
            signing_key(Path(name))
            os.environ["LIGHTNING_UNLEARN_SIGNING_KEY"] = f"{name}/signing-key.pem"
            for count in counts:
                print(f"{count:,} rows")
                measure(s3, Path(name, str(count)), count)
    finally:
        s3.stop()


if __name__ == "__main__":
    main()
