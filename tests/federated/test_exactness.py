"""Retraining gives the bits of a federation that never had the client."""

import pytest
import torch

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, load, weights_hash
from lightning_unlearn.federated import FedMemPrune
from lightning_unlearn.methods import Retrain
from tests.federated.federations import federation, fitted, loaders, statuses, verdicts
from tests.models import Net


@pytest.mark.parametrize("participation", [1.0, 0.5])
def test_retraining_in_a_new_process_equals_never_having_had_the_client(participation):
    settings = {"participation": participation, "local_epochs": 2, "seed": 1}
    before = weights_hash(fitted("abc", rounds=4, **settings).model)
    never = fitted("cb", "other", rounds=4, **settings)

    # Neither the weights nor the settings of the fit are given again.
    later = federation(loaders(forbidden="a"), model=Net(seed=9, schedule=False))
    result = later.unlearn("a")

    assert (result.status, result.guarantee, result.samples_erased) == ("done", "exact", 16)
    assert result.weights_before == before != result.weights_after
    assert weights_hash(result.model) == result.weights_after == weights_hash(never.model)
    assert weights_hash(load("store", Net())) == result.weights_after
    assert later.rounds() == never.rounds()
    assert verdicts("a", "b") == ["clean", "trained"]
    checks = statuses(result, subjects=["a"])
    assert {checks[name] for name in ("weights", "batches", "retrained", "coverage")} == {"passed"}
    assert checks["replay"] == "not run"


def joined_late(store, late):
    made = fitted("ab", store)
    for name in late:
        made.clients |= loaders(name)
        made.fit(1)
    made.fit(3 - len(late))
    return made


def test_retraining_restarts_just_before_the_clients_first_round():
    made = joined_late("store", "cd")
    plan = made.unlearn("d", dry_run=True)
    result = made.unlearn("d")
    assert result.weights_after == weights_hash(joined_late("other", "c").model)
    assert (result.details["rounds_kept"], result.details["rounds"]) == (3, 2)
    assert plan.samples_retrained == result.samples_retrained == 2 * 40
    assert result.samples_full == 2 * 24 + 3 * 40
    assert weights_hash(made.retrained()) == result.weights_after
    statuses(result)

    second = made.unlearn("c")
    assert second.details["rounds_kept"] == 2
    assert second.weights_after == weights_hash(fitted("ab", "third", rounds=5).model)
    assert statuses(result)["weights"] == "not run"


@pytest.mark.filterwarnings("ignore:Leaving 1 erased client")
def test_an_exact_request_also_removes_who_was_forgotten_approximately():
    made = fitted("abc")
    made.unlearn("a", FedMemPrune(rounds=1))
    made.fit(1)
    result = made.unlearn("b")
    assert result.weights_after == weights_hash(fitted("c", "other", rounds=3).model)
    assert verdicts("a", "b") == ["clean", "clean"]
    assert made.unlearn("a").status == "nothing_to_do"
    statuses(result)


def test_no_file_of_the_store_keeps_a_round_that_followed_the_client():
    made = fitted("bc", rounds=1)
    clean = made.model.net[0].weight.detach().numpy().tobytes()
    tainted = []
    for names in ("abc", "bc", "bcd"):
        made.clients = loaders(names)
        made.fit(1)
        tainted.append(made.model.net[0].weight.detach().numpy().tobytes())

    def stored(weights):
        return any(weights in path.read_bytes() for path in Store("store").path.glob("objects/*"))

    # The round without the client is kept, since another joined after it.
    assert stored(tainted[1])
    made.unlearn("a", FedMemPrune(rounds=0))
    assert stored(clean) and not any(map(stored, tainted))


def test_a_child_is_retrained_after_its_parent():
    def both(store, names):
        parent = fitted(names, store)
        return parent, fitted("cd", store, rounds=1, model=parent.retrained(), name="child")

    parent, child = both("store", "ab")
    assert verdicts("a") == ["trained", "inherited"]
    with pytest.raises(UnlearnError, match="Unlearn that parent first"):
        child.unlearn("a")
    assert parent.unlearn("a").outstanding == ["child"]
    result = child.unlearn("a")
    assert result.weights_after == weights_hash(both("other", "b")[1].model)
    assert Store("store").requests()[0].status == "done"
    statuses(result)


def test_a_given_start_replaces_the_recorded_one_unless_it_is_tainted():
    made = fitted()
    with pytest.raises(UnlearnError, match="The given weights came from"):
        made.unlearn("a", Retrain(start="given"))
    result = federation(model=Net(seed=3, schedule=False)).unlearn("a", Retrain(start="given"))
    never = fitted("bc", "other", model=Net(seed=3, schedule=False))
    assert result.weights_after == weights_hash(never.model)
    statuses(result)


def test_other_settings_and_absent_clients_are_refused_together_before_anything_is_recorded():
    fitted("abc", trainer_options={"gradient_clip_val": 0.1})
    other = federation("b")
    with pytest.raises(UnlearnError, match=r"(?s)2 problems.*lacks 1 client.*gradient_clip_val"):
        other.unlearn("a")
    assert Store("store").requests() == []
    result = other.unlearn("a", waive=["rows", "settings"])
    assert result.weights_after == weights_hash(fitted("b", "other").model)
    assert sum("the caller waived" in note for note in result.notes) == 2


def test_a_remaining_client_with_other_rows_is_noted():
    made = fitted()
    made.clients["b"] = loaders("c")["c"]
    with pytest.warns(UnlearnWarning, match="another number of rows"):
        result = made.unlearn("a")
    assert "another number of rows" in result.receipt.read_text()


def test_scoring_the_module_between_calls_does_not_change_how_it_trains():
    made = fitted(rounds=1)
    made.model.eval()
    torch.manual_seed(77)
    made.fit(1)
    assert weights_hash(made.model) == weights_hash(fitted(store="other").model)
    assert not made.model.training
