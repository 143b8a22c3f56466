"""What every approximate method promises."""

import dataclasses
import json
import random

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_unlearn import Store, verify, weights_hash
from lightning_unlearn._lightning.result_modes import give_modes_back
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.methods import Context, Suppress, resolve_method
from tests.methods.cases import (
    CLASS_ZERO,
    DATA,
    NAMES,
    ROWS,
    TRAINED,
    accuracy,
    held_out,
    kept,
    rows,
    training,
)

pytestmark = pytest.mark.parametrize("name", NAMES)

CLASS_ONE = [row + 1 for row in CLASS_ZERO]
UNSEEN_OTHERS = [row for row in range(TRAINED, ROWS) if row % 4]


def method(name, **settings):
    settings |= {"min_steps": 50} if name == "shrink_repair" else {}
    return dataclasses.replace(resolve_method(name), **{"goal": "suppress"} | settings)


def draws(generator):
    return random.random(), np.random.rand(), float(torch.rand(1)), generator.get_state().tolist()


def seed_all(generator):
    random.seed(1), np.random.seed(1), torch.manual_seed(1), generator.manual_seed(1)


class Watched(TensorDataset):
    def __init__(self):
        super().__init__(*DATA.tensors)
        self.read = set()

    def __getitem__(self, index):
        self.read.add(index)
        return super().__getitem__(index)


def test_a_request_a_repeat_and_a_second_request(name, later, trained):
    generator, module = torch.Generator(), later.module
    module.net[3].eval()
    modes = [part.training for part in module.modules()]
    seed_all(generator)
    expected = draws(generator)
    seed_all(generator)
    data = rows(range(TRAINED), shuffle=True, generator=generator)
    result = later.unlearn(CLASS_ZERO, method=method(name), train_dataloaders=data)

    assert draws(generator) == expected
    assert not any(part.training for part in module.modules())
    give_modes_back(module)
    assert [part.training for part in module.modules()] == modes
    assert all(p.requires_grad and p.grad is None for p in module.parameters())
    assert (result.status, result.guarantee, result.method) == ("done", "approximate", name)
    assert result.model is module
    assert weights_hash(trained) == result.weights_before != result.weights_after
    assert result.weights_after == weights_hash(module) == later.published()
    if name != "shrink_repair":  # It trains, so batch statistics follow the retained data.
        torch.testing.assert_close(dict(module.named_buffers()), dict(trained.named_buffers()))
    assert accuracy(trained, CLASS_ZERO) == 1 and accuracy(module, CLASS_ZERO) <= 0.0101
    assert accuracy(module, UNSEEN_OTHERS) >= accuracy(trained, UNSEEN_OTHERS) - 0.0501
    assert result.metrics["after"]["forget_accuracy"] == pytest.approx(accuracy(module, CLASS_ZERO))
    assert '"guarantee": "approximate"' in json.dumps(json.loads(result.receipt.read_text()))
    assert verify(result.receipt).ok

    assert later.unlearn(CLASS_ZERO, method=method(name)).status == "nothing_to_do"
    assert later.published() == result.weights_after

    watched = Watched()
    second = later.unlearn(
        CLASS_ONE,
        method=method(name, goal=Suppress(0.8), max_utility_drop=None),
        train_dataloaders=training(watched),
        val_dataloaders=held_out(watched),
    )
    assert (second.status, second.weights_before) == ("done", result.weights_after)
    assert second.weights_after == later.published() != result.weights_after
    assert watched.read >= set(CLASS_ONE) and not watched.read & set(CLASS_ZERO)
    assert [request.status for request in Store(later.store).requests()] == ["done", "done"]


class Interrupted(ModuleTask):
    """Stops the run as soon as any weight has moved."""

    def __init__(self, model):
        super().__init__()
        self.start, self.armed = model.net[4].weight.detach().clone(), False

    def predict(self, model, batch):
        now = model.net[4].weight
        if now.any() and not torch.equal(now, self.start):
            raise KeyboardInterrupt
        return super().predict(model, batch)


def test_an_interruption_rolls_back_and_the_same_call_finishes(name, later, trained):
    before = weights_hash(later.module)
    with pytest.raises(KeyboardInterrupt):
        later.unlearn(CLASS_ZERO, method=method(name), task=Interrupted(trained))
    assert (weights_hash(later.module), later.published()) == (before, weights_hash(trained))
    assert [request.status for request in Store(later.store).requests()] == ["pending"]
    assert later.unlearn(CLASS_ZERO, method=method(name)).status == "done"
    assert [request.status for request in Store(later.store).requests()] == ["done"]


def test_without_a_trainer_a_miss_or_a_failure_rolls_back(name, trained):
    def context(**options):
        return Context(trained, rows(CLASS_ZERO), rows(kept(CLASS_ZERO)), held_out(), **options)

    before, never = weights_hash(trained), method(name, goal=lambda model, metrics: False)
    if hasattr(never, "max_steps"):
        never.max_steps = 4
    outcome = never.run(context())
    assert not outcome.met and outcome.notes and weights_hash(trained) == before
    with pytest.raises(KeyboardInterrupt):
        method(name).run(context(task=Interrupted(trained)))
    assert weights_hash(trained) == before and trained.training
