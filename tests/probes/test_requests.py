"""What holds for every probe: the twin's bits, no data, and nothing left in the store."""

import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import WeightedRandomSampler

from lightning_unlearn import (
    Recipe,
    Setup,
    Store,
    UnlearnError,
    UnlearnWarning,
    load,
    verify,
    weights_hash,
)
from lightning_unlearn.audit import retrain_references
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store.feature_files import feature_roles
from tests.audit import independent
from tests.models import Net, Rows, folder_content, loader
from tests.probes.set_ups import (
    GONE,
    Encoder,
    features_of,
    fitted,
    in_store,
    recording,
    ridge,
    trained,
    twin,
    wide,
)
from tests.processes.ranks import FORKED, all_succeed, python

every_probe = pytest.mark.parametrize("build", [ridge, wide, trained])
both_heads = pytest.mark.parametrize("build", [wide, trained])


@every_probe
def test_a_request_needs_no_data_and_no_encoder_pass(build):
    Encoder.rows = 0
    own, model = fitted(build, rows := Rows())
    assert Encoder.rows == 60
    rows.forbidden = set(rows.ids)
    before = folder_content(Path("store"))
    planned = own.unlearn(GONE[:2], dry_run=True)
    assert folder_content(Path("store")) == before
    first = own.unlearn(GONE[:2])
    assert first.model is model
    assert planned.samples_retrained == first.samples_retrained == (116 if build is trained else 2)
    result = recording().unlearn(GONE[2:], model=build())
    assert Encoder.rows == 60
    assert (result.status, result.guarantee, result.isolation) == ("done", "exact", "assumed")
    assert weights_hash(result.model) == result.weights_after == twin(build)
    assert weights_hash(load("store", build())) == result.weights_after
    assert [e.verdict for e in Store("store").trace([3, 4])] == ["clean", "trained"]
    assert recording().unlearn(GONE[2:], model=build()).status == "nothing_to_do"
    [served] = read_receipt(result.receipt)["models"]
    assert served["details"]["encoder"] == weights_hash(Encoder())


@both_heads
@settings(max_examples=3)
@given(steps=st.lists(st.tuples(st.booleans(), st.integers(1, 9)), min_size=2, max_size=4))
def test_any_additions_and_deletions_give_the_twins_bits(build, steps):
    shutil.rmtree("store", ignore_errors=True)
    ids, unused = list(range(40)), iter(range(100, 200))
    fitted(build, Rows(ids))
    for adds, count in steps:
        if adds:
            ids += [next(unused) for _ in range(count)]
            Encoder.rows = 0
            fitted(build, Rows(ids))
            assert Encoder.rows == count + 8
        else:
            gone, ids = ids[::3][:count], [n for n in ids if n not in ids[::3][:count]]
            recording().unlearn(gone, model=build())
    assert weights_hash(load("store", build())) == twin(build, Rows(ids))


@pytest.mark.slow
def test_a_new_process_with_more_threads_gives_the_twins_bits():
    fitted(wide, store="wide"), fitted(trained, store="trained")
    script = (
        "import torch; from tests.probes.set_ups import *;"
        "recording(store='trained').unlearn(GONE, model=trained());"
        "torch.set_num_threads(3); recording(store='wide').unlearn(GONE, model=wide())"
    )
    assert all_succeed(python("-c", script))
    for build in (wide, trained):
        assert weights_hash(load(build.__name__, build())) == twin(build)


@every_probe
def test_no_byte_of_an_erased_row_stays_in_any_fit(build):
    earlier = fitted(build, Rows(range(50)))[1]
    own, model = fitted(build)
    heads = [max(m.head.state_dict().values(), key=torch.numel).clone() for m in (earlier, model)]
    sums = [m.files["sums"] for m in Store("store").models() if "sums" in m.files]
    assert all(map(in_store, [*heads, *map(features_of, GONE)]))
    result = own.unlearn(GONE)
    assert not any(map(in_store, [*heads, *map(features_of, GONE)]))
    assert in_store(features_of(4))
    assert not any(Store("store").journal.objects.path(digest).exists() for digest in sums)
    assert result.outstanding == ["model@1"]
    rebuilt = recording(naming={"name": "model@1"}).unlearn(GONE, model=build())
    assert rebuilt.weights_after == twin(build, Rows(range(50), without=GONE))


@both_heads
def test_another_model_keeps_a_row_until_its_own_request(build):
    for name in ("one", "other"):
        fitted(build, naming={"name": name})
    for name, is_left in (("one", True), ("other", False)):
        result = recording(naming={"name": name}).unlearn(GONE, model=build())
        assert (result.weights_after, in_store(features_of(3))) == (twin(build), is_left)


@both_heads
def test_a_killed_fit_resumes_and_its_features_can_be_erased(build):
    ids = range(300)

    class Killed(Rows):
        def __getitem__(self, index):
            if Encoder.rows > 200:
                raise MemoryError
            return super().__getitem__(index)

    Encoder.rows = 0
    with pytest.raises(MemoryError):
        fitted(build, Killed(ids))
    stored = next(number for number in ids if in_store(features_of(number)))
    recording().unlearn(stored, model=build())
    assert not in_store(features_of(stored))
    Encoder.rows = 0
    with pytest.warns(UnlearnWarning, match="Leaving 1 erased row"):
        model = fitted(build, Rows(ids))[1]
    assert Encoder.rows == 300 - 192 + 8
    assert weights_hash(model) == twin(build, Rows(ids, without=[stored]))
    assert [m.label for m in Store("store").models()] == ["model"]


@every_probe
def test_the_receipt_replays_and_other_data_fails(build):
    def replay(rows):
        given = {"model": build(), "train_dataloaders": loader(rows)}
        return verify(result.receipt, trainer=recording(), waive=["rows"], **given)

    class Edited(Rows):
        def __getitem__(self, index):
            x, y, number = super().__getitem__(index)
            return x + (number == 7), y, number

    result = fitted(build)[0].unlearn(GONE)
    honest = replay(Rows(without=GONE))
    assert honest.ok, honest
    assert {honest[n].status for n in ("replay", "commitment", "weights", "start")} == {"passed"}
    assert independent.failures(result.receipt, Path("store")) == []
    assert replay(Edited(without=GONE))["replay"].status == "failed"


class Centred(Rows):
    def __getitem__(self, index):
        x, y, number = super().__getitem__(index)
        return x - sum(self.ids) / len(self.ids) / 50, y, number


@both_heads
@pytest.mark.parametrize("rows", [Rows, Centred])
def test_a_set_up_built_anew_is_checked_and_gives_the_twin(build, rows):
    fitted(build, rows())
    Encoder.rows = 0
    result = recording().unlearn(GONE, model=build(), train_dataloaders=loader(rows(without=GONE)))
    assert (result.isolation, result.compared["rows"]) == ("checked", 56)
    assert Encoder.rows == (8 if rows is Rows else 56)
    assert result.weights_after == twin(build, rows(without=GONE))
    assert verify(result).ok


@both_heads
def test_data_that_still_holds_the_rows_is_only_assumed(build):
    fitted(build)
    result = recording().unlearn(GONE, model=build(), train_dataloaders=loader())
    assert (result.isolation, result.weights_after) == ("assumed", twin(build))


def test_ids_that_no_longer_line_up_are_refused():
    fitted(wide)
    kept = Rows(without=GONE).ids
    with pytest.raises(UnlearnError, match="recorded under other ids"):
        recording(naming={"ids": kept}).unlearn(
            GONE, model=wide(), train_dataloaders=loader(Rows(range(56)))
        )


@both_heads
@pytest.mark.parametrize("rows", [Rows, Centred])
def test_a_recipe(build, rows):
    def script(run):
        data = rows([n for n, kept in enumerate(run.keeps(range(60))) if kept])
        return Setup(recording(store=run.store), build(), loader(data))

    recipe = Recipe(script, "store")
    assert recipe.check().ok == (rows is Rows)
    recipe.fit()
    result = recipe.unlearn(GONE)
    assert (result.isolation, result.weights_after) == ("checked", twin(build, rows(without=GONE)))
    assert recipe.verify(result)["replay"].status == "passed"


@both_heads
def test_a_queued_request_is_served(build):
    own = fitted(build)[0]
    Store("store").record(GONE)
    assert own.unlearn(GONE).weights_after == twin(build)
    assert [request.status for request in Store("store").requests()] == ["done"]


@both_heads
def test_an_encoder_that_saw_the_rows_is_a_tainted_parent(build):
    def on(net):
        return build(net.net[:3], **({"width": 8} if build is trained else {}))

    base = recording(naming={"name": "base"})
    base.fit(net := Net(), loader())
    own, _ = fitted(lambda: on(load("store", Net(), "base")))
    with pytest.raises(UnlearnError, match="Unlearn that parent first"):
        own.unlearn(GONE)
    base.unlearn(GONE)
    with pytest.raises(UnlearnError, match="all rows must be encoded again"):
        recording().unlearn(GONE, model=on(load("store", Net(), "base")))
    result = own.unlearn(GONE)
    assert result.weights_after == weights_hash(result.model) == twin(lambda: on(net))


@both_heads
def test_a_changed_encoder_is_refused_or_encodes_again(build):
    own, model = fitted(build)
    before = folder_content(Path("store"))
    model.encoder[0].weight[0, 0] += 1
    for changed in (model, build(Encoder(seed=5))):
        with pytest.raises(UnlearnError, match="encoder has changed since the fit"):
            own.unlearn(GONE, model=changed)
    assert folder_content(Path("store")) == before
    result = own.unlearn(GONE, model=build(Encoder(seed=5)), method=Retrain(start="given"))
    assert result.weights_after == twin(lambda: build(Encoder(seed=5)))


def test_features_of_an_encoder_with_other_code_are_not_reused():
    def other():
        encoder = Encoder()
        encoder[2] = nn.Tanh()
        return wide(encoder)

    fitted(wide)
    assert weights_hash(fitted(other)[1]) == twin(other, Rows())


@both_heads
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"x" * 99)])
def test_damaged_features_are_refused_and_can_be_encoded_again(build, damage):
    own, model = fitted(build)
    store, weights = Store("store"), weights_hash(model)
    [record] = store.models()
    damage(store.journal.objects.path(record.files[feature_roles(record)[0]]))
    with pytest.raises(UnlearnError, match="is damaged"):
        own.unlearn(GONE)
    assert weights_hash(model) == weights_hash(load("store", build())) == weights
    mended = own.unlearn(GONE, model=build(), method=Retrain(start="given"))
    assert mended.weights_after == twin(build)


@both_heads
def test_a_whole_class_can_go_but_not_every_row(build):
    own, gone = fitted(build)[0], range(2, 60, 3)
    with pytest.raises(UnlearnError, match="nothing to train on"):
        own.unlearn(range(60))
    assert own.unlearn(gone).weights_after == twin(build, Rows(without=gone))


@both_heads
def test_two_ranks_share_the_encoding_and_give_the_same_bits(build):
    own, model = fitted(build, **FORKED)
    assert weights_hash(model) == twin(build, Rows())
    own.unlearn(GONE)
    assert weights_hash(model) == twin(build)


@both_heads
def test_references_leave_the_model_and_the_store_alone(build):
    own, model = fitted(build)
    before = weights_hash(model), folder_content(Path("store"))
    [reference] = retrain_references(own, GONE, count=1)
    assert (weights_hash(reference) == twin(build)) == (build is wide)
    assert weights_hash(reference) != before[0]
    assert (weights_hash(model), folder_content(Path("store"))) == before


@every_probe
def test_it_exports_and_loads_without_the_store(build):
    model, x = fitted(build)[1].eval(), torch.randn(5, 6)
    shutil.rmtree("store")
    free = {"inputs": {0: torch.export.Dim("rows", min=2, max=999)}}
    plain = build(nn.Sequential(*Encoder())).eval()
    plain.load_state_dict(model.state_dict())
    exported = torch.export.export(plain, (x[:3],), dynamic_shapes=free)
    assert torch.equal(exported.module()(x), model(x))


class Spoilt(Rows):
    def __getitem__(self, index):
        x, y, number = super().__getitem__(index)
        return x * {7: torch.nan, 9: 1e12}.get(number, 1), y, number


@pytest.mark.parametrize(
    ("build", "rows", "message"),
    [
        (trained, Spoilt(), "Rows '7': The features are NaN"),
        (ridge, Spoilt(without=[7]), "Rows '9': The feature .* out of the range"),
        (lambda: wide(outputs=2), Rows(range(4)), "Rows '2': The class 2 does not fit"),
        (trained, loader(sampler=WeightedRandomSampler([1] * 60, 60)), "each row once"),
        (wide, loader(batch_size=None), "batch_size=None"),
        (trained, loader(Rows(range(5)), drop_last=True), "no batch"),
    ],
)
def test_a_bad_fit_leaves_the_model_in_service(build, rows, message):
    weights = weights_hash(fitted(wide)[1])
    with pytest.raises(UnlearnError, match=message):
        fitted(build, rows)
    assert weights_hash(load("store", wide())) == weights


@both_heads
def test_todays_data_may_be_reordered_have_grown_and_have_lost_a_row(build):
    fitted(build)
    today = loader(Rows(range(70, -1, -1), without=[*GONE, 20]))
    with pytest.warns(UnlearnWarning, match="1 row of the recorded fit vanished"):
        result = recording().unlearn(GONE, model=build(), train_dataloaders=today)
    assert result.weights_after == twin(build, Rows(without=[*GONE, 20]))
    assert not in_store(features_of(20))


def test_a_head_that_was_fitted_twice_is_redone_fit_by_fit():
    def twice(store, without):
        model = fitted(trained, Rows(range(50), without=without), store)[1]
        return fitted(lambda: model, Rows(without=without), store)

    own, _ = twice("store", ())
    with pytest.raises(UnlearnError, match="name='model@1'"):
        own.unlearn(GONE)
    recording(naming={"name": "model@1"}).unlearn(GONE, model=trained())
    assert own.unlearn(GONE).weights_after == weights_hash(twice("twin", GONE)[1])
