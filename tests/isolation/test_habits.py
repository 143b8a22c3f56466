"""Each habit against its twin: the same script, run afresh on data that lacks the rows."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from lightning_unlearn import UnlearnError, UnlearnWarning
from tests.isolation import habits
from tests.isolation.habits import CONTROLS, IN_THE_ROWS, IN_THE_START, IN_THE_STEPS, name_of
from tests.isolation.script import KINDS, Script, copy_of_store, late_rows, two_slices, weights_in

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")

LEAKS = (*IN_THE_ROWS, *IN_THE_START, *IN_THE_STEPS)
# Without shards no training is reused, so only the start and a few others need a case.
UNSHARDED = (*IN_THE_START, habits.scaler, habits.teacher, habits.running_loss_outside)


def checked_requests(script, erased):
    """With objects that are built anew, and from a recipe, each in a copy of the store."""
    rebuilt = script.rebuilt(erased, copy_of_store("rebuilt"))
    return rebuilt, script.recipe(copy_of_store("recipe")).unlearn(erased)


def assert_is_twin(result, script, erased):
    assert (result.status, result.guarantee, result.isolation) == ("done", "exact", "checked")
    assert result.weights_after == script.twin(erased)


@pytest.mark.parametrize("habit", CONTROLS, ids=name_of)
def test_a_control_is_checked_and_stays_cheap(habit):
    script, erased = Script("sisa", (two_slices, habit)), late_rows()
    script.fit()
    for result in checked_requests(script, erased):
        assert_is_twin(result, script, erased)
        assert result.shards == [0] and result.samples_retrained < result.samples_full / 2
        assert result.compared["rows"] == 45 and result.compared["steps"] > 0
        assert result.compared["differences"] == []


@pytest.mark.parametrize(
    ("kind", "habit"),
    [*(("sisa", habit) for habit in LEAKS), *(("lineage", habit) for habit in UNSHARDED)],
    ids=name_of,
)
def test_a_second_way_in_is_closed(kind, habit):
    script, erased = Script(kind, (habit,)), late_rows()
    fitted = script.fit()
    for result in checked_requests(script, erased):
        assert_is_twin(result, script, erased)
    # The fitted objects miss the twin, which shows that the habit is one.
    unchecked = fitted.trainer.unlearn(erased)
    assert unchecked.isolation == "assumed" and unchecked.weights_after != script.twin(erased)


@pytest.mark.parametrize("kind", KINDS)
def test_a_setting_from_the_data_is_refused_by_name_and_served_by_a_recipe(kind):
    script, erased = Script(kind, (habits.clipping_from_data,)), late_rows()
    script.fit()
    before = weights_in("store")
    with pytest.raises(UnlearnError, match="gradient_clip_val"):
        script.rebuilt(erased)
    assert weights_in("store") == before
    result = script.recipe().unlearn(erased)
    assert_is_twin(result, script, erased)
    assert "gradient_clip_val" in " ".join(result.notes)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("habit", [habits.early_stopping, habits.rate_on_plateau], ids=name_of)
def test_validation_rows_that_steered_are_trained_out(kind, habit):
    script = Script(kind, (habit,))
    fitted = script.fit()
    assert weights_in("store") != script.twin(habits.ODD_ROWS)
    for result in checked_requests(script, habits.ODD_ROWS):
        assert_is_twin(result, script, habits.ODD_ROWS)
    assert fitted.trainer.unlearn(habits.ODD_ROWS).weights_after == script.twin(habits.ODD_ROWS)


def test_validation_rows_that_were_only_logged_cost_nothing():
    script = Script("sisa", (habits.validation,))
    script.fit()
    result = script.rebuilt(habits.ODD_ROWS)
    assert (result.isolation, result.samples_retrained) == ("checked", 0)
    assert weights_in("store") == script.twin(habits.ODD_ROWS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "habit", [habits.statistics_over_own_loader, habits.statistics_over_all_rows], ids=name_of
)
def test_a_hook_that_iterates_a_loader_is_served_even_with_the_fitted_objects(kind, habit):
    script, erased = Script(kind, (habit,)), late_rows()
    fitted = script.fit()
    assert_is_twin(script.rebuilt(erased, copy_of_store("rebuilt")), script, erased)
    assert fitted.trainer.unlearn(erased).weights_after == script.twin(erased)


@pytest.mark.parametrize("kind", KINDS)
def test_a_hook_that_indexes_the_dataset_needs_data_without_the_rows(kind):
    script, erased = Script(kind, (habits.hook_indexes_the_dataset,)), late_rows()
    fitted = script.fit()
    before = weights_in("store")
    with pytest.raises(UnlearnError, match="outside the training loop"):
        fitted.trainer.unlearn(erased)
    assert weights_in("store") == before
    assert_is_twin(script.rebuilt(erased), script, erased)


@pytest.mark.parametrize(
    ("habit", "words"),
    [
        (habits.statistics_over_all_rows, "A hook reads the whole training set"),
        (habits.running_loss_outside, "Training changed 'running'"),
    ],
    ids=name_of,
)
def test_the_fit_warns_of_what_it_sees_pass_between_shards(habit, words):
    with pytest.warns(UnlearnWarning, match=words):
        Script("sisa", (habit,)).fit()


# Each of these works on top of any that stand before it.
COMPOSABLE = (
    two_slices,
    *IN_THE_ROWS,
    habits.range_in_buffer,
    habits.class_weights,
    habits.prior_as_bias,
    habits.centring_collate,
    habits.teacher,
    habits.class_weights_in_last_epoch,
    habits.penalty_now_and_then,
    habits.prior_correction_at_the_end,
    habits.running_loss_outside,
    habits.decay_by_row_count,
    habits.dropout,
    habits.jitter,
    habits.one_cycle,
)


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking takes minutes.
@given(
    kind=st.sampled_from(["sisa", "sisa", "lineage"]),
    chosen=st.sets(st.sampled_from(COMPOSABLE), min_size=2, max_size=4),
    erased=st.lists(st.integers(0, 47), min_size=2, max_size=5, unique=True),
)
def test_habits_composed_at_random_over_two_requests(kind, chosen, erased):
    script = Script(kind, tuple(habit for habit in COMPOSABLE if habit in chosen))
    with tempfile.TemporaryDirectory() as folder:
        recipe = script.recipe(Path(folder))
        recipe.fit()
        assert script.rebuilt(erased[:1], folder).isolation == "checked"
        assert_is_twin(recipe.unlearn(erased[1:]), script, erased)
