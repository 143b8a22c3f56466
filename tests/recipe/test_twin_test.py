"""``check``: what it finds, and what it leaves alone."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lightning_unlearn import Recipe, UnlearnError
from lightning_unlearn.cli import app
from tests.isolation import habits
from tests.isolation.script import KINDS, Script, two_slices
from tests.models import folder_content
from tests.recipe import shop

FINDINGS = {
    habits.class_weights: "`criterion.weight` differs before the first step",
    habits.one_imputed_value: "Row `0` reads differently",
    habits.centring_collate: "its batch differs",
    habits.warm_up_by_row_count: "its learning rate differs",
    habits.teacher: "refers to 'earlier'",
    habits.prior_correction_at_the_end: "a hook at the end of training",
    habits.clipping_from_data: "gradient_clip_val",
    habits.running_loss_outside: "keeps state in 'running'",
    habits.statistics_over_all_rows: "A hook reads the rows of all shards",
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_passes_controls_without_a_store(kind):
    controls = (two_slices, habits.dropout, habits.jitter, habits.one_cycle)
    test = Script(kind, controls).recipe().check()
    assert test.ok and test.findings == [] and test.ids
    assert (test.samples_retrained < test.samples_full / 2) == (kind == "sisa")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("habit", FINDINGS, ids=habits.name_of)
def test_it_names_where_the_runs_part(habit):
    script = Script("sisa", (habit,))
    test = script.recipe().check([7, 20] if habit is habits.one_imputed_value else ())
    assert not test.ok and FINDINGS[habit] in " ".join(test.findings)


def test_it_shortens_the_fits_on_request():
    def long(draft):
        draft.flags["max_epochs"] = 500

    test = Script("lineage", (long,), tuple(range(400))).recipe().check(max_epochs=1, rows=40)
    assert test.ok and 20 < test.samples_full < 60


def test_it_changes_no_checkpoint_log_file_or_store():
    shop.write_customers()
    recipe = Recipe(shop.with_outputs, "store")
    recipe.fit()
    before = folder_content(Path())
    assert {Path(name).suffix for name in before} >= {".ckpt", ".csv", ".pickle", ".sqlite"}
    assert recipe.check().ok
    assert folder_content(Path()) == before


@pytest.mark.parametrize(
    ("options", "words"),
    [({"max_epochs": 0}, "max_epochs"), ({"rows": 2.5}, "rows"), ({"ids": ["nobody"]}, "nobody")],
)
def test_bad_options(options, words):
    with pytest.raises(UnlearnError, match=words):
        Script("lineage").recipe().check(**options)


@pytest.mark.parametrize(("function", "status"), [("unscaled", 0), ("scaled", 1), ("absent", 2)])
def test_the_commands_exit_status(function, status, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    shop.write_customers()
    done = CliRunner().invoke(app, ["check", f"tests.recipe.shop:{function}", "--json"])
    answer = json.loads(done.stdout)
    assert done.exit_code == status
    if status == 2:
        assert "cannot be imported" in answer["error"]
    else:
        assert (answer["ok"], bool(answer["findings"])) == (not status, bool(status))
