"""An interrupted request goes on at its round, and an exact receipt replays."""

import shutil
from pathlib import Path

import pytest

from lightning_unlearn import Store, weights_hash
from lightning_unlearn.federated import FedMemPrune, FedOSD, NoT, ProjectedAscent
from tests.federated.federations import federation, fitted, loaders, statuses
from tests.models import Net, Rows, folder_content, loader


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    store = tmp_path_factory.mktemp("federation") / "store"
    fitted(store=store, rounds=3)
    return store


@pytest.fixture(autouse=True)
def _store(trained):
    shutil.copytree(trained, "store")


def interrupt(leaving, method, after, clients="abc"):
    played = []

    def stop(each, _):
        played.append(each)
        if len(played) == after:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        federation(clients).unlearn(leaving, method, on_round=stop)


def objects(store="store"):
    return {path.name for path in Path(store, "objects").iterdir()}


@pytest.mark.parametrize(
    ("leaving", "method", "after"),
    [
        ("a", "retrain", 2),
        ("a", FedMemPrune(rounds=1), 1),
        ("a", FedMemPrune(rounds=2), 2),
        (["a", "b"], ProjectedAscent(rounds=0, lr=0.1), 2),
        ("a", FedOSD(unlearning_rounds=1, rounds=2), 2),
        ("a", NoT(rounds=2), 1),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_only_the_missing_rounds_are_played_and_the_bits_are_the_same(leaving, method, after):
    shutil.copytree("store", "unbroken")
    all_rounds, later = [], []
    whole = federation(store="unbroken").unlearn(
        leaving, method, on_round=lambda each, _: all_rounds.append(each)
    )
    interrupt(leaving, method, after)
    assert Store("store").models()[0].weights == whole.weights_before
    result = federation().unlearn(leaving, method, on_round=lambda each, _: later.append(each))
    assert later == all_rounds[after:] != []
    assert result.weights_after == whole.weights_after
    assert result.samples_retrained == whole.samples_retrained
    assert result.details == whole.details | {"rounds_resumed": after}
    assert objects() == objects("unbroken")
    statuses(result)


def test_rounds_of_another_method_or_with_a_client_that_has_since_left_are_not_reused():
    interrupt("a", NoT(rounds=2), 1)
    interrupt("a", "retrain", 1)
    Store("store").record(subjects=["b"])
    result = federation().unlearn("a")
    assert "rounds_resumed" not in result.details
    assert result.weights_after == weights_hash(fitted("c", "twin", rounds=3).model)


def test_a_retrain_that_lost_a_client_in_a_round_starts_again():
    with pytest.warns(match="leaves out client 'b'"):
        interrupt("a", "retrain", 1, loaders(forbidden="b"))
    result = federation().unlearn("a")
    assert result.weights_after == weights_hash(fitted("bc", "twin", rounds=3).model)


def test_retiring_the_model_deletes_the_interrupted_rounds_too():
    interrupt("a", "retrain", 1)
    Store("store").retire("model")
    assert objects() == set()


def replayed(result, clients="bc", **options):
    verification = federation(clients, **options).verify(result, subjects=["a"])
    return [verification[name].status for name in ("inputs", "start", "replay")]


def test_a_receipt_replays_without_the_leaving_client_until_another_leaves():
    made = federation(loaders(forbidden="a"))
    result = made.unlearn("a")
    files = folder_content(Path("store"))
    assert replayed(result, loaders(forbidden="a")) == ["passed"] * 3
    assert folder_content(Path("store")) == files

    other_rows = loaders("b") | {"c": loader(Rows(range(16), augment=True))}
    assert replayed(result, other_rows) == ["passed", "passed", "failed"]
    assert replayed(result, "b") == ["inconclusive", "passed", "not run"]

    del made.clients["a"]
    made.fit(1)
    assert replayed(result, model=Net(seed=3, schedule=False)) == ["passed", "not run", "passed"]
    made.unlearn("b")
    assert replayed(result, loaders("bc", forbidden="b"))[::2] == ["inconclusive", "not run"]
