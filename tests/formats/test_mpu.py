"""An open MPU round of format 1, which every later version must be able to finish."""

import shutil
from pathlib import Path

import torch

from lightning_unlearn import verify
from lightning_unlearn.mpu import MPUServer
from tests.mpu.tiny import flat, loaded, unlearn

FIXTURE = Path(__file__).parent / "1/mpu"


def test_released_updates_are_applied_with_the_released_secret():
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    result = MPUServer(loaded("model"), "store").apply("updates")
    # Each update is a hundredth of its copy. Only the same bases and strengths make them clean.
    torch.testing.assert_close(flat(result.model), 1.01 * flat(loaded("model")), rtol=0, atol=1e-6)
    assert verify(result, subjects=["author-7"]).ok


def test_released_copies_can_be_answered():
    shutil.copytree(FIXTURE, ".", dirs_exist_ok=True)
    assert unlearn().status == MPUServer(loaded("model"), "store").apply("updates").status == "done"
