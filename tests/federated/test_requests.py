"""Approximate methods, and what every request does to later rounds."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, load, weights_hash
from lightning_unlearn.cli.app import app
from lightning_unlearn.federated import FedFineTune, FedMemPrune, ProjectedAscent
from tests.federated.federations import federation, fitted, loaders, statuses, verdicts
from tests.models import Net, Rows, folder_content, loader


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    store = tmp_path_factory.mktemp("federation") / "store"
    fitted(store=store)
    return store


@pytest.fixture
def made(trained):
    """A trained federation of a, b and c, in which a's rows raise when they are read."""
    shutil.copytree(trained, "store")
    return federation(loaders(forbidden="a"), model=load("store", Net(schedule=False)))


def flat(model):
    return torch.cat([p.detach().flatten() for i in (0, 4) for p in model.net[i].parameters()])


def reset_by(made, method):
    """Which weights were reset, and how far the ranking round had moved each."""
    before, ranked = flat(made.model), []
    result = made.unlearn("a", method, on_round=lambda _, model: ranked.append(model))
    assert weights_hash(result.model.net[1]) == weights_hash(ranked[0].net[1])
    return result, flat(result.model) != flat(ranked[0]), (flat(ranked[0]) - before).abs()


def test_fedmemprune_resets_the_least_updated_weights_with_their_initialisers(made):
    result, reset, moved = reset_by(made, FedMemPrune(ratio=0.4, rounds=0))
    assert reset.sum() == result.details["weights_reset"] == round(0.4 * 83)
    assert moved[reset].max() <= moved[~reset].min()
    new = flat(result.model)
    # The initialiser of Linear(6, 8) draws from this range.
    assert 0.2 < new[:56][reset[:56]].abs().max() <= 6**-0.5
    assert (new != flat(Net()))[reset].all()


def test_a_random_reset_has_the_same_size_and_ignores_the_updates(made):
    _, reset, moved = reset_by(made, FedMemPrune(ratio=0.4, rounds=0, select="random"))
    assert reset.sum() == round(0.4 * 83)
    assert moved[reset].max() > moved[~reset].median()


class Tied(Net):
    def __init__(self):
        super().__init__(schedule=False)
        self.first, self.second, self.frozen = (nn.Linear(3, 3, bias=False) for _ in range(3))
        self.second.weight = self.first.weight
        self.frozen.requires_grad_(False)
        self.scale = nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.scale * self.frozen(self.second(self.first(self.net(x))))


def test_fedmemprune_keeps_ties_and_frozen_weights_and_names_what_it_cannot_reset():
    made = fitted("ab", rounds=1, model=Tied())
    with pytest.warns(UnlearnWarning, match="cannot reset 'scale'"):
        result = made.unlearn("a", FedMemPrune(ratio=1, rounds=0))
    assert result.details["weights_reset"] == 83 + 9
    assert weights_hash(made.model) == result.weights_after
    assert torch.equal(made.model.frozen.weight, Tied().frozen.weight)


@pytest.mark.parametrize("method", [FedMemPrune(rounds=1), FedFineTune(rounds=1)], ids=repr)
def test_a_client_is_forgotten_without_its_data_and_refused_afterwards(made, method):
    files = folder_content(Path("store"))
    plan = made.unlearn("a", method, dry_run=True)
    assert plan.status == "planned" and folder_content(Path("store")) == files
    result = made.unlearn("a", method)
    assert (result.status, result.guarantee) == ("done", "approximate")
    assert plan.samples_retrained == result.samples_retrained == 2 * 24
    assert result.weights_before != result.weights_after == weights_hash(load("store", Net()))
    assert verdicts("a") != ["clean"]
    statuses(result, subjects=["a"])
    assert made.unlearn("a", method).status == "nothing_to_do"

    with pytest.warns(UnlearnWarning, match="Leaving 1 erased client out"):
        made.fit(1)
    later = [(each.purpose, each.clients) for each in made.rounds()[2:]]
    assert later == [(purpose, ["b", "c"]) for purpose in ("request", "request", "fit")]


def test_ascent_raises_the_clients_loss_within_its_radius(made):
    del made.clients["a"]
    with pytest.raises(UnlearnError, match="'a' cannot do it"):
        made.unlearn("a", "projected_ascent")
    assert Store("store").requests() == []

    # The client has gained rows since it last trained.
    made.clients["a"] = loader(Rows(range(20)))
    models = []
    method = ProjectedAscent(rounds=0, lr=0.1, radius=0.5)
    result = made.unlearn("a", method, on_round=lambda _, model: models.append(model))
    start, centre, climbed = (
        nn.utils.parameters_to_vector(model.parameters()).detach() for model in (Net(), *models)
    )
    assert (climbed.dist(centre) / centre.dist(start)).item() == pytest.approx(0.5, rel=1e-3)
    [batch] = loader(Rows(range(16)), batch_size=16)
    assert models[1].loss(batch) > models[0].loss(batch)
    assert torch.equal(models[1].net[1].running_mean, models[0].net[1].running_mean)
    assert "read once more" in result.receipt.read_text()
    assert Store("store").requests()[0].status == "done"
    statuses(result)
    assert made.unlearn("a").weights_after == weights_hash(fitted("bc", "other").model)


@pytest.mark.parametrize(
    ("leaving", "method", "message"),
    [
        ("z", None, "Unknown client 'z'"),
        ([], None, "names no client"),
        (["a", "b", "c"], None, "cannot unlearn its last one"),
        (["a", "b", "c"], "fedmemprune", "cannot unlearn its last one"),
        ("a", "orthograd", "does not serve a federation"),
        ("a", FedMemPrune(ratio=1e-4), "would reset no weight"),
    ],
)
def test_a_bad_request_changes_nothing(made, leaving, method, message):
    files = folder_content(Path("store"))
    with pytest.raises(UnlearnError, match=message):
        made.unlearn(leaving, method)
    assert folder_content(Path("store")) == files


@pytest.mark.parametrize(
    "settings", [{"ratio": 0}, {"ratio": 30}, {"rounds": -1}, {"rounds": 1.5}, {"select": "top"}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(UnlearnError, match=next(iter(settings))):
        FedMemPrune(**settings)


def test_an_unknown_client_can_be_barred_before_it_joins(made):
    result = made.unlearn("d", unknown="record")
    assert (result.unknown, result.weights_after) == (["d"], result.weights_before)
    made.clients = loaders("bd", forbidden="d")
    with pytest.warns(UnlearnWarning, match="erased client out of the fit: 'd'"):
        assert made.fit(1)[0].clients == ["b"]


def test_weights_from_before_the_request_cannot_start_another_fit(made):
    old = load("store", Net(schedule=False))
    made.unlearn("a")
    with pytest.raises(UnlearnError, match="The starting weights"):
        federation("bc", model=old, name="copy").fit(1)


def test_an_earlier_fit_of_that_name_stays_outstanding(made):
    with pytest.warns(UnlearnWarning, match="a new fit starts"):
        again = fitted("ab", rounds=1, model=Net(seed=1, schedule=False))
    [earlier] = again.unlearn("a").outstanding
    assert Store("store").requests()[0].status == "open"
    Store("store").retire(earlier)
    assert Store("store").requests()[0].status == "done"


def test_the_commands_know_clients(made):
    def run(*arguments):
        outcome = CliRunner().invoke(app, [*arguments, "--store", "store", "--json"])
        assert outcome.exit_code == 0, outcome.output
        return json.dumps(json.loads(outcome.stdout))

    assert '"trained"' in run("trace", "--subject", "a")
    made.unlearn("a")
    assert '"trained"' not in run("trace", "--subject", "a")
    assert '"done"' in run("status")
