"""Kernels that cannot repeat, compiled parts, and the generator of Apple's GPU."""

import warnings

import pytest
import torch
from torch import nn

from lightning_unlearn._runtime.internals import compiled_parts
from lightning_unlearn._runtime.kernels import unrepeatable_kernels
from lightning_unlearn._runtime.randomness import isolated, seed_globals


def test_torchs_warning_is_collected_even_if_ignored_and_others_are_passed_on():
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings(record=True) as shown:
            warnings.simplefilter("ignore")
            warnings.filterwarnings("always", "another")
            with unrepeatable_kernels() as names:
                torch.zeros(2).put_(torch.tensor([0, 0]), torch.ones(2))
                warnings.warn("another matter", stacklevel=1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert names == {"put_"}
    assert [str(each.message) for each in shown] == ["another matter"]


def test_each_way_of_compiling_keeps_its_backend_in_the_wrappers_closure():
    module = nn.Sequential(*(nn.Linear(1, 1) for _ in range(4)))
    module[0] = torch.compile(module[0], backend="eager")
    module[1].compile(backend="aot_eager", dynamic=False)
    module[2].forward = torch.compile(module[2].forward, mode="reduce-overhead")
    module[3].forward = torch.compiler.disable(module[3].forward)
    assert compiled_parts(module) == {
        "0": {"backend": "eager", "dynamic": None},
        "1": {"backend": "aot_eager", "dynamic": False},
        "2": {"backend": "inductor", "dynamic": None, "triton.cudagraphs": True},
    }


@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs Apple's GPU")
def test_the_mps_generator_is_seeded_and_restored():
    seed_globals(1)
    with isolated():
        first = torch.rand(3, device="mps")
    assert torch.equal(torch.rand(3, device="mps"), first)
    seed_globals(1)
    assert torch.equal(torch.rand(3, device="mps"), first)
