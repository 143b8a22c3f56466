"""Kinds of outputs, shapes of batches, and tasks that score samples themselves."""

import lightning as L
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.text import word_error_rate
from torchmetrics.text import CharErrorRate

from lightning_unlearn import UnlearnError, evaluate
from lightning_unlearn.evaluation import Performance, SampleScores
from lightning_unlearn.sisa import ShardEnsemble
from tests.evaluation.cases import Lookup, numbered

_generator = torch.Generator().manual_seed(0)
X = torch.randn(120, 6, generator=_generator)
Y = torch.randint(3, (120,), generator=_generator)


def split(*tensors):
    parts = {"forget": slice(20), "retain": slice(20, 60), "test": slice(60, None)}
    return {name: tuple(tensor[part] for tensor in tensors) for name, part in parts.items()}


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.softmax(1), lambda x: x.log_softmax(1)])
@pytest.mark.parametrize("labels", [Y, Y[:, None], Y.to(torch.uint8), F.one_hot(Y).float()])
def test_logits_probabilities_and_forms_of_labels_read_alike(form, labels):
    metrics = evaluate(Lookup(form(X[:, :3])), **numbered(labels, 20, 40), resamples=100).metrics
    assert metrics["test_loss"] == pytest.approx(
        F.cross_entropy(X[60:, :3], Y[60:]).item(), abs=1e-5
    )
    assert metrics["test_accuracy"] == sk.accuracy_score(Y[60:], X[60:, :3].argmax(1))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x[:, None], torch.sigmoid])
def test_one_output_for_two_classes(form):
    labels = (Y > 0).float()
    metrics = evaluate(Lookup(form(X[:, 0])), **numbered(labels, 20, 40)).metrics
    assert metrics["test_loss"] == pytest.approx(sk.log_loss(labels[60:], X[60:, 0].sigmoid()))
    assert metrics["test_accuracy"] == sk.accuracy_score(labels[60:], X[60:, 0] > 0)


def test_several_labels_a_sample():
    labels = (X[:, 3:] > 0).float()
    metrics = evaluate(Lookup(X[:, :3]), **numbered(labels, 20, 40)).metrics
    assert metrics["test_accuracy"] == pytest.approx(
        1 - sk.hamming_loss(labels[60:], X[60:, :3] > 0)
    )


def test_votes_with_zero_shares_are_finite():
    votes = F.one_hot(X[:, :3].argmax(1)).float()
    for outputs in (votes, votes.log()):
        evaluation = evaluate(
            Lookup(outputs), **numbered(Y, 20, 40), retrained=Lookup(outputs.flip(1))
        )
        assert np.isfinite(list(evaluation.metrics.values())).all()


def test_regression():
    target, own, original, reference = X.T[:4]
    evaluation = evaluate(
        Lookup(own[:, None]),
        **numbered(target, 20, 40),
        original=Lookup(original[:, None]),
        retrained=Lookup(reference[:, None]),
    )
    metrics = evaluation.metrics
    assert metrics["forget_mae"] == pytest.approx(sk.mean_absolute_error(target[:20], own[:20]))
    assert metrics["test_loss"] == pytest.approx(sk.mean_squared_error(target[60:], own[60:]))
    assert metrics["test_divergence"] == pytest.approx(
        sk.mean_squared_error(reference[60:], own[60:])
    )
    errors = (own - target).abs()
    expected = sk.roc_auc_score([1] * 20 + [0] * 60, -torch.cat([errors[:20], errors[60:]]))
    assert metrics["mia_auc"] == pytest.approx(expected)
    gain = (reference - target).square() - (original - target).square()
    np.testing.assert_allclose(evaluation.memorization, gain[:20], atol=1e-5)
    assert evaluation.measurements["test_mae"].direction == "lower"
    assert "not for mae" in evaluation.missing["uis"]


class Autoencoder(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(6, 32), nn.Linear(32, 6)

    def forward(self, x):
        return self.encode(x)

    def training_step(self, batch, batch_idx):
        loss = F.mse_loss(self.decode(self(batch[0])), batch[0])
        self.log("loss", loss)
        return loss


@pytest.mark.parametrize("tensors", [(X,), (X, Y)], ids=["no labels", "labels that it ignores"])
def test_other_modules_are_scored_by_their_own_loss(tensors):
    model = Autoencoder()
    evaluation = evaluate(model, **split(*tensors))
    expected = F.mse_loss(model.decode(model(X[:20])), X[:20]).item()
    assert evaluation.metrics["forget_loss"] == pytest.approx(expected)
    assert "only a loss" in evaluation.missing["forget_accuracy"]
    assert 0 < evaluation.metrics["mia_auc"] < 1


def test_a_modules_transfer_hooks_apply():
    class Scaling(L.LightningModule):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            batch[0].mul_(-2)
            return batch

        def forward(self, x):
            return x[:, :3]

    x = X.clone()
    sets = {name: [list(batch)] for name, batch in split(x, Y).items()}
    metrics = evaluate(Scaling(), **sets, original=Scaling()).original
    assert metrics["test_loss"] == pytest.approx(F.cross_entropy(-2 * X[60:, :3], Y[60:]))
    assert torch.equal(x, X)


def test_a_transformers_classifier_with_mapping_batches():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, num_labels=3
    )
    model = transformers.BertForSequenceClassification(config)
    tokens = torch.randint(50, (120, 7), generator=torch.Generator().manual_seed(0))
    sets = {name: [{"input_ids": x, "labels": y}] for name, (x, y) in split(tokens, Y).items()}
    metrics = evaluate(model, **sets).metrics
    assert metrics["test_loss"] == pytest.approx(model.eval()(**sets["test"][0]).loss.item())


def test_a_task_supplies_its_own_metric_weights_and_attacks():
    truths = [" ".join(["word", str(n), *["more"] * (n % 5)]) for n in range(60)]
    heard = [truth.replace("word", "ward") if n % 3 else truth for n, truth in enumerate(truths)]

    class Speech:
        def score(self, model, batch):
            rows, references = batch
            guesses = [heard[row] for row in rows]
            return SampleScores(
                loss=model(rows),
                performance=torch.stack(list(map(word_error_rate, guesses, references))),
                metric=Performance("wer", higher_is_better=False),
                weight=torch.tensor([len(text.split()) for text in references]),
                attacks={"min_k": -rows},
                prediction=guesses,
                target=list(references),
            )

    rows = list(enumerate(truths))
    sets = {"forget": rows[:20], "retain": rows[20:40], "test": rows[40:]}
    evaluation = evaluate(
        Lookup(X[:, 0].abs()),
        **{name: DataLoader(part, 7) for name, part in sets.items()},
        task=Speech(),
        metrics={"cer": CharErrorRate()},
    )
    metrics = evaluation.metrics
    assert metrics["forget_wer"] == pytest.approx(word_error_rate(heard[:20], truths[:20]))
    assert metrics["test_cer"] == pytest.approx(CharErrorRate()(heard[40:], truths[40:]))
    assert metrics["mia_min_k_auc"] == 1
    assert evaluation.measurements["test_wer"].direction == "lower"


def test_a_module_or_an_ensembles_member_brings_its_own_task():
    class Constant:
        def score(self, model, batch):
            return SampleScores(torch.full((len(batch[0]),), 7.0))

    model = nn.Linear(6, 3)
    model.unlearning_task = Constant()
    for each in (model, ShardEnsemble([model])):
        assert evaluate(each, **split(X, Y), resamples=100).metrics["test_loss"] == 7


def test_loaders_datasets_generators_and_tensors_give_one_answer():
    model, other = nn.Linear(6, 3), nn.Linear(6, 3)
    forms = [
        lambda x, y: (x, y),
        TensorDataset,
        lambda x, y: DataLoader(TensorDataset(x, y), 7, shuffle=True),
        lambda x, y: zip(x.split(1), y.split(1), strict=True),
    ]
    first, *rest = (
        evaluate(model, **{k: form(*v) for k, v in split(X, Y).items()}, retrained=other).metrics
        for form in forms
    )
    assert all(metrics == pytest.approx(first, abs=1e-6) for metrics in rest)


def test_a_later_batch_that_contradicts_the_reading_is_refused():
    target = torch.cat([(X[:119, 0] > 0).float(), torch.tensor([2.5])])
    sets = {k: DataLoader(TensorDataset(*v), 8) for k, v in numbered(target, 20, 40).items()}
    with pytest.raises(UnlearnError, match=r"neither 0 nor 1. Pass kind="):
        evaluate(Lookup(X[:, 1]), **sets)
    assert "test_mae" in evaluate(Lookup(X[:, 1]), **sets, kind="values").metrics


def test_embeddings_are_not_read_as_classes_and_each_sample_gets_its_share_of_the_loss():
    class Embedder(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(6, 4)

        def forward(self, x):
            return self.embed(x)

        def training_step(self, batch):
            points = self(batch[0])
            return torch.cdist(points, points)[batch[1][:, None] == batch[1]].mean()

    x = X.clone()
    x[:20] = 0.01 * x[:20] + Y[:20, None]
    evaluation = evaluate(Embedder(), **split(x, Y), resamples=100)
    assert "only a loss" in evaluation.missing["forget_accuracy"]
    assert evaluation.metrics["mia_auc"] > 0.9
