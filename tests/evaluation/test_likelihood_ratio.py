import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import roc_auc_score

from lightning_unlearn import evaluate
from lightning_unlearn.evaluation import likelihood_ratio as lira
from tests.evaluation.test_verdict import simulated


def shadows(shift, seed=0, samples=200, count=16):
    """Samples differ far more than training moves them, which defeats one shared threshold."""
    generator, trained = np.random.default_rng(seed), lira.paired_halves(samples, count, seed)
    scores = 10 * generator.normal(size=samples) + generator.normal(size=trained.shape)
    return scores + 0.3 * generator.normal(size=(count, 1)) + shift * trained, trained


def test_it_nears_the_best_possible_attack():
    scores, trained = shadows(2)
    result = lira.attack(scores, trained, method="none")
    ratios = lira.likelihood_ratios(scores, trained)
    assert result.auc == pytest.approx(roc_auc_score(trained.ravel(), ratios.ravel()))
    assert result.auc == pytest.approx(stats.norm.cdf(2 / np.sqrt(2 * 1.09)), abs=0.04)
    assert result.interval[0] < result.auc < result.interval[1]
    assert roc_auc_score(trained.ravel(), scores.ravel()) < 0.6


def test_it_finds_nothing_when_there_is_nothing():
    results = [lira.attack(*shadows(0, seed, 60, 6), method="exact") for seed in range(60)]
    assert np.mean([result.auc for result in results]) == pytest.approx(0.5, abs=0.015)
    assert np.mean([result.interval[0] > 0.5 for result in results]) <= 0.07


@pytest.mark.parametrize(
    ("shift", "outcome"), [(2, "under_forgotten"), (-2, "over_forgotten"), (0, "indistinguishable")]
)
def test_it_counts_in_the_verdict(shift, outcome):
    (model, original, *retrained), sets = simulated([0, 4, 0, 0])
    result = lira.attack(*shadows(shift), method="scrub", weights=["a", "b"])
    evaluation = evaluate(model, **sets, original=original, retrained=retrained, ulira=result)
    assert evaluation.verdict.outcome == outcome
    assert evaluation.metrics["ulira_auc"] == result.auc
    assert evaluation.measurements["ulira_auc"].unlearned.weights == ("a", "b")


def test_log_odds_and_halves():
    loss = np.array([1e-9, 0.1, 3, 40])
    np.testing.assert_allclose(lira.confidence(loss), special.logit(np.exp(-loss)), rtol=1e-6)
    assert np.isfinite(lira.confidence(np.array([0, 1e4]))).all()
    assert (lira.paired_halves(7, 8, seed=0).sum(0) == 4).all()
