"""Strategies, compilers and torch's flags: a retraining uses them, or says that they changed."""

import lightning as L
import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from lightning_unlearn import LineageCallback, UnlearnWarning, verify, weights_hash
from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.settings import describe_environment, differences, warn_changed
from lightning_unlearn._lightning.trainer_flags import fresh_strategy_state, note_fit_start
from lightning_unlearn._runtime.kernels import describe_kernels
from lightning_unlearn.requests.findings import Findings
from tests.models import Net, Rows, loader, seeded, trainer
from tests.sisa.fresh import fresh_hash, sharded

GONE = [3, 17]


class Smoothing(SingleDeviceStrategy):
    """Adds a share of the last gradients, so it both changes the weights and remembers rows."""

    def __init__(self, share=0.5):
        super().__init__()
        self.share, self.last = share, {}

    def post_backward(self, closure_loss):
        for name, parameter in self.lightning_module.named_parameters():
            parameter.grad += self.share * self.last.get(name, 0)
            self.last[name] = parameter.grad.clone()


def tracked(**flags):
    return trainer(LineageCallback("store", ids="ids"), **flags)


def untracked_hash(**flags):
    trainer(**flags).fit(module := seeded(), loader(Rows(without=GONE)))
    return weights_hash(module)


def notes_of_a_new_request(module, **flags):
    with pytest.warns(UnlearnWarning, match="may not reproduce"):
        return " ".join(
            tracked(**flags).unlearn(GONE, model=module, train_dataloaders=loader()).notes
        )


def test_a_strategy_subclass_retrains_from_its_state_before_the_fit():
    fitted = tracked(strategy=Smoothing())
    fitted.fit(seeded(), loader())
    result = fitted.unlearn(GONE)
    assert result.weights_after == untracked_hash(strategy=Smoothing()) != untracked_hash()
    assert fitted.strategy.last == {}
    given = {"trainer": tracked(strategy=Smoothing()), "train_dataloaders": loader()}
    assert verify(result.receipt, model=Net(), **given)["replay"].status == "passed"


def test_a_strategy_subclass_trains_each_shard_and_carries_nothing_between_them():
    fitted = sharded(flags={"strategy": Smoothing()})
    fitted.fit(seeded(), loader(Rows(augment=True)))
    result = fitted.unlearn([3])
    assert len(result.shards) == 1
    assert result.weights_after == fresh_hash([3], flags={"strategy": Smoothing()})
    assert result.weights_after != fresh_hash([3])


@pytest.mark.parametrize("strategy", [lambda: "auto", lambda: Smoothing(0.1)])
def test_another_strategy_is_named(strategy):
    tracked(strategy=Smoothing()).fit(seeded(), loader())
    assert "was {'Smoothing': {'share': 0.5}}" in notes_of_a_new_request(
        seeded(), strategy=strategy()
    )


def test_a_child_gets_a_communication_hooks_state_from_before_the_fit():
    state = PowerSGDState(process_group=None, matrix_approximation_rank=2)
    own = trainer(strategy=DDPStrategy(ddp_comm_state=state, ddp_comm_hook=powerSGD_hook))
    note_fit_start(own)
    state.error_dict[0], state.iter, first_draw = torch.ones(3), 7, state.rng.randint(10**9)
    for _ in range(2):
        child = internals.data_parallel_flags(own, fresh_strategy_state(own))["strategy"]
        fresh = child._ddp_comm_state
        assert (fresh.error_dict, fresh.iter, fresh.matrix_approximation_rank) == ({}, 0, 2)
        assert fresh.rng.randint(10**9) == first_draw
    assert describe_environment(own)["conditions"]["strategy"] == {"ddp_comm_hook": "powerSGD_hook"}


def test_a_fit_that_was_compiled_is_named_when_the_request_is_not():
    module = seeded()
    module.net.compile(backend="eager")
    tracked().fit(module, loader())
    notes = notes_of_a_new_request(seeded())
    assert "torch.compile is None but was {'net': {'backend': 'eager'" in notes


def test_another_matmul_precision_is_named():
    tracked().fit(seeded(), loader())
    torch.set_float32_matmul_precision("medium")
    try:
        notes = notes_of_a_new_request(seeded())
    finally:
        torch.set_float32_matmul_precision("highest")
    assert "float32 matmul precision is 'bf16' but was 'ieee'" in notes


@pytest.mark.filterwarnings("ignore:TF32 acceleration")
@pytest.mark.parametrize(
    ("name", "device", "change"),
    [
        ("autocast", "cpu", lambda: torch.autocast("cpu", torch.bfloat16)),
        ("mkldnn", "cpu", lambda: torch.backends.mkldnn.flags(enabled=False)),
        ("default dtype", "cpu", L.pytorch.plugins.DoublePrecision().tensor_init_context),
        ("cudnn", "cuda", lambda: torch.backends.cudnn.flags(enabled=False)),
        (
            "float32 convolution precision",
            "cuda",
            lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ),
    ],
)
def test_a_changed_flag_raises_a_doubt(name, device, change):
    before, findings = {"conditions": describe_kernels(torch.device(device))}, Findings()
    with change():
        warn_changed(before, {"conditions": describe_kernels(torch.device(device))}, findings)
    [doubt] = findings.doubts
    assert doubt.startswith(f"The set-up differs from the recorded run's in {name}")
    assert f"{name} is " in findings.notes[0]


def test_what_an_older_record_lacks_is_no_difference():
    now = describe_environment(trainer())
    older = {name: value for name, value in now.items() if name != "conditions"}
    assert (
        differences(older, now) == differences(older | {"conditions": {"mkldnn": True}}, now) == ""
    )
    assert differences(older | {"conditions": {"mkldnn": False}}, now) == (
        "mkldnn is True but was False"
    )
