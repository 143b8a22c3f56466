"""One model made from the members, which each request makes again."""

import pytest
import torch

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, load, verify, weights_hash
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn.methods import FineTune
from tests.models import Net, Rows, loader, seeded
from tests.sisa.fresh import sharded
from tests.sisa.test_fitted_module import TwoParts


def single(store="store", make=Net):
    return load(store, make(), single=True)


@pytest.mark.parametrize(("way", "make"), [("average", Net), ("distil", Net), ("distil", TwoParts)])
def test_a_request_makes_the_twins_single_model_and_counts_it(way, make):
    options = {"single": way, "distil_epochs": 2}
    own = sharded(**options)
    own.fit(seeded(make), loader(rows := Rows(augment=True)))
    store, old = Store("store"), single(make=make)
    file = store.journal.objects.path(store.lineage.require("model").files["single"])
    sharded(store="bare").fit(seeded(make), loader(Rows(augment=True)))
    members_only = sharded(store="bare").unlearn(
        [5], model=seeded(make), train_dataloaders=loader(rows), dry_run=True
    )

    rows.forbidden = {5}
    planned, result = own.unlearn([5], dry_run=True), own.unlearn([5])
    remaining = loader(Rows(without=[5], augment=True))
    sharded(store="twin", **options).fit(twin := seeded(make), remaining)
    made = weights_hash(single(make=make))
    assert made == weights_hash(single("twin", make)) != weights_hash(old)
    assert result.weights_after == weights_hash(twin)
    visits = 2 * 59 * (way == "distil")
    assert result.details["single"] == {"way": way, "weights": made, "visits": visits}
    assert planned.samples_retrained == result.samples_retrained
    assert result.samples_retrained == members_only.samples_retrained + visits
    assert not file.exists()
    with pytest.raises(UnlearnError, match="exposed to 1 erased sample"):
        sharded(name="next").fit(old, remaining)
    given = {"trainer": sharded(), "model": seeded(make), "train_dataloaders": remaining}
    assert verify(result.receipt, **given, require=["replay", "weights"]).ok


def test_a_replay_finds_a_single_model_that_was_not_made_again():
    own = sharded(single="average", slices=1)
    own.fit(seeded(), loader())
    old = to_bytes(single().state_dict())
    result, store = own.unlearn([5]), Store("store")
    store.recording.add_file(store.lineage.require("model"), old, "single")
    given = {"trainer": sharded(slices=1), "model": seeded()}
    check = verify(result.receipt, **given, train_dataloaders=loader(Rows(without=[5])))["replay"]
    assert check.status == "failed" and "The single model" in check.detail


def test_distilling_brings_the_average_closer_to_the_ensemble():
    x, gaps = next(iter(loader(batch_size=60)))[0], []
    for way in ("average", "distil"):
        options = {"single": way, "distil_epochs": 8, "distil_lr": 0.01, "slices": 1}
        sharded(store=way, **options).fit(model := seeded(TwoParts), loader())
        gaps.append((single(way, TwoParts).logits(x) - model.logits(x)).square().mean())
    assert gaps[1] < gaps[0]
    members = load("average", TwoParts()).members
    expected = (members[0].head.weight + members[1].head.weight) / 2
    assert torch.equal(single("average", TwoParts).head.weight, expected)


@pytest.mark.parametrize("way", ["average", "distil"])
def test_it_does_not_outlive_an_approximate_request(way):
    own = sharded(single=way, slices=1)
    own.fit(seeded(), loader())
    before = weights_hash(single())
    if way == "average":
        own.unlearn([5], method=FineTune(goal=None, max_steps=1))
        assert weights_hash(single()) != before
        return
    with pytest.warns(UnlearnWarning, match="distilled model of 'model' is deleted"):
        own.unlearn([5], method=FineTune(goal=None, max_steps=1))
    with pytest.raises(UnlearnError, match="Serve that request exactly"):
        single()
    assert own.unlearn([5]).details["single"]["weights"] == weights_hash(single())


def test_bad_input():
    with pytest.raises(UnlearnError, match="single='mean' is not an option"):
        sharded(single="mean")

    class OwnLoss(TwoParts):
        def training_step(self, batch, index):
            return self.logits(batch[0]).square().mean()

    with pytest.raises(UnlearnError, match="no output of the module to imitate"):
        sharded(single="distil").fit(OwnLoss(), loader())
    assert Store("store").models() == []
    sharded(slices=1).fit(seeded(), loader())
    with pytest.raises(UnlearnError, match="Pass single= to SISACallback"):
        single()
