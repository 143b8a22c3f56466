"""A result counts only if the model still works, by every measure that it has."""

import copy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score, recall_score
from torch import nn
from torchmetrics import AUROC, F1Score, MetricCollection, Recall

from lightning_unlearn import UnlearnError, UnlearnLoop, weights_hash
from lightning_unlearn._lightning.logged_metrics import logged_metrics
from lightning_unlearn.methods import Context, Method, NegGradPlus, resolve_method
from lightning_unlearn.methods._approximate.scorer import Scorer
from tests.methods.kinds import Module, cross_entropy, trained
from tests.models import trainer


class Table(nn.Module):
    """Answers each row's number from a table, so that a test decides every prediction."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = nn.Parameter(outputs.clone())

    def forward(self, rows):
        return F.one_hot(rows, len(self.outputs)).float() @ self.outputs


@dataclass
class Become(Method):
    outputs: torch.Tensor
    goal: object = None

    def run(self, context):
        context.model.net.outputs.data.copy_(self.outputs)


def change(model, targets, outputs, goal=None, *, forget=60, **options):
    """The first rows are erased, as many are retained, and the rest are held out."""
    batches = [(rows, targets[rows]) for rows in torch.arange(len(targets)).split(forget)]
    context = Context(model, batches[:1], batches[1:2], batches[2:], **options)
    return resolve_method(Become(outputs, goal)).run(context)


def sure_of(labels, classes=2):
    return 3 * F.one_hot(labels, classes).float()


def wrong_on(labels, rows, classes=2):
    said = labels.clone()
    said[rows] = (said[rows] + 1) % classes
    return sure_of(said, classes)


RARE = (torch.arange(1120) % 25 == 0).long()
POSITIVES = RARE.nonzero().flatten()


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (POSITIVES[-8:], "recall of class 1 went from 1 to 0.8"),
        (POSITIVES[-20:] - 1, "F1 score of class 1 went from 1 to 0.8"),
        (POSITIVES[-2:], None),
    ],
    ids=["misses", "false alarms", "chance"],
)
def test_a_rare_class_counts_although_the_mean_hardly_moves(wrong, cause):
    model = Module(Table(sure_of(RARE)), cross_entropy)
    outcome = change(model, RARE, wrong_on(RARE, wrong))
    assert outcome.after["held_out_accuracy"] >= 0.98
    assert outcome.met if cause is None else not outcome.met and cause in outcome.notes[-1]


def test_a_rare_class_is_looked_for_beyond_the_first_held_out_rows():
    labels = torch.zeros(2600, dtype=torch.long)
    labels[0] = labels[250] = labels[-20:] = 1
    model = Module(Table(sure_of(labels)), cross_entropy)
    outcome = change(model, labels, wrong_on(labels, slice(-20, None)), forget=200)
    assert "recall of class 1" in outcome.notes[-1] and outcome.after["held_out_accuracy"] == 1


def test_one_of_many_labels_counts():
    labels = torch.rand(620, 40, generator=torch.Generator().manual_seed(0)) < 0.1
    outputs = torch.where(labels, 3.0, -3.0)
    model = Module(Table(outputs), lambda m, b: F.binary_cross_entropy_with_logits(m(b[0]), b[1]))
    outputs[:, 7].clamp_(max=-0.1)
    assert "recall of label 7 went from 1 to 0" in change(model, labels.float(), outputs).notes[-1]


@pytest.mark.parametrize("goal", [None, "match_unseen", "suppress"])
def test_a_class_that_the_request_removes_is_no_damage(goal):
    labels = torch.arange(620) % 3
    labels[:60], labels[60:120] = 2, labels[60:120] % 2
    model = Module(Table(sure_of(labels, 3)), cross_entropy)
    model.net.outputs.data[-30:] = 0
    outputs = torch.where(labels[:, None] == 2, sure_of(labels * 0, 3), model.net.outputs.data)
    assert change(model, labels, outputs, goal).met


def test_forgetting_easy_rows_does_not_make_up_for_a_class_that_is_still_known():
    labels = (torch.arange(1200) % 5 == 0).long()
    unseen_positives = torch.arange(400, 1200, 5)
    start = wrong_on(labels, unseen_positives[:96])
    negatives, positives = (labels[:200] == 0).nonzero()[:, 0], (labels[:200] == 1).nonzero()[:, 0]
    for rows, met in ((negatives[:25], False), (positives[:25], True)):
        outputs = start.clone()
        outputs[rows] = outputs[rows].flip(1)
        model = Module(Table(start), cross_entropy)
        assert change(model, labels, outputs, "match_unseen", forget=200).met == met


class Ranker(Module):
    """It never says yes, so its accuracy cannot show harm."""

    def __init__(self, outputs, by_metric):
        super().__init__(nn.Sequential(), cross_entropy)
        self.net, self.by_metric = Table(outputs), by_metric
        self.auc, self.batches = AUROC("binary"), torch.zeros(())

    def validation_step(self, batch, index):
        scores, labels = self(batch[0]).softmax(1)[:, 1], batch[1]
        self.batches += 1
        self.last = scores
        Path("predictions.txt").write_text("new")
        self.log("rows", len(labels))
        if self.by_metric:
            self.auc.update(scores, labels)
        else:
            self.log_dict({"lift": scores[labels == 1].mean() / scores.mean()})


@pytest.mark.parametrize(("by_metric", "name"), [(True, "'auc'"), (False, "'lift'")])
def test_the_modules_own_metrics_count_and_taking_them_leaves_no_trace(by_metric, name):
    def ranked(edge):
        return torch.stack([torch.zeros(len(RARE)), edge * RARE - 3.2], 1)

    Path("predictions.txt").write_text("old")
    model = Ranker(ranked(0.15), by_metric)
    metric = model.auc
    assert change(copy.deepcopy(model), RARE, ranked(0.3)).met
    outcome = change(model, RARE, ranked(-0.01))
    assert not outcome.met and f"held-out {name} went from" in outcome.notes[-1]
    assert model.auc is metric and not metric.update_called
    assert model.batches == 0 and not hasattr(model, "last")
    assert Path("predictions.txt").read_text() == "old"


@pytest.mark.parametrize("used_before", [False, True])
def test_every_member_of_a_collection_is_taken_over_all_batches(used_before):
    class Scored(Module):
        def validation_step(self, batch):
            self.scores.update(*batch)
            self.log_dict(self.scores)

    said, labels = torch.randint(2, (2, 90), generator=torch.Generator().manual_seed(0))
    model = Scored(nn.Identity(), None)
    model.scores = MetricCollection({"f1": F1Score("binary"), "recall": Recall("binary")})
    if used_before:
        model.scores.update(labels, labels)
    batches = zip(said.split(40), labels.split(40), strict=True)
    expected = {"scores f1": f1_score(labels, said), "scores recall": recall_score(labels, said)}
    assert logged_metrics(model, "validation_step", batches) == pytest.approx(expected)


def test_the_modules_own_loss_counts_where_accuracy_says_nothing():
    def odds(edge):
        return torch.stack([torch.zeros(len(RARE)), edge * RARE - 3.5], 1)

    outcome = change(Module(Table(odds(3)), cross_entropy), RARE, odds(0))
    assert "loss of the training step went from" in outcome.notes[-1]


def test_a_validation_step_that_needs_the_loop_is_reported():
    class Needy(Module):
        def validation_step(self, batch):
            self.outputs.append(batch)

    outcome = change(Needy(Table(sure_of(RARE)), cross_entropy), RARE, 1.1 * sure_of(RARE))
    assert outcome.met and "validation_step were not guarded" in outcome.notes[0]


@pytest.mark.parametrize("fields", [2, 1], ids=["odd names", "no target"])
def test_an_error_is_weighed_against_a_guess_and_not_against_zero(fields):
    x = 40 + torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
    net = nn.Linear(3, 3)
    net.weight.data, net.bias.data = torch.eye(3), torch.full((3,), 0.1)
    model = Module(net, lambda m, b: (m(b["seen"]) - b.get("wanted", b["seen"])).square().mean())
    batches = [dict.fromkeys(("seen", "wanted")[:fields], part) for part in x.split(100)]

    @dataclass
    class Shift(Method):
        by: float

        def run(self, context):
            net.bias.data += self.by

    context = Context(model, batches[:1], batches[1:2], batches[2:])
    assert [resolve_method(Shift(by)).run(context).met for by in (0.6, 0.1)] == [False, True]


def focal(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


@pytest.mark.parametrize(
    ("loss", "kind"),
    [
        (lambda m, b: F.cross_entropy(m(b[0]), b[1], label_smoothing=0.3), "classes"),
        (lambda m, b: focal(m(b[0]), b[1]), "classes"),
        (lambda m, b: F.multi_margin_loss(m(b[0] + torch.randn_like(b[0]) / 9), b[1]), "classes"),
        (lambda m, b: 5 + F.cross_entropy(m(b[0]), b[1], torch.arange(1.0, 5)), "classes"),
        (lambda m, b: (m(b[0]) + 9 * torch.eye(4)[b[1]]).square().mean(), "loss"),
        (lambda m, b: torch.cdist(m(b[0]), m(b[0]))[b[1][:, None] == b[1]].mean(), "loss"),
    ],
    ids=["smoothed", "focal", "hinge with noise", "weights and penalty", "centres", "pairs"],
)
def test_outputs_are_classes_only_if_the_loss_treats_them_so(loss, kind):
    case = trained("classes")
    context = case.context(Module(case.model.net, loss))
    assert Scorer(context, [case.rows(0, 60), case.rows(400, 500)]).reading.kind == kind


def test_too_few_rows_for_a_contrastive_loss_are_refused_with_advice_that_works():
    kind = trained("embeddings")
    model = copy.deepcopy(kind.model)
    data = {
        "forget": [kind.rows(0, 1)],
        "retain": kind.batches(1, 400),
        "val_dataloaders": kind.batches(400, 800),
    }
    with pytest.raises(UnlearnError, match="distance to a fixed centre of their class"):
        UnlearnLoop(trainer()).run(method="neggrad_plus", model=model, **data)
    assert weights_hash(model) == weights_hash(kind.model)

    class ToCentres:
        def predict(self, model, batch):
            return F.normalize(model(batch[0]))

        def loss(self, model, batch):
            return (self.predict(model, batch) - centres[batch[1]]).square().sum(1).mean()

    task, kept = ToCentres(), kind.rows(1, 400)
    points = task.predict(model, kept).detach()
    centres = torch.stack([points[kept[1] == label].mean(0) for label in range(4)])
    result = UnlearnLoop(trainer()).run(method=NegGradPlus(), model=model, task=task, **data)
    assert result.status == "done"
    assert result.metrics["after"]["forget_loss"] > 2 * result.metrics["before"]["forget_loss"]


@pytest.mark.parametrize("method", ["duck", "npo"])
def test_a_refusal_names_the_methods_that_fit(method):
    kind = trained("regression")
    data = {
        "forget": [kind.rows(0, 9)],
        "retain": [kind.rows(9, 99)],
        "val_dataloaders": [kind.rows(400, 500)],
    }
    with pytest.raises(UnlearnError, match="These methods fit") as refusal:
        UnlearnLoop(trainer()).run(method=method, model=copy.deepcopy(kind.model), **data)
    named = str(refusal.value).partition("These methods fit")[2]
    assert (
        "'shrink_repair', 'orthograd'" in named and "'scrub'" not in named and "'wga'" not in named
    )
