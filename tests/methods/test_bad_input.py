"""Bad input is refused before anything is recorded or changed."""

import pytest
import torch
from torch.utils.data import TensorDataset

from lightning_unlearn import LineageCallback, Store, UnlearnError, weights_hash
from lightning_unlearn.methods import (
    AMUN,
    DUCK,
    GDRGMA,
    SCAR,
    SSD,
    FineTune,
    GradientAscent,
    NegGradPlus,
    OrthoGrad,
    SalUn,
    ShrinkRepair,
    Suppress,
)
from tests.methods.cases import DATA, FORGET, Later, held_out, kept, rows
from tests.models import trainer

COPY = TensorDataset(*(tensor.clone() for tensor in DATA.tensors))


class WithoutClasses:
    def loss(self, model, batch):
        return self.predict(model, batch).square().mean()

    def predict(self, model, batch):
        return model(batch[0])[:, :1] - 5


EITHER = {
    "empty forget set": ({"forget": rows([])}, "forget set is empty"),
    "empty retain set": ({"retain": rows([])}, "retain set is empty"),
    "overlap": ({"retain": rows(range(57, 100))}, "retain set overlap in 3 samples"),
    "overlap by content": (
        {"retain": rows(range(57, 100), COPY)},
        "retain set overlap in 3 samples",
    ),
    "held out, but trained on": ({"val_dataloaders": rows(range(100))}, "held-out set overlap"),
    "nothing held out": ({"val_dataloaders": None}, "Pass val_dataloaders="),
    "scrub without classes": ({"method": "scrub", "task": WithoutClasses()}, "needs class labels"),
    "salun without classes": ({"method": "salun", "task": WithoutClasses()}, "needs class labels"),
    "ids for rows": ({"forget": FORGET}, "holds no batches"),
    "no task": ({"task": "classification"}, "not a task"),
    "unknown method": ({"method": "orthogrand"}, "'orthograd'"),
    "class for an instance": ({"method": OrthoGrad}, r"OrthoGrad\(\)"),
}
TRACKED = {
    "deleted rows": ({"train_dataloaders": rows(range(5, 400))}, "5 of the rows.*already deleted"),
    "some of the rows": ({"forget": rows(range(50))}, "lacks 10 samples"),
    "too few rows without ids": ({"forget": rows(range(50), COPY)}, "holds 50 rows"),
}
UNTRACKED = {
    "no retain set": ({"retain": None}, "retain set is missing"),
    "no method": ({"method": None}, "never the default"),
    "no model": ({"model": None}, "No model was given"),
}


@pytest.mark.parametrize("case", EITHER | TRACKED)
def test_a_tracked_model_is_untouched(case, later, trained):
    options, message = (EITHER | TRACKED)[case]
    before = weights_hash(later.module)
    with pytest.raises(UnlearnError, match=message):
        later.unlearn(**{"method": "orthograd"} | options)
    assert (weights_hash(later.module), later.published()) == (before, weights_hash(trained))
    assert Store(later.store).requests() == []


@pytest.mark.parametrize("case", EITHER | UNTRACKED)
def test_an_untracked_model_is_untouched(case, trained):
    options, message = (EITHER | UNTRACKED)[case]
    data = {"forget": rows(FORGET), "retain": rows(kept(FORGET)), "val_dataloaders": held_out()}
    before = weights_hash(trained)
    with pytest.raises(UnlearnError, match=message):
        trainer().unlearn(**{"method": "orthograd", "model": trained} | data | options)
    assert weights_hash(trained) == before


def test_a_model_that_is_already_broken(trained):
    with torch.no_grad():
        trained.net[4].bias[0] = torch.nan
    untracked = Later("store", LineageCallback("store"), trained)
    with pytest.raises(UnlearnError, match="not finite before the first step"):
        untracked.unlearn([], method="gradient_ascent", forget=rows(FORGET))
    assert Store("store").requests() == []


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [
        (OrthoGrad, "alpha", 1.5),
        (OrthoGrad, "goal", "forget"),
        (OrthoGrad, "lora_rank", 0),
        (OrthoGrad, "max_steps", 2.5),
        (OrthoGrad, "batch_size", True),
        (NegGradPlus, "beta", "0.9"),
        (GradientAscent, "step_size", float("nan")),
        (FineTune, "optimizer", "lbfgs"),
        (SSD, "max_utility_drop", -1),
        (SalUn, "share", 0),
        (ShrinkRepair, "keep", 0),
        (GDRGMA, "epsilon", -1),
        (DUCK, "temperature", 0),
        (SCAR, "power", 2),
        (AMUN, "attack_steps", 0),
        (Suppress, "remaining", 1),
        (Suppress, "remaining", "few"),
        (Suppress, "loss", float("nan")),
    ],
)
def test_a_bad_setting_is_named(method, name, value):
    with pytest.raises(UnlearnError, match=f"{name}={value!r}"):
        method(**{name: value})
