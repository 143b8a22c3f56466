"""Bad input is refused by name, and no input is changed."""

import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset
from torchmetrics import Accuracy

from lightning_unlearn import UnlearnError, evaluate, weights_hash
from lightning_unlearn.evaluation import Relearning, SampleScores
from lightning_unlearn.evaluation.batches import row_digests
from tests.evaluation.test_tasks import X, Y, split

SETS = split(X, Y)
MODEL = nn.Linear(6, 3)


class Noisy(Dataset):
    def __init__(self):
        self.own = np.random.default_rng(0)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        noise = torch.rand(()) + random.random() + np.random.rand() + self.own.random()
        return X[row] + noise, Y[row]


def broken():
    model = nn.Linear(6, 3)
    model.bias.data[1] = torch.nan
    return model


class BatchMean:
    def score(self, model, batch):
        return SampleScores(model(batch[0]).mean())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"forget": []}, "forget= yields no samples"),
        ({"retain": (X[:0], Y[:0])}, "retain= yields no samples"),
        ({"forget": [(X[:0], Y[:0])]}, "forget= yields no samples"),
        ({"test": DataLoader(TensorDataset(X, Y), 500, drop_last=True)}, "test= .* drop_last"),
        ({"forget": [3, 4]}, "forget= is a list that holds no batches"),
        ({"test": None}, "test= is a NoneType"),
        ({"test": (X, Y[:5])}, r"shapes \(120, 6\), \(5,\)"),
        ({"retain": (X[17:60], Y[17:60])}, "forget and retain sets overlap in 3 samples"),
        ({"test": SETS["forget"]}, "forget and test sets overlap in 20 samples"),
        ({"test": (X[59:], Y[59:])}, "retain and test sets overlap in 1 sample"),
        ({"relearning": Relearning((X[:9], Y[:9]))}, "forget and relearning sets overlap in 9"),
        ({"test": (X[60:], Y[60:] + 1)}, "test= .* the label 3 is not among the 3 outputs"),
        ({"retrained": nn.Linear(6, 4)}, r"retrained model have the shape \(20, 4\).* \(20, 3\)"),
        ({"original": nn.Linear(5, 3)}, "could not be scored by the original model"),
        ({"model": nn.Linear(5, 3)}, "could not be scored by the unlearned model"),
        ({"model": broken()}, "unlearned model is NaN or infinite for 20 samples .* forget="),
        ({"retrained": [MODEL, broken()]}, "retrained model 2 is NaN"),
        ({"retrained": [MODEL, MODEL]}, "the same weights"),
        ({"original": MODEL.state_dict()}, "original= holds a OrderedDict, not a module"),
        ({"retrained": "model.ckpt"}, "retrained= holds a str"),
        ({"task": "classification"}, "is not a task"),
        ({"task": BatchMean()}, "one number a sample"),
        ({"kind": "regression"}, "kind='regression' is unknown"),
        ({"kind": "loss"}, "Linear has no training_step"),
        ({"level": 95}, "level=95"),
        ({"metrics": {"f1": sum}}, "must map names to TorchMetrics"),
        ({"metrics": {"accuracy": Accuracy("multiclass", num_classes=3)}}, "'forget_accuracy'"),
        ({"relearning": SETS["retain"]}, r"Relearning\(data\)"),
        ({"ulira": True}, "ulira= is a bool"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(UnlearnError, match=message):
        evaluate(**{"model": MODEL, **SETS, **changes})


def test_overlap_is_seen_through_random_augmentation():
    data = Noisy()
    rows = {"forget": range(20), "retain": range(18, 60), "test": range(60, 120)}
    sets = {name: Subset(Subset(data, part), range(len(part))) for name, part in rows.items()}
    with pytest.raises(UnlearnError, match="overlap in 2 samples"):
        evaluate(MODEL, **sets)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_of_tokens_is_known_under_any_padding(side):
    def digests(*pairs):
        def padded(rows, value):
            return nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, value, side)

        inputs, labels = zip(*pairs, strict=True)
        batch = {"input_ids": padded(inputs, 0), "labels": padded(labels, -100)}
        batch["attention_mask"] = padded([[1] * len(row) for row in inputs], 0)
        batch["decoder_input_ids"] = batch["labels"].clamp_min(0)
        return row_digests(batch, len(pairs))

    row = ([5, 6], [7, 8, 9])
    [alone] = digests(row)
    for longer in [([1] * 4, [2] * 4), ([1] * 3, [2] * 6)]:
        assert digests(row, longer)[0] == alone
    assert alone not in digests(([5, 6], [7, 8, 1]), ([5, 6, 0], [7, 8, 9]), ([5, 7], [7, 8, 9]))


def test_allowed_overlap_and_dropped_rows_are_noted():
    retain = DataLoader(TensorDataset(X[19:60], Y[19:60]), 8, drop_last=True)
    notes = evaluate(MODEL, **SETS | {"retain": retain}, allow_overlap=True).notes
    assert "The forget and retain sets overlap in 1 sample." in notes
    assert "The retain loader drops its last 1 sample (drop_last=True)." in notes


def test_an_original_that_was_updated_in_place_is_noted():
    assert "copy that beforehand" in evaluate(MODEL, **SETS, original=MODEL).notes[-1]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_the_loaders_and_the_random_state_are_unchanged(fails):
    model = nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), Counting(), nn.Linear(8, 3)
    )
    model[1].eval()
    model[0].bias.requires_grad = False
    model[0].weight.grad = gradient = torch.ones(8, 6)
    generator, data = torch.Generator(), Noisy()
    rows = {"forget": range(20), "retain": range(20, 60), "test": range(60, 120)}
    sets = {k: DataLoader(Subset(data, v), 16, True, generator=generator) for k, v in rows.items()}

    def state():
        return (
            weights_hash(model),
            [module.training for module in model.modules()],
            [(w.requires_grad, w.grad is None, w.data_ptr()) for w in model.parameters()],
            [source.tolist() for source in (torch.get_rng_state(), generator.get_state())],
            (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
            data.own.bit_generator.state,
        )

    diverged, before = broken(), state()
    if fails:
        with pytest.raises(UnlearnError, match="NaN"):
            evaluate(model, **sets, original=diverged)
    else:
        first, second = (evaluate(model, **sets, relearning=Relearning(steps=3)) for _ in range(2))
        assert first.to_dict() == second.to_dict()
        assert "relearn_accuracy" in first.metrics
    assert state() == before
    assert model[0].weight.grad is gradient and gradient.eq(1).all()


def test_batches_are_streamed():
    alive, most = weakref.WeakSet(), 0

    def batches():
        nonlocal most
        for row in range(20, 60):
            alive.add(batch := X[row : row + 1].clone())
            most = max(most, len(alive))
            yield batch, Y[row : row + 1]

    gc.collect()
    assert evaluate(MODEL, **SETS | {"retain": batches()}).samples["retain"] == 40
    assert most <= 4


def test_a_figure_from_elsewhere_is_reported_under_a_name_of_its_own():
    plain = evaluate(MODEL, **SETS, resamples=100)
    added = plain.with_metric("bleu", 0.25, direction="higher", retrained=0.75)
    measured = added.measurements["bleu"]
    assert (measured.reference, measured.reference_name) == (0.75, "retraining")
    assert measured.unlearned.weights == (weights_hash(MODEL),)
    assert added.metrics["bleu_gap"] == -0.5 and "bleu" in repr(added)
    assert "bleu" not in plain.metrics
    assert "not a number" in plain.with_metric("x", np.nan, direction="lower").missing["x"]
    with pytest.raises(UnlearnError, match="Two metrics would be called 'bleu'"):
        added.with_metric("bleu", 1, direction="higher")
