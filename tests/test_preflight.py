"""Requests and fits that must be refused, or must say what they could not check."""

import os

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Subset, WeightedRandomSampler

from lightning_unlearn import LineageCallback, SISACallback, Store, UnlearnError, UnlearnWarning
from lightning_unlearn.methods import Retrain
from tests.callbacks.test_lineage import Stream
from tests.models import Net, Rows, folder_content, loader, seeded, trainer
from tests.sisa.fresh import fresh_hash, sharded


def tracked(*callbacks, flags=None, **options):
    return trainer(LineageCallback("store", **options), *callbacks, **flags or {})


def refusal(tmp_path, used, *ids, **arguments):
    before = folder_content(tmp_path)
    with pytest.raises(UnlearnError) as caught:
        used.unlearn(*ids, **arguments)
    assert folder_content(tmp_path) == before
    return str(caught.value)


def test_all_that_sisa_cannot_honour_is_reported_together():
    weighted = loader(sampler=WeightedRandomSampler([1] * 59, 60))
    with pytest.raises(UnlearnError, match="3 problems") as caught:
        sharded(slices=3, flags={"limit_train_batches": 2}).fit(seeded(), weighted)
    for cause in ("slices=3 with max_epochs=2", "WeightedRandomSampler", "limit_train_batches=2"):
        assert cause in str(caught.value)
    with pytest.raises(UnlearnError, match="the iterable Stream, whose batches come ready-made"):
        sharded(ids=2).fit(seeded(schedule=False), DataLoader(Stream(), None))
    assert Store("store").records.sequence == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shards": 0}, "shards=0"),
        ({"shards": 2, "slices": 1.5}, "slices=1.5"),
        ({"shards": 2, "erasure_risk": [2] * 60}, "erasure_risk is 2"),
        (
            {"shards": 2, "erasure_risk": [0, 1] * 30, "subjects": ["p"] * 60},
            "both 0.0 and 1 for the subject 'p'",
        ),
    ],
)
def test_bad_sharding(options, cause):
    with pytest.raises(UnlearnError, match=cause):
        trainer(SISACallback("store", **options)).fit(seeded(), loader())


def test_bad_requests_change_nothing(tmp_path):
    used = tracked()
    assert "There is no store" in refusal(tmp_path, used, [1])
    used.fit(seeded(), loader())
    for ids, arguments, cause in [
        ([1, 600], {}, "Unknown ids '600'"),
        ([1.0], {}, "the float 1.0"),
        ([], {}, "names nothing"),
        (range(60), {}, "nothing to train on"),
        ([1], {"method": "sisa"}, "not trained in shards"),
        ([1], {"method": "magic"}, "method='magic' is unknown"),
        ([1], {"model": nn.Linear(2, 2)}, "model= is a Linear"),
        ([1], {"unknown": "skip"}, "unknown='skip'"),
    ]:
        assert cause in refusal(tmp_path, used, ids, **arguments)
    assert "No model was given" in refusal(tmp_path, tracked(), [1])
    assert "no training data" in refusal(tmp_path, tracked(), [1], model=Net())
    assert "no model named 'b'" in refusal(tmp_path, tracked(name="b"), [1], model=Net())


@pytest.mark.parametrize("make", [tracked, sharded])
def test_other_settings_and_other_rows_are_reported_together(tmp_path, make):
    make(ids="ids").fit(seeded(), loader())
    other = make(ids="ids", flags={"max_epochs": 3, "precision": "bf16-mixed"})
    data = loader(Rows(range(10, 61)), batch_size=9)
    message = refusal(tmp_path, other, [5], model=Net(), train_dataloaders=data)
    for cause in (
        "max_epochs is 3 but was 2",
        "precision is 'bf16-mixed'",
        "batch_size is 9 but was 8",
        "9 of the 59 rows of the recorded fit are missing",
    ):
        assert cause in message


def test_other_sharding_is_refused(tmp_path):
    sharded().fit(seeded(), loader())
    message = refusal(tmp_path, sharded(shards=3), [5], model=Net(), train_dataloaders=loader())
    assert "shards is 3 but was 2" in message


@pytest.mark.parametrize(
    ("rows", "cause"),
    [(Rows(without=[5]), "59 rows and positional ids"), (Rows(range(59, -1, -1)), "spot check")],
)
def test_positional_ids_that_moved(tmp_path, rows, cause):
    used = tracked()
    used.fit(seeded(), loader(Rows(augment=False)))
    assert cause in refusal(tmp_path, used, [5], train_dataloaders=loader(rows))
    used.unlearn([5])
    with pytest.raises(UnlearnError, match="Erased rows could come back"):
        tracked().fit(seeded(), loader(rows))


class Unrepeatable(Rows):
    def __getitem__(self, index):
        x, y, number = super().__getitem__(index)
        return x + int.from_bytes(os.urandom(3)) * 1e-8, y, number


def test_rows_that_cannot_be_read_reproducibly_are_called_unchecked():
    used = tracked()
    used.fit(seeded(), loader(Unrepeatable()))
    assert any("rows are unchecked" in note for note in used.unlearn([5]).notes)


def test_an_erased_sample_that_steered_every_shard():
    def data(**options):
        rows = Rows(**options)
        return loader(Subset(rows, range(45))), DataLoader(Subset(rows, range(45, len(rows))), 5)

    used = sharded(EarlyStopping("val_loss"))
    used.fit(seeded(), *data())
    assert [exposure.verdict for exposure in Store("store").trace([50])] == ["validated"]
    result = used.unlearn([50])
    assert (result.method, result.shards) == ("sisa", [0, 1])
    assert result.weights_after == fresh_hash(
        None, EarlyStopping("val_loss"), data=data(without=[50])
    )


def test_validation_without_ids_is_called_unchecked():
    used = tracked()
    used.fit(seeded(), loader(), DataLoader(Rows(range(9)), 9))
    assert any("Validation was not checked" in note for note in used.unlearn([5]).notes)


class Normalises(Net):
    def __init__(self, rows):
        super().__init__()
        self.register_buffer(
            "mean", torch.stack([row[0] for row in Subset(rows, range(len(rows)))]).mean(0)
        )

    def forward(self, x):
        return self.net(x - self.mean)


def test_a_start_that_depends_on_the_data(tmp_path):
    sharded().fit(seeded(Normalises, rows=Rows()), loader())
    rows = Rows(without=[5])
    unseeded = Normalises(rows)
    torch.nn.init.normal_(unseeded.net[0].weight)
    arguments = {"model": unseeded, "train_dataloaders": loader(rows)}
    assert "starting state differs" in refusal(tmp_path, sharded(), [5], **arguments)
    arguments["model"] = Normalises(rows)
    result = sharded().unlearn([5], method=Retrain(start="given"), **arguments)
    fresh = fresh_hash(None, make=lambda: Normalises(rows), data=[loader(rows)])
    assert (result.weights_after, result.isolation) == (fresh, "checked")


def test_other_threads_only_warn():
    used = tracked()
    used.fit(seeded(), loader())
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        with pytest.warns(UnlearnWarning, match="bits may not reproduce.*threads"):
            assert used.unlearn([5]).status == "done"
    finally:
        torch.set_num_threads(threads)


def test_a_model_recorded_without_subjects_is_never_called_clean(tmp_path):
    blind = tracked(name="blind", ids="ids")
    blind.fit(seeded(), loader())
    named = tracked(ids="ids", subjects=[f"p{number % 5}" for number in range(20)])
    named.fit(seeded(seed=1), loader(Rows(range(100, 120))))
    assert named.unlearn(subjects="p1").outstanding == ["blind"]
    assert {e.model: e.verdict for e in Store("store").trace(subjects="p1")} == {
        "blind": "unknown",
        "model": "clean",
    }
    assert "recorded without subjects" in refusal(tmp_path, blind, subjects="p1")
