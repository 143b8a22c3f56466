"""A faulty recipe gets an error with the cause and the mend, and the store stays as it was."""

import shutil
import traceback
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from lightning_unlearn import LineageCallback, Recipe, Setup, UnlearnError
from tests.isolation.script import Draft, Net, Script
from tests.models import folder_content, trainer

SCRIPT = Script("lineage")


def good(run, *habits):
    return Script("lineage", habits).recipe().function(run)


def raises(run):
    return {}["column"]


def returns_a_tuple(run):
    setup = good(run)
    return setup.trainer, setup.model


def gives_a_plain_module(run):
    return replace(good(run), model=torch.nn.Linear(4, 3))


def has_no_callback(run):
    return replace(good(run), trainer=trainer())


def forgets_keeps(run):
    return SCRIPT.build(run.store)


def asks_about_other_ids(run):
    run.keeps(range(100, 148))
    return SCRIPT.build(run.store)


def ignores_the_mask(run):
    run.keeps(SCRIPT.rows)
    return SCRIPT.build(run.store)


def has_no_ids(run):
    return good(run, lambda draft: draft.naming.update(ids=None))


def is_unseeded(run):
    draft = Draft(np.flatnonzero(run.keeps(SCRIPT.rows)).tolist())
    return Setup(trainer(LineageCallback(run.store, ids=draft.rows)), draft.model, draft.loader())


def names_another_store(run):
    return good(SimpleNamespace(keeps=run.keeps, store="elsewhere"))


def names_another_model(run):
    return good(run, lambda draft: draft.naming.update(name="other"))


def seeds_too_late(run):
    model = Net()
    return replace(good(run), model=model)


def has_unseeded_noise(run):
    def noise(draft):
        draft.x += torch.from_numpy(np.random.default_rng().normal(size=draft.x.shape)).float()

    return good(run, noise)


FAULTS = {
    raises: r"raised KeyError\('column'\)",
    returns_a_tuple: "returned a tuple. Return Setup",
    gives_a_plain_module: "Linear as the Setup's model",
    has_no_callback: "records nothing. Give it LineageCallback",
    forgets_keeps: "never calls run.keeps",
    asks_about_other_ids: "was not asked about",
    has_no_ids: "no ids=",
    is_unseeded: "sets no seed.*seed_everything",
    names_another_store: "another store.*run.store",
    names_another_model: "names its model 'other'",
}


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    SCRIPT.recipe(folder).fit()
    return folder


@pytest.mark.parametrize("function", FAULTS, ids=lambda function: function.__name__)
def test_a_faulty_recipe_changes_nothing(function, fitted):
    shutil.copytree(fitted, "store")
    before, recipe = folder_content(Path()), Recipe(function, "store")
    for call in (recipe.fit, recipe.check, lambda: recipe.unlearn([7])):
        with pytest.raises(UnlearnError, match=FAULTS[function]):
            call()
        assert folder_content(Path()) == before


def test_an_ignored_mask_shows_as_soon_as_it_drops_a_row(fitted):
    shutil.copytree(fitted, "store")
    before, recipe = folder_content(Path()), Recipe(ignores_the_mask, "store")
    for call in (recipe.check, lambda: recipe.unlearn([7])):
        with pytest.raises(UnlearnError, match=r"run\.keeps did not keep"):
            call()
        assert folder_content(Path()) == before


def test_a_random_start_is_refused_at_a_request_too(fitted):
    shutil.copytree(fitted, "store")
    with pytest.raises(UnlearnError, match="not repeatable"):
        Recipe(seeds_too_late, "store").unlearn([7])


@pytest.mark.parametrize("function", [seeds_too_late, has_unseeded_noise])
def test_a_recipe_that_does_not_repeat_makes_no_store(function):
    with pytest.raises(UnlearnError, match="not repeatable"):
        Recipe(function, "store").fit()
    assert not Path("store").exists()


def test_the_users_traceback_is_kept():
    with pytest.raises(UnlearnError) as caught:
        Recipe(raises, "store").fit()
    assert 'return {}["column"]' in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent:churn", "No module named 'absent'"),
        ("broken_script:churn", "ZeroDivisionError"),
        ("tests.recipe.shop:absent", "no attribute 'absent'"),
        ("tests.recipe.shop:COLUMNS", "is a list, not a recipe"),
        ("train.py", "Write module:function"),
    ],
)
def test_a_name_that_gives_no_recipe(name, words, monkeypatch):
    Path("broken_script.py").write_text("1 / 0")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UnlearnError, match=words):
        Recipe(name, "store")


def test_a_request_takes_no_objects_beside_the_recipes(fitted):
    with pytest.raises(UnlearnError, match="model= cannot be used"):
        SCRIPT.recipe(fitted).unlearn([7], model=Net())


def test_subjects_of_another_length():
    with pytest.raises(UnlearnError, match="2 ids and 1 subjects"):
        Recipe(lambda run: run.keeps([1, 2], ["ann"]), "store").fit()
