"""Fitting, erasing and verifying from a recipe."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_unlearn import Recipe, Store, UnlearnError, UnlearnWarning
from tests.isolation.script import KINDS, Script, weights_in
from tests.recipe import shop

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")

CONFIG = """
seed_everything: 4
trainer: {max_epochs: 2, accelerator: cpu, enable_progress_bar: false, enable_model_summary: false}
model: {rate: 0.2}
"""


def fitted_with_twin(function, erased):
    """The twin is fitted on a file that lacks the rows."""
    shop.write_customers(without=erased)
    Recipe(function, "twin").fit()
    shop.write_customers()
    recipe = Recipe(function, "store")
    recipe.fit()
    return recipe, weights_in("twin")


def test_a_subject_leaves_the_model_and_the_scaler():
    recipe, twin = fitted_with_twin(shop.scaled, ["c-6", "c-7"])
    result = recipe.unlearn(subjects=["owner3@example.com"])
    assert (result.isolation, result.weights_after) == ("checked", twin)
    kept = pd.read_csv("customers.csv").drop([6, 7])[shop.COLUMNS]
    assert result.setup.datamodule.scaler.mean_ == pytest.approx(kept.mean().to_numpy())
    assert "content of 38 kept rows" in " ".join(result.notes) and "customers.csv" in str(result)
    verification = recipe.verify(result.receipt)
    assert verification.ok and verification["replay"].status == "passed"


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_from_a_lightning_cli_config():
    Path("config.yaml").write_text(CONFIG)
    recipe, twin = fitted_with_twin(shop.from_config, ["c-6"])
    result = recipe.unlearn(["c-6"])
    assert (result.isolation, result.weights_after) == ("checked", twin)
    assert result.setup.model.hparams.rate == 0.2


@pytest.mark.slow
def test_in_a_new_process(monkeypatch):
    _, twin = fitted_with_twin(shop.unscaled, ["c-6"])
    program = (
        "import json, lightning_unlearn as lu\n"
        "result = lu.Recipe('tests.recipe.shop:unscaled', 'store').unlearn(['c-6'])\n"
        "print(json.dumps([result.isolation, len(result.shards)]))"
    )
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == ["checked", 1]
    assert weights_in("store") == twin


def test_the_fit_warns_if_every_request_will_train_all_shards():
    shop.write_customers()
    with pytest.warns(UnlearnWarning, match="train all shards again"):
        Recipe(shop.scaled, "store").fit()
    with warnings.catch_warnings(action="error", category=UnlearnWarning):
        Recipe(shop.unscaled, "other").fit()


def test_rows_that_came_after_the_fit_stay_out_of_a_request_and_enter_the_next_fit():
    later = ["c-38", "c-39"]
    shop.write_customers(without=[*later, "c-6"])
    Recipe(shop.scaled, "twin").fit()
    shop.write_customers(without=later)
    recipe = Recipe(shop.scaled, "store")
    recipe.fit()
    shop.write_customers()
    assert recipe.unlearn(["c-6"]).weights_after == weights_in("twin")
    ids = set(recipe.fit().datamodule.table["id"])
    assert ids == {f"c-{number}" for number in range(40)} - {"c-6"}


def test_half_a_table_is_refused():
    shop.write_customers()
    recipe = Recipe(shop.unscaled, "store")
    recipe.fit()
    before = weights_in("store")
    shop.write_customers(without=[f"c-{number}" for number in range(20, 40)])
    with pytest.raises(UnlearnError, match="20 of the 39 rows of the recorded fit are missing"):
        recipe.unlearn(["c-6"])
    assert weights_in("store") == before


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_that_only_fed_the_scaler_is_an_input(kind):
    def scale_then_hold_out(draft):
        draft.x = draft.x - draft.x.mean(0)
        draft.rows = [row for row in draft.rows if row < 40]
        draft.x, draft.y = draft.x[: len(draft.rows)], draft.y[: len(draft.rows)]

    script = Script(kind, (scale_then_hold_out,))
    recipe = script.recipe()
    recipe.fit()
    assert [exposure.verdict for exposure in Store("store").trace([45])] != ["clean"]
    assert weights_in("store") != script.twin([45])
    result = recipe.unlearn([45])
    assert (result.isolation, result.weights_after) == ("checked", script.twin([45]))


def test_purging_after_a_difference_takes_the_checkpoints_of_every_shard():
    def checkpointed(run):
        return shop.scaled(run, callbacks=[ModelCheckpoint("checkpoints")])

    shop.write_customers()
    recipe = Recipe(checkpointed, "store")
    recipe.fit()
    old = list(Path("checkpoints").rglob("*.ckpt"))
    recipe.unlearn(["c-6"], purge=True)
    assert len(old) == 3 and not any(path.exists() for path in old)
