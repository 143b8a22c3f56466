"""When a method stops, and what happens when it cannot reach its goal."""

import csv
import math
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger

from lightning_unlearn import Store, weights_hash
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.methods import (
    SSD,
    Context,
    GradientAscent,
    LossMethod,
    NegGradPlus,
    OrthoGrad,
    Suppress,
    resolve_method,
)
from lightning_unlearn.methods._approximate.goals import Baseline, MatchUnseen, Standing
from lightning_unlearn.methods._approximate.monitor import Assessment
from lightning_unlearn.methods._approximate.scorer import Scores
from lightning_unlearn.methods._approximate.search import Descent
from tests.methods.cases import (
    CLASS_ZERO,
    FORGET,
    ROWS,
    TRAINED,
    Later,
    accuracy,
    fit_with_other_rounding,
    held_out,
    kept,
    losses,
    rows,
)

UNSEEN = range(TRAINED, ROWS)


def context(model, forget=FORGET, **options):
    return Context(model, rows(forget), rows(kept(forget)), held_out(), **options)


@pytest.mark.parametrize("name", ["orthograd", "gradient_ascent", "neggrad_plus", "influence"])
def test_by_default_the_forget_set_ends_like_held_out_data(name, trained):
    unseen = accuracy(trained, UNSEEN)
    assert accuracy(trained, FORGET) == 1 > unseen + 0.2
    assert resolve_method(name).run(context(trained)).met
    assert unseen - 0.08 <= accuracy(trained, FORGET) <= unseen + 0.03
    assert accuracy(trained, UNSEEN) >= unseen - 0.0501


@pytest.mark.parametrize("name", ["orthograd", "neggrad_plus"])
@pytest.mark.parametrize("forget", [[7], [1, 2, 3], range(20)], ids=len)
def test_a_few_samples_get_the_losses_of_unseen_ones(name, forget, trained):
    unseen, before = losses(trained, UNSEEN), losses(trained, forget)
    assert resolve_method(name).run(context(trained, forget)).met
    after = losses(trained, forget)
    share_lower = float((unseen[:, None] < after).float().mean())
    assert after.mean() > before.mean() and 0.4 < share_lower < 0.8
    assert after.max() < unseen.max()


@pytest.mark.parametrize("forget", [[7], [1, 2, 3], range(20)], ids=len)
def test_a_repair_leaves_a_few_samples_no_better_known_than_unseen_ones(forget, trained):
    assert resolve_method("shrink_repair").run(context(trained, forget)).met
    assert (losses(trained, UNSEEN)[:, None] < losses(trained, forget)).float().mean() > 0.4


@pytest.mark.parametrize("seed", range(3))
def test_reaching_the_losses_of_unseen_ones_does_not_hang_on_rounding(seed):
    model = fit_with_other_rounding(seed)
    for name, forget in product(["orthograd", "neggrad_plus"], [[1, 2, 3], range(20)]):
        test_a_few_samples_get_the_losses_of_unseen_ones(name, forget, deepcopy(model))


@pytest.mark.parametrize(
    ("forget", "settings", "is_weighted"),
    [
        (range(20), {}, True),
        (range(20), {"optimizer": "sgd"}, False),
        (range(20), {"goal": "suppress"}, False),
        (FORGET, {}, False),
    ],
    ids=["losses", "sgd", "suppress", "accuracy"],
)
def test_neggrad_plus_weights_a_small_forget_loss_only_to_match_losses(
    forget, settings, is_weighted, trained
):
    seen = []

    class Watched(NegGradPlus):
        def loss(self, context, forget, retain):
            value = super().loss(context, forget, retain)
            seen.append((-value.item(), context.loss(forget).item()))
            return value

    unseen = losses(trained, UNSEEN).mean().item()
    Watched(beta=0, max_steps=1, **settings).run(context(trained, forget))
    [(pushed, plain)] = seen
    assert plain < unseen / 5
    assert pushed == pytest.approx(unseen if is_weighted else plain, rel=1e-4)


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_step_size_fits_any_scale_of_loss(scale, trained):
    class Scaled(ModuleTask):
        def loss(self, model, batch):
            return scale * super().loss(model, batch)

    assert OrthoGrad(goal="suppress").run(context(trained, CLASS_ZERO, task=Scaled())).met
    assert accuracy(trained, CLASS_ZERO) < 0.02 and accuracy(trained, kept(CLASS_ZERO)) > 0.9


def test_steps_do_not_grow_for_the_last_losses_and_shrink_when_those_swing(trained):
    def next_size(size, left, then, *, has_classes=False):
        def at(distance):
            return Assessment(Standing(distance), {})

        monitor = SimpleNamespace(goal=Suppress(), first=at(1.0), has_classes=has_classes)
        descent = Descent(context(trained), monitor, None, uses_retain=False)
        descent._first_size = 1.0
        return descent._next_size(size, at(left), at(then), share=0.1)

    assert next_size(2, 1.0, 0.99) == next_size(2, 1.0, 1.01) == next_size(2, 0.1, 0.099) == 3
    assert (next_size(2, 0.1, 0.08), next_size(2, 0.1, 0.08, has_classes=True)) == (2, 3)
    assert (next_size(2, 0.5, 0.6), next_size(1.2, 0.5, 0.6), next_size(2, 1, 0.5)) == (1.4, 1, 1.4)


def test_a_goal_that_is_met_at_the_start_takes_no_step(later, trained):
    result = later.unlearn(method=OrthoGrad(goal=lambda model, metrics: True))
    assert (result.status, result.details["steps"]) == ("done", 0)
    assert "no step was taken" in str(result)
    assert later.published() == result.weights_after == weights_hash(trained)


def test_a_function_decides_when_to_stop(trained):
    seen = []

    def goal(model, metrics):
        assert model is trained
        seen.append(metrics)
        return metrics["forget_loss"] > 0.3

    assert OrthoGrad(goal=goal).run(context(trained)).met
    assert seen[0]["step"] == 0 < seen[-1]["step"] and "held_out_accuracy" in seen[0]
    assert seen[-2]["forget_loss"] <= 0.3 < losses(trained, FORGET).mean() < 0.6


@dataclass
class Overflowing(LossMethod):
    def loss(self, context, forget, retain):
        return context.loss(forget) * math.inf


@pytest.mark.parametrize(
    ("method", "cause"),
    [
        (OrthoGrad(max_steps=1), "not met in 1 step. Allow more steps"),
        (SSD(alpha=1e9), "no way to change the weights"),
        (SSD(dampening=3), "not met at any strength"),
        (GradientAscent(step_size=30), "held-out accuracy went from"),
        (Overflowing(), "no longer finite"),
    ],
    ids=["steps", "no effect", "strength", "utility", "finiteness"],
)
def test_a_miss_publishes_nothing_and_leaves_the_request_open(method, cause, later, trained):
    result = later.unlearn(method=method)
    assert result.status == "target_missed" and cause in " ".join(result.notes)
    assert later.published() == weights_hash(result.model) == weights_hash(trained)
    assert result.weights_after == result.weights_before and "after" not in result.metrics
    store = Store(later.store)
    assert [request.status for request in store.requests()] == ["open"]
    assert {exposure.verdict for exposure in store.trace(FORGET)} == {"trained"}


def test_another_method_finishes_a_missed_request(later):
    assert later.unlearn(method=OrthoGrad(max_steps=1)).status == "target_missed"
    assert later.unlearn(method="orthograd").status == "done"
    assert [request.status for request in Store(later.store).requests()] == ["done"]


def test_without_a_goal_a_method_is_plain_descent_on_its_loss(trained):
    forget, retain = (next(iter(rows(part))) for part in (range(50), range(50, 100)))
    loss = 0.75 * losses.__wrapped__(trained, range(50, 100)).mean()
    loss = loss - 0.25 * losses.__wrapped__(trained, range(50)).mean()
    slopes = torch.autograd.grad(loss, list(trained.parameters()))
    expected = [p.detach() - 0.1 * g for p, g in zip(trained.parameters(), slopes, strict=True)]
    method = NegGradPlus(0.75, goal=None, max_steps=1, step_size=0.1, optimizer="sgd")
    outcome = method.run(Context(trained, [forget], [retain]))
    assert outcome.met and "nothing shows that the model forgot" in outcome.notes[-1]
    torch.testing.assert_close(list(trained.parameters()), expected)


def test_checks_that_can_change_nothing_are_rare(trained):
    def checked_steps(**settings):
        steps = []
        method = NegGradPlus(goal=None, max_steps=10, step_size=1e-3, **settings)
        assert method.run(context(trained, log=lambda metrics, step: steps.append(step))).met
        return steps

    assert checked_steps(max_utility_drop=None) == [0, 10]
    assert len(checked_steps()) > 3


def test_the_loss_is_measured_alike_before_and_after(trained):
    class Worst:
        def loss(self, model, batch):
            return model(batch[0]).square().max()

        def predict(self, model, batch):
            return None

    method = GradientAscent(goal=None, max_steps=1, step_size=1e-3)
    outcome = method.run(Context(trained, rows(range(20)), task=Worst()))
    assert outcome.after["forget_loss"] == pytest.approx(outcome.before["forget_loss"], rel=0.05)


def test_it_says_when_nothing_guards_utility(trained):
    outcome = GradientAscent(goal="suppress").run(Context(trained, rows(CLASS_ZERO)))
    assert outcome.met and "harm to the model was not measured" in outcome.notes[0]


def test_it_says_when_a_whole_class_is_only_made_to_look_unseen(trained):
    outcome = OrthoGrad().run(context(trained, CLASS_ZERO))
    assert "use goal='suppress'" in outcome.notes[0] and accuracy(trained, CLASS_ZERO) > 0.25


def test_progress_is_shown_and_logged(later, capsys):
    logger = CSVLogger("logs")
    result = Later(later.store, logger=logger, enable_progress_bar=True).unlearn(method="orthograd")
    with Path(logger.log_dir, "metrics.csv").open() as file:
        logged = [float(row["unlearn/forget_accuracy"]) for row in csv.DictReader(file)]
    assert logged[0] == 1 and logged[-1] == result.metrics["after"]["forget_accuracy"]
    assert "orthograd: " in capsys.readouterr().err


def test_texts_match_unseen_ones_in_whichever_order_they_get_there():
    def scores(*losses):
        return Scores(torch.tensor(losses, dtype=torch.float64))

    # The quartiles of the unseen losses are 2, 4 and 6.
    start = Baseline(scores(0.1, 0.2, 0.3), lambda: scores(0, 2, 4, 6, 8), None, None, is_text=True)
    judge = MatchUnseen().judge(start)
    assert judge(scores(6, 2, 4), None).distance == 0
    short = judge(scores(6, 2, 3), None)
    assert short.distance > 0 and short.pending.tolist() == [False, False, True]
