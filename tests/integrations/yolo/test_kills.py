"""A request for an image, with its retraining and its purge, is killed on the way."""

import os
from pathlib import Path

import pytest

from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.making import dataset, holders, train, verdicts
from tests.requests.kills import assert_survives_kills

ERASED = "train2.jpg"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="The request is killed in a forked process.")
def test_the_same_call_finishes_a_killed_request(ultralytics, monkeypatch):
    # The thread pools of Polars, which reads results.csv, and of torch hang in a forked process.
    monkeypatch.setattr("ultralytics.engine.trainer.BaseTrainer.read_results_csv", lambda _: {})
    monkeypatch.setattr("ultralytics.utils.torch_utils.NUM_THREADS", 1)
    train(YOLOProject("store"), "m", dataset("d", train=3, val=1), imgsz=32)
    pixels = Path("d/images/train", ERASED).read_bytes()

    def call():
        return YOLOProject("store").unlearn(ERASED, purge=True)

    def outcome(result):
        project = YOLOProject("store")
        assert result.models["m"].is_file()
        assert holders(pixels) == holders(b"train2.") == []
        assert verdicts(project, ERASED, lookalikes=False) == {"m": "clean"}
        assert [version.check() for version in project.versions()] == [[], []]
        return result.version.digest, result.metrics

    # Most attempts train, so only every third step is tried.
    assert assert_survives_kills(call, outcome, stride=3) >= 8
