"""A YOLO store of format 1, which every later version must open whole.

It has v1 with a detector, v2 from a purged request for train2.jpg, and a packed v3 for classes.
The runs, the source and the versions' folders are left out.
"""

import shutil
from pathlib import Path

import pytest

from lightning_unlearn import verify
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.making import digest, verdicts


@pytest.fixture
def project():
    return YOLOProject(shutil.copytree(Path(__file__).parent / "1/yolo", "store"), create=False)


def test_its_versions_are_checked_and_built(project):
    first, second, third = versions = project.versions()
    assert [(v.parent, v.splits["train"]) for v in versions] == [(None, 4), ("v1", 3), (None, 3)]
    assert [image.name for image in first.compare(second).removed] == [None]
    assert digest(third.folder / "train/dog/train-c1.jpg") in {i.hash for i in third.images()}
    assert "cat" in second.data_yaml.read_text()
    assert [version.check() for version in versions] == [[], [], []]


def test_its_model_verdicts_and_receipt(project):
    [model] = project.models()
    assert (model.name, model.version, model.arguments["imgsz"]) == ("detector", "v2", 64)
    assert verdicts(project, "train2.jpg") == {"detector": "clean"}
    assert verdicts(project, "val0.jpg") == {"detector": "validated"}
    assert verdicts(project, subjects="ann") == {"detector": "trained"}
    assert [Path(m.path).name for m in project.trace("train0.jpg").lookalikes] == ["mirror.png"]
    [receipt] = project.store.requests()[0].receipts
    assert verify(receipt, public_key="store/signing-key.pub").ok


def test_it_serves_a_new_request(project):
    # The private key is not committed, so the store starts a new pair.
    Path("store/signing-key.pub").unlink()
    assert project.unlearn("train2.jpg").status == "nothing_to_do"
    result = project.unlearn("train-c0.jpg")
    assert (result.request, result.version.parent, result.version.splits["train"]) == (2, "v3", 2)
