"""Methods beside retraining, in a scratch store."""

import json
from pathlib import Path

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Recipe, Setup, SISACallback, UnlearnError, compare
from lightning_unlearn.evaluation import Relearning
from lightning_unlearn.evaluation.calibrated_attack import calibrated_auc
from lightning_unlearn.methods import FineTune, GradientAscent
from tests.models import folder_content, trainer

CHANCE = torch.Generator().manual_seed(0)
LABELS = torch.arange(400) % 2
INPUTS = torch.randn(400, 60, generator=CHANCE) + 0.15 * LABELS[:, None]
ERASED = range(30)


class Memoriser(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(60, 48), nn.ReLU(), nn.Linear(48, 2))

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.03)


def blobs(run, shards=None, validates=True):
    """It would write checkpoints and logs."""
    L.seed_everything(0, verbose=False)
    ids = np.arange(120)[run.keeps(np.arange(120))]
    recorder = (
        SISACallback(run.store, shards=shards, ids=ids)
        if shards
        else LineageCallback(run.store, ids=ids)
    )
    saver, logger = ModelCheckpoint("checkpoints", save_last=True), CSVLogger("logs", version=0)
    return Setup(
        trainer(recorder, saver, logger=logger, max_epochs=5, check_val_every_n_epoch=5),
        Memoriser(),
        DataLoader(TensorDataset(INPUTS[ids], LABELS[ids]), 40, shuffle=True),
        DataLoader(TensorDataset(INPUTS[120:], LABELS[120:]), 280) if validates else None,
    )


def accuracy_on_erased(model):
    return {"own": float((model(INPUTS[:30]).argmax(1) == LABELS[:30]).float().mean())}


def test_each_method_gets_a_row_and_none_of_the_users_files_changes():
    recipe = Recipe(blobs, "store")
    recipe.fit()
    recipe.unlearn([100])
    before = folder_content(Path())
    methods = {
        "<b>ascent</b>": GradientAscent(goal=None, max_steps=3, max_utility_drop=None),
        "one step": FineTune(max_steps=1),
        "npo": "npo",
    }
    found = compare(
        recipe, ERASED, methods=methods, relearning=Relearning(steps=5), measure=accuracy_on_erased
    )
    assert folder_content(Path()) == before
    assert [(trial.method, trial.status, trial.guarantee) for trial in found.trials] == [
        ("untouched", "fitted", None),
        ("retrain", "done", "exact"),
        ("<b>ascent</b>", "done", "approximate"),
        ("one step", "target_missed", None),
        ("npo", "refused", None),
    ]
    untouched, retrained = found["untouched"], found["retrain"]
    assert untouched.attack_auc > 0.75 and abs(retrained.attack_auc - 0.5) < 0.2
    assert untouched.evaluation.verdict.outcome == "under_forgotten"
    for trial in found.trials[:3]:
        assert trial.evaluation.metrics["forget_accuracy"] == pytest.approx(trial.measured["own"])
    # The row that the store had erased stays out of the scratch fit too.
    assert untouched.evaluation.samples == {"forget": 30, "retain": 89, "test": 280}
    assert retrained.evaluation.weights["unlearned"] == [recipe.unlearn(ERASED).weights_after]

    assert "Relearnt accuracy" in str(found) and "npo: " in str(found)
    page = found.to_html("page.html").read_text()
    assert "&lt;b&gt;ascent" in page and "<b>ascent" not in page
    assert json.loads(json.dumps(found.to_dict()))["trials"][0]["verdict"] == "under_forgotten"
    with pytest.raises(UnlearnError, match=r"does not train on '100'.*has erased"):
        compare(recipe, [50, 100])


def test_sisa_stands_beside_a_retrain_of_all_shards():
    def sharded(run):
        return blobs(run, shards=3, validates=False)

    test = INPUTS[120:], LABELS[120:]
    found = compare(sharded, [1], methods="sisa", test=test, references=1, relearning=False)
    assert found["sisa"].evaluation.weights == found["retrain"].evaluation.weights
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": ()}, "nothing to erase"),
        ({"ids": [500]}, "does not train on '500'"),
        ({"methods": ["orthogard"]}, "'orthogard' is unknown"),
        ({"methods": [FineTune(), FineTune(seed=1)]}, "Two rows would be called 'finetune'"),
        ({"recipe": lambda run: blobs(run, validates=False)}, "no validation data"),
    ],
)
def test_bad_input_is_refused_before_any_training(options, message, monkeypatch):
    monkeypatch.delattr(Memoriser, "training_step")
    with pytest.raises(UnlearnError, match=message):
        compare(**{"recipe": blobs, "ids": ERASED} | options)


def test_the_attack_ranks_samples_by_their_gain_over_the_references():
    torch.manual_seed(0)
    model, *references = (Memoriser() for _ in range(3))

    def margins(own):
        logits = own(INPUTS[:100]).detach().double()
        return (logits[:, 1] - logits[:, 0]) * (2 * LABELS[:100] - 1)

    gains = margins(model) - (margins(references[0]) + margins(references[1])) / 2
    sets = [(INPUTS[rows], LABELS[rows]) for rows in (slice(30), slice(30, 100))]
    expected = roc_auc_score(np.arange(100) < 30, gains)
    assert calibrated_auc(model, references, *sets) == pytest.approx(expected)
