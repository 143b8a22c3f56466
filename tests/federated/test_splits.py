import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from lightning_unlearn import UnlearnError
from lightning_unlearn.federated import split_dirichlet, split_iid


def labelled(rows, classes=10):
    return TensorDataset(torch.zeros(rows), torch.arange(rows) % classes)


@settings(max_examples=15)
@given(rows=st.integers(40, 90), clients=st.integers(1, 6), seed=st.integers(0, 99))
def test_each_row_is_in_exactly_one_share(rows, clients, seed):
    data = labelled(rows)
    even = split_iid(data, clients, seed=seed)
    skewed = split_dirichlet(data, clients, min_rows=2, seed=seed)
    for shares in (even, skewed):
        assert sorted(row for share in shares for row in share.indices) == list(range(rows))
        assert len(shares) == clients
    assert np.ptp([len(share) for share in even]) <= 1
    assert min(map(len, skewed)) >= 2
    named = [f"class {row % 10}" for row in range(rows)]
    again = split_dirichlet(data, clients, labels=named, min_rows=2, seed=seed)
    assert [share.indices for share in again] == [share.indices for share in skewed]


@pytest.mark.parametrize("alpha", [0.5, 5])
def test_class_shares_have_the_dirichlet_distributions_variance(alpha):
    data = labelled(40_000, classes=200)
    labels = data.tensors[1]
    shares = split_dirichlet(data, 5, alpha, labels=labels)
    fractions = np.array([np.bincount(labels[s.indices], minlength=200) for s in shares]) / 200
    assert fractions.var() == pytest.approx(0.2 * 0.8 / (5 * alpha + 1), rel=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clients": 21}, "20 rows are too few"),
        ({"alpha": 0}, "alpha=0"),
        ({"alpha": 0.001, "labels": [0] * 20}, "Raise alpha"),
        ({"labels": [0.5] * 20}, "no class"),
        ({"labels": [0, 1]}, "labels"),
        ({"dataset": iter([])}, "cannot be split"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UnlearnError, match=message):
        split_dirichlet(**{"dataset": labelled(20), "clients": 5} | arguments)
