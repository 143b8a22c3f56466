"""FSDP in real processes. Starting them is dear, so each launch makes many checks."""

import pytest
import torch

from lightning_unlearn import UnlearnError, load, weights_hash
from lightning_unlearn.methods import GradientAscent
from tests.models import trainer
from tests.processes import split_checks as checks
from tests.processes.ranks import on_ranks
from tests.processes.split_models import Splitting, Tower, data

pytestmark = pytest.mark.slow


def all_of(split, *names):
    for name in names:
        getattr(checks, name)(split)


def test_fsdp2():
    names = ["a_fit_and_its_requests", "a_resumed_fit", "refusals", "few_tensors_are_whole"]
    on_ranks(2, all_of, Splitting("fsdp2"), *names)

    # One process can then treat the model, without the hook that would split it.
    class Unguarded(Tower):
        def configure_model(self):
            self.device_mesh["data_parallel"]

    alone, (train, _) = trainer(checks.tracking()), data()
    given = {"model": Unguarded(), "train_dataloaders": train}
    with pytest.raises(UnlearnError, match="processes is 1 but was 2"):
        alone.unlearn([1], **given)
    method = GradientAscent(goal=None, max_steps=1, max_utility_drop=None)
    result = alone.unlearn([1], method=method, **given)
    assert weights_hash(load("store", Unguarded())) == result.weights_after != result.weights_before


def test_fsdp1():
    names = ["a_fit_and_its_requests", "lower_precision_and_running_statistics"]
    on_ranks(2, all_of, Splitting("fsdp1"), *names)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ranks", "kind", "names"),
    [
        (2, "fsdp2", "lower_precision_and_running_statistics a_resume_from_one_file"),
        (2, "fsdp2", "a_recipe_whose_layers_start_without_memory tensor_parallelism"),
        (4, "fsdp2", "tensor_parallelism"),
        (2, "fsdp1", "a_resumed_fit refusals few_tensors_are_whole"),
        (2, "fsdp1", "a_recipe_whose_layers_start_without_memory other_ways_to_wrap"),
    ],
)
def test_further_set_ups(ranks, kind, names):
    on_ranks(ranks, all_of, Splitting(kind, devices=ranks), *names.split())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("kind", ["fsdp2", "fsdp1"])
@pytest.mark.parametrize(
    "names",
    [
        "a_fit_and_its_requests few_tensors_are_whole refusals",
        "a_resumed_fit a_resume_from_one_file lower_precision_and_running_statistics",
    ],
)
def test_on_two_gpus(kind, names):
    on_ranks(2, all_of, Splitting(kind, "cuda"), *names.split(), start_method="spawn")
