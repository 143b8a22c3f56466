"""Requests whose length, order or kernels the recorded settings alone do not fix."""

import pytest
import torch
from lightning.pytorch.callbacks import Timer, timer

from lightning_unlearn import LineageCallback, UnlearnError, UnlearnWarning, verify, weights_hash
from tests.models import Net, Rows, loader, seeded, trainer

GONE = [3, 17]


class Machine:
    """A clock that advances only with the training steps, at a speed that a test sets."""

    now, step_takes = 0.0, 1.0

    def monotonic(self):
        return self.now


@pytest.fixture
def machine(monkeypatch):
    machine, step = Machine(), Net.training_step

    def timed_step(self, batch, index):
        machine.now += machine.step_takes
        return step(self, batch, index)

    monkeypatch.setattr(timer, "time", machine)
    monkeypatch.setattr(Net, "training_step", timed_step)
    return machine


def tracked(*callbacks, **flags):
    return trainer(LineageCallback("store", ids="ids"), *callbacks, **flags)


def module():
    return seeded(schedule=False)


def untracked_hash(**flags):
    trainer(**flags).fit(twin := module(), loader(Rows(without=GONE)))
    return weights_hash(twin)


@pytest.mark.parametrize("step_takes", [0.1, 6.0])
@pytest.mark.parametrize(
    ("interval", "twin", "words"),
    [("step", {"max_steps": 11}, "11 steps"), ("epoch", {"max_epochs": 2}, "2 epochs")],
)
def test_time_runs_out_where_it_did_in_the_fit(machine, step_takes, interval, twin, words):
    def build():
        return tracked(Timer({"seconds": 11}, interval), max_epochs=-1)

    build().fit(module(), loader())
    machine.step_takes = step_takes
    with pytest.warns(UnlearnWarning, match=f"the clock chose its {words}"):
        result = build().unlearn(GONE, model=module(), train_dataloaders=loader(Rows(without=GONE)))
    assert result.weights_after == untracked_hash(**twin)
    assert result.isolation == "assumed"
    machine.step_takes = 3.0
    replay = verify(result.receipt, trainer=build(), model=module(), train_dataloaders=loader())
    assert replay["replay"].status == "passed"


def test_the_trainer_that_ran_out_of_time_serves_a_request(machine):
    fitted = tracked(max_time={"seconds": 5})
    fitted.fit(module(), loader())
    machine.step_takes = 9.0
    with pytest.warns(UnlearnWarning, match="max_time"):
        assert fitted.unlearn(GONE).weights_after == untracked_hash(max_steps=5)


def test_a_trainer_without_the_limit_that_ended_the_fit_is_refused(machine):
    tracked(max_time={"seconds": 5}).fit(module(), loader())
    with pytest.raises(UnlearnError, match="time limit of 5 seconds"):
        tracked().unlearn(GONE, model=module(), train_dataloaders=loader())


def test_a_limit_is_named_only_when_it_is_reached(machine):
    fitted = tracked(max_time={"seconds": 20})
    fitted.fit(module(), loader())
    result = fitted.unlearn(GONE)
    assert result.weights_after == untracked_hash()
    assert not any("clock" in note for note in result.notes)
    machine.step_takes = 5.0
    with pytest.warns(UnlearnWarning, match="the clock chose its 4 steps"):
        fitted.unlearn([5])


@pytest.mark.skipif(not hasattr(trainer(), "_val_check_time_interval"), reason="a newer argument")
def test_validation_by_the_clock_is_named():
    fitted, rows = tracked(val_check_interval={"seconds": 60}), Rows()
    fitted.fit(module(), loader(rows), loader(rows, shuffle=False))
    with pytest.warns(UnlearnWarning, match="val_check_interval is a time"):
        fitted.unlearn(GONE)


def test_batches_out_of_order_are_named():
    fitted = tracked(max_epochs=1)
    fitted.fit(module(), loader(num_workers=2, in_order=False))
    with pytest.warns(UnlearnWarning, match="in_order=False"):
        fitted.unlearn(GONE)


@pytest.mark.filterwarnings("ignore:put_ does not have")
def test_a_kernel_that_cannot_repeat_is_named():
    class Putting(Net):
        def forward(self, x):
            return super().forward(x.clone().put_(torch.tensor([0, 0]), torch.ones(2)))

    try:
        fitted = tracked(deterministic="warn")
        fitted.fit(seeded(Putting), loader())
        with pytest.warns(UnlearnWarning, match="do not repeat their bits"):
            result = fitted.unlearn(GONE)
    finally:
        torch.use_deterministic_algorithms(False)
    assert any("put_" in note for note in result.notes)


class Lean(Net):
    def training_step(self, batch, index):
        return self.loss(batch)


def doubling(graph, inputs):
    """A backend whose results are its own, as a real compiler's are in their last bits."""
    return lambda *given: [2 * value for value in graph(*given)]


def test_a_compiled_module_is_retrained_compiled():
    def compiled(module):
        return torch.compile(module, backend=doubling)

    tracked().fit(compiled(seeded(Lean)), loader())
    result = tracked().unlearn(GONE, model=compiled(seeded(Lean)), train_dataloaders=loader())
    trainer().fit(compiled(twin := seeded(Lean)), loader(Rows(without=GONE)))
    trainer().fit(eager := seeded(Lean), loader(Rows(without=GONE)))
    assert result.weights_after == weights_hash(twin) != weights_hash(eager)
    assert not any("compile" in note for note in result.notes)
