"""When a result is checked and when assumed, and where it says so."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset
from typer.testing import CliRunner

from lightning_unlearn import Store, UnlearnWarning, load, verify
from lightning_unlearn.cli import app
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.store.roles import CONTENTS, ROWS
from lightning_unlearn.store.row_digests import RowDigests
from tests.formats.release import FIXTURES
from tests.isolation import habits
from tests.isolation.script import FEATURES, KINDS, LABELS, Net, Script, late_rows
from tests.models import folder_content

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")


def command(*arguments):
    done = CliRunner().invoke(app, [*map(str, arguments), "--store", "store"])
    assert done.exit_code == 0, done.output
    return " ".join(done.stdout.split())


@pytest.mark.parametrize(
    ("isolation", "words"), [("checked", "45 rows compared"), ("assumed", "use a recipe")]
)
def test_the_result_the_receipt_the_report_and_the_command_say_it(isolation, words):
    script = Script("sisa")
    script.fit()
    result = script.rebuilt(late_rows(), check=isolation == "checked")
    assert result.isolation == isolation
    assert json.loads(Path(result.receipt).read_text())["isolation"] == isolation
    assert verify(result.receipt).isolation == isolation
    command("report")
    page = Path("report.html").read_text("utf-8")
    for text in (" ".join(str(result).split()), page, command("verify", result.receipt)):
        assert f"{isolation}: " in text and words in text
        assert ("saved scaler" in text) == (isolation == "checked")


def test_an_approximate_result_has_no_isolation():
    result = Script("lineage").fit().trainer.unlearn([3], method=GradientAscent(goal="suppress"))
    assert (result.guarantee, result.isolation) == ("approximate", None)
    assert "Isolation" not in str(result)


@pytest.mark.parametrize("project", ["lineage", "sisa", "ridge"])
def test_a_receipt_of_the_release_reads_as_assumed(project):
    store = Store(shutil.copytree(FIXTURES / project / "store", "store"))
    [receipt] = store.requests()[0].receipts
    assert verify(receipt).isolation == "assumed"
    assert "Isolation is assumed" in command("verify", receipt)


def test_a_pickled_result_of_the_release_reads_as_assumed():
    result = pickle.loads((FIXTURES / "pickles" / "result.pickle").read_bytes())
    assert (result.guarantee, result.isolation) == ("exact", "assumed")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("given", ["another seed", "trained", "trained and rounded"])
def test_a_module_that_is_not_the_scripts_start_gives_only_its_shape(kind, given):
    script, erased = Script(kind), late_rows()
    script.fit()
    trained = load("store", Net())
    state = (trained.members[0] if kind == "sisa" else trained).state_dict()
    setup = script.without(erased).build(seed=int(given == "another seed"))
    if given != "another seed":
        precision = torch.float32 if given == "trained" else torch.float16
        setup.model.load_state_dict({name: t.to(precision) for name, t in state.items()})
    result = setup.trainer.unlearn(erased, **setup.arguments())
    assert (result.isolation, result.weights_after) == ("assumed", script.twin(erased))


def test_a_dataset_that_still_holds_the_rows_is_assumed():
    def subset(draft):
        whole = TensorDataset(FEATURES[:48], LABELS[:48])
        draft.loader = lambda: DataLoader(Subset(whole, draft.rows), 8, shuffle=True)
        draft.naming["ids"] = range(48)

    script = Script("sisa", (subset,))
    script.fit()
    result = script.rebuilt(late_rows())
    assert result.isolation == "assumed" and "still holds erased rows" in str(result)


@pytest.mark.parametrize("habit", [habits.scaler, habits.prior_as_bias, habits.teacher])
def test_a_checked_request_makes_up_for_an_assumed_one(habit):
    script = Script("sisa", (habit,))
    assert script.fit().trainer.unlearn([7]).isolation == "assumed"
    result = script.without([7]).rebuilt([20])
    assert (result.isolation, result.weights_after) == ("checked", script.twin([7, 20]))


@pytest.mark.parametrize("kind", KINDS)
def test_a_recipe_checks_a_request_that_was_served_unchecked(kind):
    script = Script(kind, (habits.prior_as_bias,))
    recipe = script.recipe()
    recipe.fit()
    skipped = recipe.unlearn([7], check=False)
    assert skipped.isolation == "assumed" and skipped.weights_after != script.twin([7])
    result = recipe.unlearn([7])
    assert (result.isolation, result.weights_after) == ("checked", script.twin([7]))


def test_a_child_is_checked_only_if_its_parent_is():
    def base(draft):
        draft.naming["name"] = "base"

    def child(draft):
        draft.model = load("store", draft.model, "base")

    parent = Script("lineage", (base, habits.scaler))
    tuned = Script("lineage", (child,), tuple(range(24, 48)))
    fitted = parent.fit()
    tuned.recipe().fit()
    assert fitted.trainer.unlearn([7]).isolation == "assumed"
    result = tuned.recipe().unlearn([7])
    assert result.isolation == "assumed" and "'base'" in str(result)


@pytest.mark.parametrize("kind", KINDS)
def test_a_dry_run_finds_the_difference_and_changes_nothing(kind):
    script = Script(kind, (habits.class_weights,))
    script.fit()
    before = folder_content(Path("store"))
    plan = script.rebuilt(late_rows(), dry_run=True)
    assert "criterion.weight" in " ".join(plan.notes)
    assert folder_content(Path("store")) == before
    assert plan.samples_retrained == script.rebuilt(late_rows()).samples_retrained


@pytest.mark.parametrize("kind", KINDS)
def test_a_kept_copy_of_an_erased_row_is_named(kind):
    def imported_twice(draft):
        row = draft.rows.index(30)
        draft.x[row], draft.y[row] = FEATURES[7], LABELS[7]

    script = Script(kind, (imported_twice,))
    script.fit()
    with pytest.warns(UnlearnWarning, match="same content"):
        assert script.rebuilt([7]).copies == ["30"]
    assert script.without([7]).rebuilt([8]).copies == []


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("habit", [habits.jitter, habits.scaler], ids=habits.name_of)
def test_the_digests_of_a_row_go_with_it(kind, habit):
    script = Script(kind, (habit,))
    script.fit()
    store = Store("store")
    model, row = store.lineage.require("model"), store.registry.numbers("sample", ["7"])
    recorded = filter(None, (RowDigests.of(store, model, role) for role in (ROWS, CONTENTS)))
    digests = [own.within(row).values.tobytes() for own in recorded]

    def found():
        content = b"".join(folder_content(Path("store")).values())
        return [digest in content for digest in digests]

    assert digests and all(found())
    script.rebuilt([7])
    assert not any(found())
