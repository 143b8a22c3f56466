"""Programs written against release feb49a7, with the public API alone. They may not change."""

from pathlib import Path

from tests.formats.projects.huggingface import Transformers
from tests.formats.projects.mpu import MPU
from tests.formats.projects.pickles import PickledRecords, PickledTransformers, Pickles
from tests.formats.projects.stores import SISA, Federated, Lineage, Ridge
from tests.formats.projects.training import ExactNet, UsualNet
from tests.formats.projects.unfinished import UnfinishedFits
from tests.formats.projects.yolo import YOLORuns

_KINDS = {
    "lineage": Lineage,
    "sisa": SISA,
    "ridge": Ridge,
    "transformers": Transformers,
    "federation": Federated,
}
COMMITTED = {name: kind(ExactNet) for name, kind in _KINDS.items()} | {"pickles": Pickles()}
"""What these leave is in the repository, and has the same bits on every processor."""
LIVE = {name: kind(UsualNet) for name, kind in _KINDS.items()} | {
    "pickled_records": PickledRecords(UsualNet),
    "pickled_transformers": PickledTransformers(UsualNet),
    "unfinished": UnfinishedFits(UsualNet),
    "mpu": MPU(),
    "yolo": YOLORuns(),
}
"""The release runs these on the machine of the tests."""


def allow_new_keys():
    """No private key is committed, so such a store starts a new pair."""
    for public_key in Path().glob("*/signing-key.pub"):
        if not public_key.with_suffix(".pem").exists():
            public_key.unlink()
