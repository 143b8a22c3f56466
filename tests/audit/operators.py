"""A small project, and what a dishonest operator can do to its store."""

import hashlib
import json
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, SISACallback, Store
from lightning_unlearn.requests.receipts import journalled_fields, read_receipt
from lightning_unlearn.store.keys import signing_key
from lightning_unlearn.store.ledger import NO_HASH, chain
from lightning_unlearn.store.signatures import seal

ROWS = 60
_INPUTS = torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(0))
QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Net(L.LightningModule):
    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr = lr
        self.layers = nn.Sequential(
            nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2)
        )

    def forward(self, inputs):
        return self.layers(inputs)

    def training_step(self, batch, batch_idx):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.training_step(batch, batch_idx))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


def loader(without=(), flipped=(), **options):
    rows = torch.tensor([row for row in range(ROWS) if row not in without])
    labels = (_INPUTS[:, 0] > 0).long()
    labels[list(flipped)] ^= 1
    dataset = TensorDataset(_INPUTS[rows], labels[rows], rows)
    return DataLoader(dataset, **{"batch_size": 10, "shuffle": True, **options})


def ids(dataset):
    return [f"photo-{row}" for row in dataset.tensors[2].tolist()]


def subjects(dataset):
    return [f"person-{row // 2}@example.com" for row in dataset.tensors[2].tolist()]


def trainer(store, *, sisa, callbacks=(), name="model", **flags):
    naming = {"ids": ids, "subjects": subjects, "name": name}
    ours = (
        SISACallback(store, shards=2, slices=2, **naming)
        if sisa
        else LineageCallback(store, **naming)
    )
    return L.Trainer(callbacks=[ours, *callbacks], **{"max_epochs": 2, **QUIET, **flags})


def sql(store, *statements):
    with closing(sqlite3.connect(Path(store) / "ledger.sqlite")) as ledger, ledger:
        for statement in statements:
            ledger.execute(*([statement] if isinstance(statement, str) else statement))


def truncate(store, length):
    sql(
        store,
        ("DELETE FROM journal WHERE sequence > ?", [length]),
        "DELETE FROM head",
        "INSERT INTO head SELECT sequence, hash FROM journal ORDER BY sequence DESC LIMIT 1",
    )


@contextmanager
def rewritten(store):
    """Yields the journal's entries to edit, and then makes their chain whole again."""
    entries = [vars(entry).copy() for entry in Store(store).journal.ledger.entries()]
    yield entries
    previous, rows = NO_HASH, []
    for sequence, entry in enumerate(entries, 1):
        text = json.dumps(entry["payload"], separators=(",", ":"))
        previous = chain(previous, sequence, entry["time"], entry["kind"], text)
        row = [sequence, entry["time"], entry["kind"], text, previous]
        rows.append(("INSERT INTO journal VALUES (?,?,?,?,?)", row))
    sql(store, "DELETE FROM journal", *rows)
    truncate(store, len(rows))


@contextmanager
def falsified(receipt):
    """As ``rewritten``, by an operator who then signs the store's only receipt anew."""
    folder, fields = receipt.parent.parent, read_receipt(receipt)
    with rewritten(folder) as entries:
        assert entries.pop()["kind"] == "request.closed"
        yield entries
    store = Store(folder)
    fields |= journalled_fields(store, store.records.requests[1])
    del fields["signature"], fields["checksums"]
    receipt.write_bytes(seal(fields, signing_key(folder)))
    digest = hashlib.sha256(receipt.read_bytes()).hexdigest()
    store.journal.append("request.closed", request=1, digest=digest)


def payloads(entries, kind, **having):
    found = (entry["payload"] for entry in entries if entry["kind"] == kind)
    return [payload for payload in found if having.items() <= payload.items()]


def replace_everywhere(entries, old, new):
    for entry in entries:
        entry["payload"] = json.loads(json.dumps(entry["payload"]).replace(old, new))
