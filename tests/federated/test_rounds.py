"""FedAvg itself: its result, its record, failing clients and interruptions."""

import copy
import math
import warnings

import lightning as L
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, load, weights_hash
from lightning_unlearn.federated import Federation, Round
from lightning_unlearn.federated.rounds import Order
from lightning_unlearn.federated.weighted_mean import Average, Dropout, checked
from tests.federated.federations import OWN_ROWS, federation, fitted, loaders, verdicts
from tests.models import Net, Rows, folder_content, loader


class Plain(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.5)


class Stream(IterableDataset):
    def __iter__(self):
        rows = Rows(OWN_ROWS["a"])
        return (rows[place] for place in range(len(rows)))


def test_it_equals_fedavg_written_out_in_plain_torch():
    clients = {"a": DataLoader(Stream(), 8), "b": loader(Rows(OWN_ROWS["b"]), shuffle=False)}
    expected = Plain()
    for _ in range(2):
        mean = dict.fromkeys(expected.state_dict(), 0)
        for name, batches in clients.items():
            local = copy.deepcopy(expected)
            optimizer = local.configure_optimizers()
            for batch in [*batches, *batches]:
                optimizer.zero_grad()
                local.training_step(batch, 0).backward()
                optimizer.step()
            for key, value in local.state_dict().items():
                mean[key] += value * len(OWN_ROWS[name]) / 24
        expected.load_state_dict(mean)
    made = fitted(clients, model=Plain(), local_epochs=2)
    torch.testing.assert_close(made.model.state_dict(), expected.state_dict())


def test_clients_are_chosen_at_the_given_rate_and_independently():
    orders = [Order(number, 0, 1, 0.3) for number in range(4000)]
    a, b = (torch.tensor([order.chooses(name) for order in orders]) for name in "ab")
    assert a.float().mean() == pytest.approx(0.3, abs=0.025)
    assert (a & b).float().mean() == pytest.approx(0.09, abs=0.015)


def test_the_store_records_who_took_part_but_no_name(tmp_path):
    made = federation(participation=0.5, seed=1)
    state = torch.get_rng_state()
    played = made.fit(4)
    assert torch.equal(torch.get_rng_state(), state)
    assert [each.clients for each in played] == [["a", "b", "c"], ["b"], ["a"], []]
    assert made.rounds() == played
    assert made.model.trained_on == []

    made.clients = {"St Mary's": loaders("d")["d"]}
    assert made.rounds()[1].clients[0].startswith("#")
    made.fit(2)
    assert not any(b"Mary" in content for content in folder_content(tmp_path).values())
    assert [path.name for path in tmp_path.iterdir()] == ["store"]


class Faulty(Net):
    """Fails on the rows of client b."""

    def __init__(self, fault):
        super().__init__(schedule=False)
        self.fault = fault

    def on_train_end(self):
        if self.trained_on[0][0] in OWN_ROWS["b"]:
            self.fault(self.net[0])


def disconnect(layer):
    raise ConnectionError("it went away")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (disconnect, "dropped out"),
        (lambda layer: layer.bias.data.fill_(math.nan), "not finite"),
        (lambda layer: setattr(layer, "bias", nn.Parameter(torch.zeros(1))), "wrong shapes"),
    ],
)
def test_a_failing_client_is_named_and_leaves_no_mark(fault, cause):
    made = federation("ab", model=Faulty(fault))
    with pytest.warns(UnlearnWarning, match=f"Round 1 leaves out client 'b': {cause}"):
        made.fit(1)
    assert made.rounds() == [Round(1, ["a"], {"b": cause})]
    assert weights_hash(made.model) == weights_hash(fitted("a", "other", rounds=1).model)
    assert verdicts("a", "b") == ["trained", "clean"]


def test_a_round_in_which_all_fail_is_not_recorded():
    made = fitted("ab", rounds=1)
    before = weights_hash(made.model)
    made.clients = loaders("ab", forbidden="ab")
    with pytest.raises(UnlearnError, match=r"No client gave a usable update in round 2.*was read"):
        made.fit(1)
    assert len(made.rounds()) == 1
    assert weights_hash(made.model) == weights_hash(load("store", Net())) == before


def test_averaging_keeps_what_no_client_moved_and_refuses_an_overflow():
    model = {"fixed": torch.tensor([0.1, -math.inf]), "count": torch.tensor(3), "extra": "text"}
    average = Average(model)
    for count, rows in ((4, 1), (9, 2)):
        average.add(checked(model | {"count": torch.tensor(count), "extra": "own"}, model), rows)
    assert weights_hash(average.result()) == weights_hash(model | {"count": torch.tensor(7)})
    with pytest.raises(Dropout, match="NaN or infinity"):
        checked({"w": torch.tensor([1e6])}, {"w": torch.zeros(1, dtype=torch.float16)})


def interrupt_at(number):
    def on_round(played, model):
        if played.number == number:
            raise KeyboardInterrupt

    return on_round


def test_an_interrupted_fit_goes_on_from_its_last_round():
    with pytest.raises(KeyboardInterrupt):
        federation("ab").fit(3, on_round=interrupt_at(2))
    with pytest.raises(UnlearnError, match="interrupted fit of 'model' has another architecture"):
        federation("ab", model=Plain()).fit(3)
    again = federation("ab", model=Net(seed=7, schedule=False))
    assert [each.number for each in again.fit(3)] == [3]
    assert weights_hash(again.model) == weights_hash(fitted("ab", "other", rounds=3).model)


def test_an_interrupted_request_publishes_nothing_and_blocks_training():
    made = fitted("ab")
    before = weights_hash(made.model)
    with pytest.raises(KeyboardInterrupt):
        made.unlearn("a", on_round=interrupt_at(1))
    assert Store("store").requests()[0].status == "pending"
    with pytest.warns(UnlearnWarning, match="still holds"):
        assert weights_hash(made.model) == weights_hash(load("store", Net())) == before
    with pytest.raises(UnlearnError, match="still holds 16 erased samples"):
        made.fit(1)
    assert made.unlearn("a").weights_after == weights_hash(fitted("b", "other").model)
    assert [request.status for request in Store("store").requests()] == ["done"]


def test_a_fit_goes_on_from_a_request_that_was_served_meanwhile():
    def serve(played, model):
        if played.number == 1:
            federation("b").unlearn("a")

    made = federation("ab")
    with pytest.warns(UnlearnWarning, match="Leaving 1 erased client out of the fit: 'a'"):
        made.fit(2, on_round=serve)
    assert weights_hash(made.model) == weights_hash(fitted("b", "other").model)


def test_a_slurm_checkpoint_that_lies_about_is_not_resumed(monkeypatch, tmp_path):
    expected = weights_hash(fitted("b", "other", rounds=1).model)
    (tmp_path / "hpc_ckpt_1.ckpt").write_text("of another job")
    monkeypatch.setenv("SLURM_NTASKS", "1")
    monkeypatch.setenv("SLURM_JOB_NAME", "job")
    assert weights_hash(fitted("b", rounds=1).model) == expected


def test_the_modules_warning_is_shown_once():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always")
        fitted("b", model=Faulty(lambda _: warnings.warn("mine", stacklevel=1)))
    assert [str(each.message) for each in shown].count("mine") == 1


@pytest.mark.filterwarnings("ignore:Total length of")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clients": [loader()]}, "clients is a list"),
        ({"clients": {"a": Rows()}}, "Wrap its dataset in a DataLoader"),
        ({"clients": {"a": iter([])}}, "read in every round"),
        ({"clients": {7: loader(), "7": loader()}}, "have one name"),
        ({"clients": {}}, "No client can train"),
        ({"clients": {"a": loader(batch_size=99, drop_last=True)}}, "yields no batch"),
        ({"model": nn.Linear(6, 3)}, "Pass a LightningModule"),
        ({"participation": 1.5}, "participation=1.5"),
        ({"local_epochs": 0}, "local_epochs=0"),
        ({"trainer_options": {"max_epochs": 3}}, "the federation decides"),
        ({"trainer_options": {"presicion": 16}}, "presicion"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(UnlearnError, match=message):
        Federation(**{"model": Plain(), "clients": loaders("b")} | arguments).fit(1)
