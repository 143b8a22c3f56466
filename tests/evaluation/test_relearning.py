import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_unlearn import UnlearnError, evaluate
from lightning_unlearn.evaluation import Relearning
from tests.evaluation.cases import Lookup, mislabelled, numbered


def test_the_curve_is_that_of_adam_on_a_copy():
    case = mislabelled()
    (x, y), (forget, labels) = case.sets["retain"], case.sets["forget"]
    twin, expected = copy.deepcopy(case.original), []
    optimizer = torch.optim.Adam(twin.parameters(), 0.01)
    for _ in range(6):
        expected.append((twin(forget).argmax(1) == labels).double().mean().item())
        optimizer.zero_grad()
        F.cross_entropy(twin(x[:10]).double(), y[:10]).backward()
        optimizer.step()
    attack = Relearning(samples=10, steps=5, lr=0.01)
    with torch.no_grad():
        evaluation = evaluate(case.original, **case.sets, relearning=attack, resamples=100)
    assert evaluation.charts["relearning"]["models"]["unlearned"] == pytest.approx(
        expected, abs=1e-4
    )
    assert expected[-1] < expected[0]
    assert evaluation.samples["retain"] == len(x)


def test_hidden_knowledge_comes_back_and_the_retrained_models_does_not():
    case = mislabelled()
    hidden = nn.Sequential(copy.deepcopy(case.original).requires_grad_(False), nn.Linear(10, 10))
    hidden[1].weight.data, hidden[1].bias.data = torch.eye(10).roll(1, 0) * 0.1, torch.zeros(10)
    hidden.lock = threading.Lock()
    evaluation = evaluate(
        hidden,
        **case.sets,
        original=case.original,
        retrained=case.retrained[:2],
        relearning=Relearning(lr=0.005, steps=100),
        resamples=100,
    )
    assert evaluation.metrics["forget_accuracy"] < 0.05
    assert evaluation.metrics["relearn_gain"] > 0.3
    assert evaluation.retrained["relearn_gain"] < 0.05
    findings = {check.metric: check.finding for check in evaluation.verdict.checks}
    assert findings["relearn_accuracy"] == "under"
    assert evaluation.verdict.outcome == "under_forgotten"


def test_a_model_that_cannot_be_fine_tuned_gives_a_reason():
    evaluation = evaluate(
        Lookup(torch.eye(3).repeat(9, 1) * 2), **numbered([0] * 27, 9, 9), relearning=True
    )
    assert "cannot be fine-tuned" in evaluation.missing["relearn_accuracy"]
    assert "forget_accuracy" in evaluation.metrics


def test_settings_are_checked():
    with pytest.raises(UnlearnError, match=r"Relearning\(steps=0\)"):
        Relearning(steps=0)
