"""A project whose store is in a bucket."""

import shutil
from pathlib import Path

import pytest

from lightning_unlearn import verify
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.making import dataset, holders, same_tensors, train


@pytest.mark.slow
def test_a_purge_on_another_machine_reaches_the_bucket_and_the_first_cache(remote):
    YOLOProject(remote.url).version(dataset("pets", train=3, val=1)).data_yaml  # noqa: B018
    pixels = Path("pets/images/train/train1.jpg").read_bytes()
    shutil.rmtree("pets")
    second = remote.become("second")
    assert pixels in remote.everything()
    result = YOLOProject(remote.url).unlearn(["train1.jpg"], purge=True)
    assert result.version.splits == {"train": 2, "val": 1} and not result.leftovers
    assert pixels not in remote.everything() and not holders(pixels, second)
    assert holders(pixels, first := remote.become("first"))
    project = YOLOProject(remote.url)
    assert not holders(pixels, first)
    assert project.versions()[-1].folder.is_dir() and project.versions()[-1].check() == []


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_machine_with_only_the_url_retrains_to_the_twin(remote, ultralytics):
    train(YOLOProject(remote.url), "detector", dataset("pets"))
    for gone in ("pets", "runs", "first"):
        shutil.rmtree(gone)
    remote.become("second")
    result = YOLOProject(remote.url).unlearn(["train1.jpg"])
    _, twin = train(None, "twin", dataset("twin", without=["train1.jpg"]))
    assert same_tensors(result.models["detector"], twin) and verify(result.receipt).ok
