"""Local fairness and the memorisation groups, in the common report."""

import numpy as np
import pytest
import torch

from lightning_unlearn import UnlearnError, load, weights_hash
from lightning_unlearn.federated import FedMemPrune, evaluate_federation, local_fairness
from tests.federated.federations import OWN_ROWS, fitted
from tests.models import Net, Rows, loader

REMAINING = {name: loader(Rows(OWN_ROWS[name]), batch_size=5) for name in "bcd"}


def changes(model, original):
    def accuracy(module, name):
        [(x, y, _)] = loader(Rows(OWN_ROWS[name]), batch_size=99)
        return (module.eval()(x).argmax(1) == y).double().mean().item()

    return np.array([accuracy(model, name) - accuracy(original, name) for name in REMAINING])


def deviation(values):
    return np.abs(values - values.mean()).mean()


def test_fairness_is_the_spread_of_each_clients_change_in_accuracy():
    model, original = Net(seed=1), Net(seed=2)
    fairness = local_fairness(model, original=original, clients=REMAINING)
    assert model.training
    expected = changes(model, original)
    assert fairness.changes == pytest.approx(dict(zip("bcd", expected, strict=True)))
    assert fairness.deviation == pytest.approx(deviation(expected)) and fairness.deviation > 0
    assert fairness.variance == pytest.approx(expected.var())


def test_the_report_has_groups_accuracy_and_fairness_beside_retraining():
    made = fitted("ab", rounds=1)
    original = load("store", Net())
    result = made.unlearn("a", FedMemPrune(rounds=0))
    references = [made.retrained(seed=seed) for seed in (1, 2)]
    assert len({weights_hash(model) for model in (*references, made.retrained())}) == 3
    state = torch.get_rng_state()
    evaluation = evaluate_federation(
        result.model,
        original=original,
        retrained=references,
        forget=Rows(OWN_ROWS["a"]),
        clients=REMAINING,
        test=Rows(range(100, 130)),
        resamples=100,
    )
    assert torch.equal(torch.get_rng_state(), state)
    assert evaluation.samples["retain"] == 32
    own, *others = (deviation(changes(model, original)) for model in (result.model, *references))
    assert evaluation.metrics["local_fairness"] == pytest.approx(own)
    assert evaluation.retrained["local_fairness"] == pytest.approx(np.mean(others))
    assert {"gme_top_accuracy_gap", "test_accuracy_gap"} <= evaluation.metrics.keys()
    page = evaluation.to_html("report.html", result=result).read_text()
    assert "mean absolute deviation" in page and "fedmemprune" in page


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clients": {}}, "empty or unnamed"),
        ({"clients": {"b": []}}, r"clients\['b'\]"),
        ({"original": None}, "needs original="),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UnlearnError, match=message):
        local_fairness(Net(), **{"original": Net(seed=1), "clients": REMAINING} | arguments)
