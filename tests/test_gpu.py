"""Exactness on a CUDA device, and the request for deterministic kernels."""

import pytest
import torch

from lightning_unlearn import LineageCallback, verify, weights_hash
from lightning_unlearn._runtime.randomness import deterministic_kernels
from tests.models import Net, Rows, loader, seeded, trainer
from tests.sisa.fresh import fresh_hash, sharded

GONE, CUDA = [3, 17, 40, 41], {"accelerator": "cuda", "devices": 1}


def on_a_gpu(test):
    absent = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
    return pytest.mark.gpu(absent(test))


def test_deterministic_kernels_are_asked_for_and_given_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")

    def state():
        return torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark

    with deterministic_kernels(torch.device("cuda")):
        assert state() == (True, False)
    assert state() == (False, True)


@on_a_gpu
@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_sisa_equals_a_fresh_run_and_leaves_the_generator_alone(precision):
    flags = CUDA | {"precision": precision}
    own = sharded(flags=flags)
    own.fit(seeded(), loader(Rows(augment=True)))
    before = torch.cuda.get_rng_state()
    result = own.unlearn(GONE)
    assert torch.equal(before, torch.cuda.get_rng_state())
    assert result.weights_after == fresh_hash(GONE, flags=flags)


@on_a_gpu
def test_retraining_equals_an_untracked_fit_and_replays():
    flags = CUDA | {"deterministic": True}
    try:
        own = trainer(LineageCallback("store", ids="ids"), **flags)
        own.fit(seeded(), loader())
        result = own.unlearn(GONE)
        trainer(**flags).fit(fresh := seeded(), loader(Rows(without=GONE)))
        replay = verify(result.receipt, trainer=own, model=Net(), train_dataloaders=loader())
    finally:
        torch.use_deterministic_algorithms(False)
    assert (result.weights_after, replay.ok) == (weights_hash(fresh), True)
