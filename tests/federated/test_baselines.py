"""The methods that FedMemPrune's paper compares with, each against its formula."""

import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from lightning_unlearn import Store, UnlearnError, weights_hash
from lightning_unlearn.federated import FedAU, FedOSD, FedRecovery, NoT, RapidRetrain
from lightning_unlearn.federated.orthogonal_descent import orthogonal_to, unlearning_loss
from tests.federated.federations import federation, fitted, loaders, statuses
from tests.models import Net, Rows, folder_content, loader


def flat(model):
    return parameters_to_vector(model.parameters()).detach().clone()


def everything(ids):
    [batch] = loader(Rows(ids), batch_size=len(ids), shuffle=False)
    return batch


class Plain(Net):
    """With no chance and no statistics in its steps."""

    def __init__(self):
        super().__init__(schedule=False)
        self.net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))


class Regressor(Plain):
    def forward(self, x):
        return self.net(x).sum(1)

    def loss(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()


def test_not_negates_one_tensor_and_twice_restores_it():
    made = fitted(rounds=1)
    before = {name: value.clone() for name, value in made.model.state_dict().items()}
    after = made.unlearn("a", NoT(rounds=0)).model.state_dict()
    assert [name for name in before if not before[name].equal(after[name])] == ["net.0.weight"]
    assert made.unlearn("b", NoT(rounds=0, layer="net.0")).weights_after == weights_hash(before)


def test_fedrecovery_after_one_round_is_fedavg_of_the_others():
    made = fitted(rounds=1, keep_updates=True)
    del made.clients["a"]
    result = made.unlearn("a", FedRecovery(noise=0))
    torch.testing.assert_close(flat(result.model), flat(fitted("bc", "other", rounds=1).model))
    assert result.samples_retrained == 0
    statuses(result, subjects=["a"])


def test_fedrecovery_weighs_each_round_by_its_squared_length():
    def one_round(names, model, number):
        """What these clients make of the weights. Their steps do not depend on the round."""
        twin = Plain()
        twin.load_state_dict(model.state_dict())
        clients = {name: whole[name] for name in names}
        return flat(fitted(clients, f"{names}{number}", rounds=1, model=twin).model)

    whole = {"a": loader(Rows(range(8))), "b": loader(Rows(range(8, 24)), batch_size=16)}
    made, weights, residuals = federation(whole, model=Plain(), keep_updates=True), [], []
    for number in range(2):
        start, without = flat(made.model), one_round("b", made.model, number)
        made.fit(1)
        weights.append((flat(made.model) - start).square().sum())
        residuals.append(flat(made.model) - without)
    expected = flat(made.model) - sum(map(torch.mul, weights, residuals)) / sum(weights)
    noise = flat(made.unlearn("a", FedRecovery(noise=1e-4)).model) - expected
    assert float(noise.std()) == pytest.approx(1e-4, rel=0.3)


def test_kept_updates_go_with_their_client_and_are_rebuilt_by_a_retrain():
    def sums(store="store"):
        files = Store(store).lineage.require("model").files
        return sorted(file for role, file in files.items() if role.startswith("sums"))

    made = fitted(rounds=1, keep_updates=True)
    before = sums()
    made.unlearn("a", "fedrecovery")
    [gone] = set(before) - set(sums())
    assert not list(Path("store").rglob(f"{gone}*"))
    made.unlearn("a")
    fitted("bc", "twin", rounds=1, keep_updates=True)
    assert sums() == sums("twin") and len(sums()) == 3


def test_a_rapid_step_is_the_gradient_over_the_fisher_diagonal():
    batch, reference = everything(range(8)), Plain()
    clients = {"a": loaders("a")["a"], "b": loader(Rows(range(8)))}
    made = fitted(clients, rounds=1, model=Plain())
    made.clients["a"] = loaders("a", forbidden="a")["a"]
    result = made.unlearn("a", RapidRetrain(rounds=1, lr=0.1, damping=0.2, betas=(0, 0)))
    losses = (reference.loss([part[row : row + 1] for part in batch]) for row in range(8))
    weights = list(reference.parameters())
    rows = torch.stack([parameters_to_vector(torch.autograd.grad(x, weights)) for x in losses])
    expected = flat(reference) - 0.1 * rows.mean(0) / (rows.square().mean(0) + 0.2)
    torch.testing.assert_close(flat(result.model), expected)


def test_no_bit_of_a_rapid_retrain_follows_from_the_leaving_clients_rows():
    other = loaders("ab") | {"a": loader(Rows(range(40, 50)))}
    one, two = (
        fitted(clients, store, rounds=1).unlearn("a", RapidRetrain(rounds=1))
        for clients, store in (("ab", "one"), (other, "two"))
    )
    assert one.weights_before != two.weights_before and one.weights_after == two.weights_after
    assert one.model.net[1].running_mean.any()


def test_fedau_mixes_the_logits_of_two_heads_and_leaves_the_encoder():
    batch, logits = everything(range(16)), {}
    for alpha in (1.0, 0.25):
        made = fitted("ab", f"store-{alpha}", rounds=1)
        encoder, logits[0] = weights_hash(made.model.net[:4]), made.model.eval()(batch[0])
        result = made.unlearn("a", FedAU(rounds=0, alpha=alpha, lr=0.5))
        assert weights_hash(result.model.net[:4]) == encoder
        logits[alpha] = result.model(batch[0])
    torch.testing.assert_close(logits[0.25], 0.75 * logits[0] + 0.25 * logits[1.0])
    before, after = (nn.functional.cross_entropy(logits[alpha], batch[1]) for alpha in (0, 1.0))
    assert after > before + 0.1


@pytest.mark.parametrize("seed", range(3))
def test_fedosds_direction_is_orthogonal_at_full_length_and_its_loss_is_bounded(seed):
    vectors = torch.randn(4, 20, generator=torch.Generator().manual_seed(seed))
    own, *others = ({"first": row[:5], "second": row[5:]} for row in vectors)
    direction = torch.cat([*orthogonal_to(own, [*others, others[0]]).values()])
    torch.testing.assert_close(vectors[1:] @ direction, torch.zeros(3), atol=1e-4, rtol=0)
    torch.testing.assert_close(direction.norm(), vectors[0].norm())
    assert not orthogonal_to(others[1], others)["first"].any()
    labels = vectors.argmax(1)
    assert float(unlearning_loss(1e4 * vectors, labels)) == pytest.approx(math.log(2))
    assert float(unlearning_loss(-1e4 * vectors, labels)) == 0


def test_fedosd_raises_the_clients_loss_and_never_recovers_towards_the_old_weights():
    made, models, batch = fitted(model=Plain()), [], everything(range(16))
    old, loss = flat(made.model), made.model.loss(batch)
    method = FedOSD(unlearning_rounds=2, rounds=3, lr=1.0)
    statuses(made.unlearn("a", method, on_round=lambda _, model: models.append(model)))
    assert models[1].loss(batch) > loss
    distances = [float(flat(model).dist(old)) for model in models[1:]]
    assert distances == sorted(distances) and len(distances) == 4


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("fedau", "FedAU does not work on client 'a'.*needs a classifier.*Use 'retrain'"),
        ("fedosd", "FedOSD does not work on client 'a'.*needs a classifier"),
        ("fedrecovery", "keep_updates=True"),
        (NoT(layer="net.1"), "Name one of 'net.0', 'net.2'"),
    ],
    ids=str,
)
def test_a_method_that_does_not_fit_is_refused_before_it_is_recorded(method, message):
    made = fitted("ab", rounds=1, model=Regressor())
    files = folder_content(Path("store"))
    with pytest.raises(UnlearnError, match=message):
        made.unlearn("a", method)
    assert folder_content(Path("store")) == files
