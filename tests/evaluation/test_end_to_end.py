"""Verdicts and reports on what ``trainer.unlearn`` really produces."""

from dataclasses import replace

import pytest

from lightning_unlearn import LineageCallback, SISACallback, Store, evaluate, load, verify
from lightning_unlearn.audit import retrain_references
from lightning_unlearn.evaluation import Relearning
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.report import write_report
from tests.evaluation.recorded import WRONG, Memoriser, fitted, sets
from tests.report.pages import Page


def test_untouched_ascended_and_retrained_models_and_other_seeds():
    tracked = fitted(LineageCallback("store"))
    original = load("store", Memoriser())
    honest = retrain_references(tracked, range(WRONG), count=4, start=Memoriser)

    def judged(model, references=honest[:3]):
        return evaluate(model, **sets(), original=original, retrained=references, resamples=100)

    untouched = judged(original)
    assert untouched.metrics["forget_accuracy"] > 0.6
    assert untouched.verdict.outcome == "under_forgotten"

    unguarded = GradientAscent(goal=None, max_utility_drop=None, step_size=0.5, max_steps=20)
    result = tracked.unlearn(range(WRONG), method=unguarded)
    ascended = judged(result.model)
    assert ascended.verdict.outcome == "over_forgotten"
    without_charts = replace(ascended, charts={})
    page = Page(without_charts.to_html("r.html", result=result, verification=verify(result)))
    assert "Over-forgotten" in page["verdict"] and "Approximate" in page["guarantee"]

    exact = judged(tracked.unlearn(range(WRONG)).model)
    assert exact.verdict.outcome == "indistinguishable"
    assert exact.weights["unlearned"][0] not in exact.weights["retrained"]

    outcomes = [
        judged(model, (honest * 2)[place + 1 : place + 1 + count]).verdict.outcome
        for place, model in enumerate(honest)
        for count in (1, 2, 3)
    ]
    assert len(outcomes) - outcomes.count("indistinguishable") <= 0.05 * len(outcomes)


def test_after_sisa_with_the_shard_map():
    owners = ["ann" if row < WRONG else f"user {row}" for row in range(200)]
    callback = SISACallback("store", shards=2, slices=2, subjects=owners, aggregate="probs")
    tracked = fitted(callback, epochs=30)
    original = load("store", Memoriser())
    [place] = {(e.shard, e.slice) for e in Store("store").trace(subjects="ann")}
    result = tracked.unlearn(subjects="ann")
    given = {**sets(), "original": original, "retrained": retrain_references(tracked, count=2)}
    given |= {"relearning": Relearning(steps=5), "resamples": 100}
    assert evaluate(original, **given).verdict.outcome == "under_forgotten"
    evaluation = evaluate(result.model, **given)
    assert evaluation.verdict.outcome == "indistinguishable"
    own_module = evaluate(tracked.lightning_module, **given)
    assert own_module.metrics == pytest.approx(evaluation.metrics)
    assert own_module.weights == evaluation.weights

    page = Page(write_report("r.html", result=result))
    stages = [found["title"] for _, found in page.tags if "stage" in found.get("class", "").split()]
    for number, title in enumerate(stages):
        shard, step = divmod(number, 2)
        state = "retrained" if shard == place[0] and step >= place[1] else "kept"
        erased = WRONG if (shard, step) == place else 0
        assert title.startswith(f"Shard {shard}, slice {step}: {state}; {erased} of ")
    assert len(stages) == 4
