import numpy as np
import pytest
import torch
from torch import nn

from lightning_unlearn import evaluate
from lightning_unlearn.evaluation.checks import tolerance
from lightning_unlearn.evaluation.estimates import Bootstrap
from tests.evaluation.cases import Lookup, ascended, mislabelled, numbered


def judged(model, references=3, **changes):
    case = mislabelled()
    arguments = {**case.sets, "original": case.original, "retrained": case.retrained[:references]}
    return evaluate(model, **arguments | changes, resamples=100).verdict


@pytest.mark.parametrize("references", [1, 3])
def test_on_memorised_mislabelled_samples(references):
    case = mislabelled()
    untouched = judged(case.original, references)
    assert untouched.outcome == "under_forgotten"
    assert "Accuracy, forget set: 100.0%, against 0.0% after retraining." in str(untouched)
    wrecked = ascended(case.original, *case.sets["forget"])
    assert judged(wrecked, references).outcome == "over_forgotten"
    assert judged(case.retrained[3], references).outcome == "indistinguishable"
    assert judged(case.retrained[3], references, original=None).outcome == "indistinguishable"


def test_a_model_that_only_guesses_is_over_forgotten():
    """Its loss on the mislabelled samples is far below the retrained models'."""
    model = nn.Linear(64, 10)
    model.weight.data.zero_()
    model.bias.data = torch.arange(10.0) / 100
    assert judged(model).outcome == "over_forgotten"
    assert judged(model, references=1, relearning=True).outcome == "over_forgotten"


def test_a_few_samples_never_acquit():
    case = mislabelled()
    x, y = case.sets["forget"]
    for size in (1, 9):
        verdict = judged(case.retrained[3], forget=(x[:size], y[:size]))
        assert verdict.outcome == "too_few_samples"
        untouched = judged(case.original, forget=(x[:size], y[:size]))
        # The mislabelled samples harmed its test accuracy, which is no damage by unlearning.
        assert untouched.outcome == "under_forgotten"
        assert untouched.checks[-1].finding == "residue"


def simulated(boosts, forget=400, seed=0):
    """Two-class models that agree but for noise; each has a boost on the forget set."""
    generator = torch.Generator().manual_seed(seed)
    shared = 2 + 2 * torch.randn(3000, generator=generator)
    models = []
    for boost in boosts:
        margin = shared + 0.5 * torch.randn(3000, generator=generator)
        margin[:forget] += boost(margin[:forget]) if callable(boost) else boost
        models.append(Lookup(torch.stack([margin, torch.zeros(3000)], 1)))
    return models, numbered([0] * 3000, forget, 600) | {"resamples": 100}


def test_no_acquittal_when_the_original_would_pass_too():
    (model, original, *retrained), sets = simulated([0, 0.05, 0, 0], forget=30)
    for known in (original, None):
        verdict = evaluate(model, **sets, original=known, retrained=retrained).verdict
        assert verdict.outcome == "too_few_samples"
        assert "forgotten nothing would pass" in verdict.explanation


def test_suppressing_only_the_forget_set_is_over_forgotten():
    (model, original, *retrained), sets = simulated([-1, 4, 0, 0])
    verdict = evaluate(model, **sets, original=original, retrained=retrained).verdict
    assert verdict.outcome == "over_forgotten" and "gives away" in verdict.explanation


def test_a_memorised_minority_is_found_when_the_averages_match():
    def keep_hardest_and_spoil_others(margin):
        order, boost = margin.argsort(), torch.zeros(400)
        boost[order[:20]] = 0.2 - margin[order[:20]]
        middling = order[margin[order] > 0][:20]
        boost[middling] = -2.2 - margin[middling]
        return boost

    (model, original, *retrained), sets = simulated([keep_hardest_and_spoil_others, 9, 0, 0, 0])
    verdict = evaluate(model, **sets, original=original, retrained=retrained).verdict
    assert verdict.outcome == "under_forgotten"
    assert [check.metric for check in verdict.checks if check.finding] == ["gme_top_accuracy"]


def test_a_lone_reference_gets_a_note_on_the_level():
    (model, *retrained), sets = simulated([0, 0, 0])
    for count in (1, 2):
        notes = evaluate(model, **sets, retrained=retrained[:count]).notes
        assert any("how much seeds differ" in note for note in notes) == (count == 1)


def test_without_a_reference_nothing_is_called_indistinguishable():
    models, sets = simulated([2, 0, -2])
    outcomes = [evaluate(model, **sets).verdict.outcome for model in models]
    assert outcomes == ["under_forgotten", "no_reference", "no_reference"]


@pytest.mark.parametrize(
    ("references", "samples", "true_spread"),
    [(1, 12, 0), (1, 200, 0.1), (3, 12, 0), (3, 200, 0.1), (3, 200, 0.3), (2, 200, 3), (5, 200, 1)],
)
def test_the_tolerance_keeps_its_level(references, samples, true_spread):
    """With an allowance of 0.1 for seeds. Only several references can reveal a larger spread."""
    generator, trials, models = np.random.default_rng(0), 400, references + 1
    values = generator.normal(size=(trials * models, samples))
    values += true_spread * generator.normal(size=(trials * models, 1))
    estimate = Bootstrap(200).mean(values)
    flagged = 0
    for row in range(0, trials * models, models):
        others = list(range(row + 1, row + models))
        flagged += abs(estimate.gap([row], others).values) > tolerance(
            estimate, row, others, 0.1, 0.05
        )
    assert flagged / trials <= 0.075


def test_damage_to_the_retained_rows_alone_is_found():
    (model, original, *retrained), sets = simulated([0, 4, 0, 0])
    next(iter(model.state_dict().values()))[sets["retain"][0][:200]] *= -1
    verdict = evaluate(model, **sets, original=original, retrained=retrained).verdict
    assert verdict.outcome == "over_forgotten" and "Accuracy, retain set" in verdict.explanation
    assert [check.metric for check in verdict.checks if check.finding] == ["retain_accuracy"]


def test_damage_to_a_rare_class_is_found():
    labels = (torch.arange(3000) % 50 == 0).long()
    right = 3 * nn.functional.one_hot(labels).float()
    deaf = right.clone()
    deaf[1000:] = right[1]
    sets = numbered(labels, 400, 600) | {"resamples": 100}
    verdict = evaluate(
        Lookup(deaf), **sets, retrained=[Lookup(right), Lookup(1.01 * right)]
    ).verdict
    assert "worst_class_accuracy" in [c.metric for c in verdict.checks if c.finding == "damage"]
    assert "test_accuracy" not in [check.metric for check in verdict.checks if check.finding]
