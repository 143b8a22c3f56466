"""The project behind the store of format 2. Neither this file nor that store may change.

It begins as the store of format 1, so that it holds entries of both.
"""

import shutil
from pathlib import Path

from lightning_unlearn import Store
from tests.formats.first_project import MODULES, unlearn


def make():
    store = Store(shutil.copytree(Path(__file__).parent / "1/store", "store"))
    Path("store/signing-key.pub").unlink()
    store.record(["row-11"], received="2024-01-31", ticket="DSR-1")
    store.record(subjects=["owner-7", "stranger"], received="2024-02-01T09:30+01:00", ticket="007")
    for name in MODULES:
        unlearn(name, requests=[3, 4], receipts=name == "ridge")
    store.set_deadline(days=45)
    store.extend(store.record(["row-1"], received="2024-03-01"), days=45, reason="A hard case.")
    store.certificate(4, "certificate.json", subject="owner-7")
    Path("store/signing-key.pem").unlink()
    for lock in Path("store").glob("*.lock"):
        lock.unlink()
