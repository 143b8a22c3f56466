"""The integer sums, against Python's own integers and scikit-learn."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn.functional import exact_sums
from lightning_unlearn.functional.exact_sums import FINE_BITS, LARGEST, ExactSums
from lightning_unlearn.functional.random_layer import (
    expand,
    expand_exactly,
    largest_input,
    random_weights,
)
from lightning_unlearn.probes.threads import with_threads


def summed(features, targets):
    sums = ExactSums(FINE_BITS)
    sums.add(features, targets)
    return sums


@settings(max_examples=15)
@given(seed=st.integers(0, 999), threads=st.integers(1, 3), width=st.sampled_from([3, 300]))
def test_subtracting_is_never_adding(seed, threads, width):
    torch.manual_seed(seed)
    x = torch.randn(40, width) * 10.0 ** torch.randint(-6, 8, (40, 1))
    y, order = torch.randn(40, 2), torch.randperm(40)
    with with_threads(threads):
        sums = ExactSums(FINE_BITS)
        for rows in order.split(7):
            sums.add(x[rows], y[rows])
        for rows in order[order >= 25].split(4):
            sums.add(x[rows], y[rows], -1)
    assert weights_hash(sums.packed()) == weights_hash(summed(x[:25], y[:25]).packed())


def test_the_totals_are_those_of_unbounded_integers():
    torch.manual_seed(0)
    x = (2 * torch.rand(5000, 2, dtype=torch.float64) - 1) * LARGEST
    whole = [[round(value * 2**FINE_BITS) for value in row] for row in x.tolist()]
    totals = summed(x, x).packed()
    found = sum(int(totals[f"gram/0/{power}"][1, 0]) << 19 * power for power in range(5))
    assert found == sum(a * b for a, b in whole)


def test_the_solution_is_scikit_learns():
    torch.manual_seed(0)
    x, y = torch.randn(500, 270) + 3, torch.randn(500, 4) * 1000
    weight, bias = summed(x, y).solve(0.7)
    reference = Ridge(alpha=0.7).fit(x.double(), y.double())
    np.testing.assert_allclose(weight, reference.coef_, atol=1e-5)
    np.testing.assert_allclose(bias, reference.intercept_, atol=1e-3)


def test_the_automatic_penalty_follows_the_scale():
    torch.manual_seed(0)
    x, y = torch.randn(30, 50), torch.randn(30, 1)
    small, large = (summed(x * scale, y).solve("auto")[0] * scale for scale in (1, 1024))
    torch.testing.assert_close(small, large, atol=1e-6, rtol=0)
    assert not summed(x * 0, y).solve("auto")[0].any()


def test_the_row_limit_is_enforced_and_safe(monkeypatch):
    assert 3 * 2**36 * exact_sums.MOST_ROWS < 2**63
    monkeypatch.setattr(exact_sums, "MOST_ROWS", 9)
    with pytest.raises(UnlearnError, match="at most 9 rows"):
        summed(torch.ones(10, 2), torch.ones(10, 1))


def test_the_exact_layer_has_no_rounding_error_up_to_its_limit():
    torch.manual_seed(0)
    weights, x = random_weights(0, 100, 64), torch.randn(9, 100)
    torch.testing.assert_close(
        expand_exactly(x, weights).float(), expand(x, weights), atol=1e-3, rtol=0
    )
    huge = (2 * torch.rand(9, 100, dtype=torch.float64) - 1) * largest_input(100)
    whole = torch.nn.functional.pad(huge, (0, 1), value=0.25).mul(2**13).round().long()
    assert torch.equal(
        (expand_exactly(huge, weights) * 2**23).long(), (whole @ weights.long().T).relu()
    )
