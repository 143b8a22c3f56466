"""The planner's estimates, against a simulation and against real requests."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from lightning_unlearn import LineageCallback, SISACallback, Store, UnlearnError
from lightning_unlearn.cli import app
from lightning_unlearn.planner import plan, share_retrained
from tests.models import Net, loader, trainer
from tests.store.building import record_fit


@pytest.fixture
def store():
    record_fit(opened := Store("unlearn", create=True), "model", range(1000))
    return opened


@pytest.mark.parametrize(("ids", "speed_up", "pays"), [(1, 20, 1), (10, 2.5, 1), (100, 1, 0)])
def test_batches_defeat_sharding(store, ids, speed_up, pays):
    answer = plan(store, ids, shards=[20], seconds=600)
    retrain, sisa, trained, ridge = answer.costs
    assert (retrain.visits, retrain.seconds, trained.visits, ridge.visits) == (1000, 600, 0, 0)
    assert sisa.speed_up == pytest.approx(speed_up, abs=0.02)
    assert answer.sharding_pays == pays == ("would not pay" not in repr(answer))


def test_slices_against_a_simulation():
    places = np.random.default_rng(0).integers(4 * 3, size=(20_000, 5))
    first_hit = np.where(places // 3 == 0, places % 3, 3).min(1)
    redone = np.array([6, 5, 3, 0])[first_hit].mean() / 6
    assert share_retrained(5, 4, 3) == pytest.approx(redone, abs=0.01)


def test_it_foresees_the_mean_cost_of_real_requests():
    trainer(LineageCallback("whole")).fit(Net(), loader())
    sharded = trainer(SISACallback("shards", shards=3))
    sharded.fit(Net(), loader())
    real = [sharded.unlearn(n, dry_run=True).samples_retrained for n in range(0, 60, 10)]
    retrain, sisa, *_ = plan("whole", shards=[3]).costs
    assert (retrain.visits, sisa.visits) == (120, pytest.approx(np.mean(real), rel=0.25))
    assert 0 < retrain.seconds < 600


def test_the_command_gives_json(store):
    answer = json.loads(CliRunner().invoke(app, ["plan", "--ids", "500", "--json"]).stdout)
    assert (answer["sharding_pays"], len(answer["costs"])) == (False, 7)


@pytest.mark.parametrize(
    "bad", [{"ids": 0}, {"ids": 1001}, {"shards": [0]}, {"seconds": -1}, {"name": "other"}]
)
def test_bad_input(store, bad):
    with pytest.raises(UnlearnError, match=r"is not valid|no model named"):
        plan(store, **bad)
