"""What is particular to each head."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from lightning_unlearn import SISACallback, Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.probes import TrainedProbe, feature_table, ridge_fit
from lightning_unlearn.probes.learner import RidgeProbeLearner
from tests.models import Rows, loader, trainer
from tests.probes.set_ups import (
    GONE,
    Encoder,
    Head,
    features_of,
    fitted,
    in_store,
    recording,
    ridge,
    trained,
    twin,
    wide,
)

X, Y, _ = next(iter(DataLoader(Rows(), 60)))
KEPT = [number for number in range(60) if number not in GONE]
BY_PLACE = {"naming": {"ids": None}}


@pytest.mark.parametrize("features", [None, 40])
@pytest.mark.parametrize("targets", [Y, (X[:, :3] > 0).long(), X[:, :3] ** 2 * 50])
def test_ridge_agrees_with_scikit_learn(features, targets):
    rows = TensorDataset(X, targets)
    own, model = fitted(lambda: ridge(features=features), rows, **BY_PLACE)
    own.unlearn(GONE)
    design = (model.layer(model.encode(X)) if features else model.encode(X)).double()
    values = np.eye(3)[Y] if targets is Y else targets.double().numpy()
    expected = Ridge(alpha=0.5).fit(design[KEPT], values[KEPT]).predict(design)
    tolerance = (1e-3 if features else 1e-6) * values.max()
    np.testing.assert_allclose(model(X), expected, atol=tolerance)


def test_a_request_touches_only_the_files_and_runs_of_its_rows(monkeypatch):
    monkeypatch.setattr(ridge_fit, "_CHUNKS_A_RUN", 1)
    torch.manual_seed(0)
    x, y = torch.randn(4200, 6), torch.randint(3, (4200,))

    def fit(store, rows):
        data = DataLoader(TensorDataset(x[rows], y[rows]), 256)
        return fitted(lambda: ridge(nn.Identity()), data, store, naming={"ids": range(4200)[rows]})

    own, model = fit("store", slice(None))
    before = Store("store").lineage.require("model")
    result = own.unlearn(0)
    after = Store("store").lineage.require("model")
    changed = [role for role in after.files if after.files[role] != before.files[role]]
    assert sorted(role.partition("/")[0] for role in changed) == ["features", "sums", "weights"]
    assert (len(after.runs), len({*after.runs} - {*before.runs})) == (3, 1)
    assert weights_hash(model) == weights_hash(fit("twin", slice(1, None))[1])
    assert verify(result, trainer=own)["replay"].status == "passed"


def test_a_head_reads_mapped_files_as_it_reads_memory(monkeypatch):
    def fit(store):
        torch.manual_seed(0)
        data = loader(TensorDataset(torch.randn(2100, 12), torch.arange(2100) % 3), batch_size=256)
        return weights_hash(fitted(lambda: trained(nn.Identity()), data, store, **BY_PLACE)[1])

    in_memory = fit("one")
    monkeypatch.setattr(feature_table, "_MOST_IN_MEMORY", 0)
    assert fit("other") == in_memory


def test_the_head_trains_as_it_would_on_the_features_themselves():
    own, model = fitted(trained, loader(shuffle=False), accumulate_grad_batches=2)
    own.unlearn(GONE)
    head, features = trained().head, torch.cat([*map(features_of, KEPT)]).detach()
    data = DataLoader(TensorDataset(features, Y[KEPT]), 8, generator=torch.Generator())
    torch.manual_seed(1)
    trainer(accumulate_grad_batches=2).fit(head, data)
    assert weights_hash(model.head) == weights_hash(head)


@pytest.mark.parametrize("val_ids", ["ids", None])
def test_early_stopping_checkpoints_and_logs(val_ids):
    gone = [*GONE, 101] if val_ids else GONE

    def build(store):
        steering = (
            EarlyStopping("val_loss", patience=1),
            ModelCheckpoint(f"{store}-best", monitor="val_loss"),
        )
        logger, naming = CSVLogger(f"{store}-logs"), {"val_ids": val_ids}
        return recording(*steering, store=store, naming=naming, max_epochs=30, logger=logger)

    def fit(store, without):
        own, val = build(store), loader(Rows(range(100, 120), without=without), shuffle=False)
        own.fit(model := trained(), loader(Rows(without=without)), val)
        return own, model

    own, _ = fit("store", ())
    best = own.checkpoint_callback.best_model_path
    assert "val_loss" in own.callback_metrics
    assert "val_loss" in next(Store("store").path.parent.rglob("metrics.csv")).read_text().split()[
        0
    ].split(",")
    assert 0 <= own.test(dataloaders=loader(), ckpt_path="best", verbose=False)[0]["accuracy"] <= 1
    result = build("store").unlearn(gone, model=trained())
    assert result.weights_after == weights_hash(fit("twin", gone)[1])
    assert result.samples_retrained < 30 * 56
    assert [str(path) for path in result.leftovers] == [best]
    assert in_store(features_of(101)) == (val_ids is None)
    assert any("Validation was not checked" in note for note in result.notes) == (val_ids is None)
    with pytest.raises(UnlearnError, match="erased sample"):
        own.test(dataloaders=loader(), ckpt_path=best)


def test_other_settings_are_refused():
    fitted(trained), fitted(wide, store="ridge")
    with pytest.raises(UnlearnError, match="max_epochs is 3 but was 2"):
        recording(max_epochs=3).unlearn(GONE, model=trained())
    with pytest.raises(UnlearnError, match=r"ridge is 2\.0 but was 'auto'"):
        recording(store="ridge").unlearn(GONE, model=wide(ridge=2))
    with pytest.raises(UnlearnError, match="is a TrainedProbe, and model= is a RidgeProbe"):
        recording().unlearn(GONE, model=wide())


def test_a_failed_request_leaves_the_head_and_is_finished_later(monkeypatch):
    own, model = fitted(trained)
    weights = weights_hash(model)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Head, "on_train_end", lambda self: 1 / 0)
        own.unlearn(GONE)
    assert weights_hash(model) == weights_hash(load("store", trained())) == weights
    assert own.unlearn(GONE).weights_after == twin(trained)


def test_a_hook_that_reads_the_data_never_gets_an_erased_row():
    def on(data):
        class Prior(Head):
            def on_train_start(self):
                self.net[3].bias.data += sum(batch[2].sum() for batch in data) / 1000

        return TrainedProbe(Encoder(), Prior())

    data, fewer = loader(shuffle=False), loader(Rows(without=GONE), shuffle=False)
    own, _ = fitted(lambda: on(data), data)
    with pytest.raises(UnlearnError, match="A hook read the data"):
        recording().unlearn(GONE, model=on(data))
    assert own.unlearn(GONE).weights_after == twin(lambda: on(fewer), fewer)


def test_an_approximate_request_deletes_features_and_can_be_made_exact():
    own, _ = fitted(trained)
    own.unlearn(GONE, method=GradientAscent(goal=None, max_utility_drop=None, max_steps=2))
    assert not in_store(features_of(3))
    assert own.unlearn(GONE).weights_after == twin(trained)


def test_ridge_logs_its_validation_and_still_takes_a_stream():
    class Stream(IterableDataset):
        def __iter__(self):
            return (Rows()[index] for index in range(60))

    own = recording()
    own.fit(model := ridge(), loader(), loader(shuffle=False))
    accuracy = (model(X).argmax(1) == Y).float().mean()
    assert own.callback_metrics["val_accuracy"] == pytest.approx(accuracy)
    streamed = fitted(ridge, DataLoader(Stream(), 8), "stream", naming={"ids": 2})[0].unlearn(GONE)
    torch.testing.assert_close(streamed.model(X), own.unlearn(GONE).model(X))


@pytest.mark.parametrize("build", [wide, trained])
def test_they_also_work_in_shards(build):
    def fit(store, rows):
        own = trainer(SISACallback(store, shards=2, ids="ids"))
        own.fit(model := build(), loader(rows))
        return own, model

    result = fit("store", Rows())[0].unlearn(GONE)
    assert result.weights_after == weights_hash(fit("twin", Rows(without=GONE))[1])
    assert result.model(X).shape == (60, 3)


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: wide(features=0), "features=0 is not valid"),
        (lambda: wide(ridge="best"), "ridge='best' is not valid"),
        (lambda: wide()(X), "no head yet"),
        (lambda: trained(encode_batch=0), "encode_batch=0 is not valid"),
        (lambda: TrainedProbe(Encoder(), nn.Linear(2, 2)), "head is a Linear"),
    ],
)
def test_bad_arguments(act, message):
    with pytest.raises(UnlearnError, match=message):
        act()


def test_a_ridge_probe_that_was_recorded_as_a_plain_fit_is_still_served(monkeypatch):
    with monkeypatch.context() as as_the_first_release:
        as_the_first_release.setattr(RidgeProbeLearner, "trains", lambda *arguments: False)
        fitted(ridge)
    result = recording().unlearn(GONE, model=ridge(), train_dataloaders=loader())
    assert (result.samples_retrained, in_store(features_of(4))) == (56, False)
    torch.testing.assert_close(result.model(X), fitted(ridge, Rows(without=GONE), "new")[1](X))
