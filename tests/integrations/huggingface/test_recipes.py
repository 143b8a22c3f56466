"""Recipes, the twin test and the queue, with a Trainer of transformers in the Setup."""

import pytest
import transformers
from typer.testing import CliRunner

from lightning_unlearn import Recipe, Setup, Store, UnlearnError, load, weights_hash
from lightning_unlearn.cli.app import app
from tests.integrations.huggingface.helpdesk import (
    ROWS,
    adapted,
    base,
    kept,
    lineage,
    plain,
    sft,
    weights,
    whole,
    without,
)

MODULE = "tests.integrations.huggingface.helpdesk"


def weighted(rows):
    """A Trainer whose loss is scaled by a statistic of all rows."""
    scale = sum(len(row["text"]) for row in rows) / len(rows)

    class Weighted(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) / scale

    return Weighted


def test_a_packed_recipe_gives_its_twin_and_its_receipt_replays():
    recipe = Recipe(lambda run: Setup(sft(kept(run), lineage(run.store), packing=True)), "store")
    recipe.fit()
    result = recipe.unlearn(subjects="ada")
    assert result.isolation == "checked" and result.setup.model is result.model
    assert result.weights_after == weights(sft(without("ada"), packing=True))
    assert recipe.verify(result, require=["replay", "start"]).ok


def test_the_command_serves_the_queue_with_one_retraining():
    Recipe(whole, "store").fit()
    store = Store("store")
    store.record(ids=["t1"])
    store.record(subjects=["ada"])
    served = CliRunner().invoke(app, ["serve", "--store", "store", "--recipe", f"{MODULE}:whole"])
    assert served.exit_code == 0, served.output
    assert [request.status for request in Store("store").requests()] == ["done", "done"]
    assert len(Store("store").records.runs) == 2
    assert weights_hash(load("store", adapted())) == weights(plain(without("t1", "ada")))


def test_the_twin_test_passes_a_sound_recipe_and_finds_where_another_leaks(tmp_path):
    def leaking(run):
        rows = kept(run)
        return Setup(plain(rows, lineage(run.store), kind=weighted(rows), save_strategy="epoch"))

    assert Recipe(whole, "store").check().ok
    findings = " ".join(Recipe(leaking, "store").check(max_epochs=1).findings)
    assert "step 1" in findings and "another loss" in findings and "scale" in findings
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda run: Setup(plain(kept(run))), "HFLineageCallback"),
        (lambda run: Setup(plain(ROWS, lineage(run.store))), "never calls run.keeps"),
        (lambda run: Setup(plain(kept(run), lineage("other"))), "names another store"),
        (lambda run: Setup(plain(kept(run), lineage(run.store)), base()), r"Setup\(trainer\)"),
    ],
)
def test_a_faulty_recipe_is_refused_before_a_store_is_made(function, message, tmp_path):
    with pytest.raises(UnlearnError, match=message):
        Recipe(function, "store").fit()
    assert not (tmp_path / "store").exists()
