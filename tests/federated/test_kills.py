"""A federation's request, killed at each of its steps."""

from pathlib import Path

import pytest

from lightning_unlearn import load, weights_hash
from lightning_unlearn.federated import FedMemPrune
from tests.federated.federations import federation, fitted, loaders
from tests.models import Net
from tests.requests.kills import assert_survives_kills


@pytest.mark.slow
@pytest.mark.parametrize("method", ["retrain", FedMemPrune(rounds=0)], ids=repr)
def test_a_killed_request_is_finished_by_the_same_call(method):
    def restarted():
        return federation(loaders("ab", forbidden="a"), model=load("store", Net(schedule=False)))

    def outcome(result):
        assert weights_hash(result.model) == result.weights_after
        files = {path.name for path in Path("store/objects").iterdir()}
        return result.weights_after, result.guarantee, restarted().rounds(), files

    # The leaving client joins late, so retraining keeps one round and plays the other again.
    made = fitted("b", rounds=1)
    made.clients = loaders("ab")
    made.fit(1)
    with pytest.warns(match="still holds"):
        assert assert_survives_kills(lambda: restarted().unlearn("a", method), outcome) >= 10
