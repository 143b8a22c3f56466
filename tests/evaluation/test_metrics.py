"""Every figure against scikit-learn, SciPy or the definition, on the same numbers."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial.distance import jensenshannon
from sklearn import metrics as sk
from torchmetrics import F1Score

from lightning_unlearn import evaluate, weights_hash
from lightning_unlearn.evaluation import membership
from tests.evaluation.cases import Lookup, numbered

FORGET, RETAIN, TEST = slice(100), slice(100, 400), slice(400, None)
PARTS = {"forget": FORGET, "retain": RETAIN, "test": TEST}
_random = np.random.default_rng(0)
LABELS = np.append(_random.choice(4, 100, p=[0.6, 0.3, 0.1, 0]), _random.integers(4, size=1900))
_shared = _random.normal(size=(2000, 4)) + np.eye(4)[LABELS] * (1 + LABELS[:, None] / 2)
LOGITS = _shared + _random.normal(size=(5, 2000, 4)) * 0.5
LOGITS[0, FORGET] += np.eye(4)[LABELS[FORGET]]
LOGITS[1, :400] += np.eye(4)[LABELS[:400]] * 4
PROBS = special.softmax(LOGITS, -1)
OWN = PROBS[:, np.arange(2000), LABELS]
CORRECT = PROBS.argmax(-1) == LABELS
MODELS = [Lookup(logits) for logits in LOGITS]


@pytest.fixture(scope="module")
def evaluation():
    return evaluate(
        MODELS[0],
        **numbered(LABELS, 100, 300),
        original=MODELS[1],
        retrained=MODELS[2:],
        metrics={"f1": F1Score("multiclass", num_classes=4, average="weighted")},
    )


@pytest.mark.parametrize("name", PARTS)
def test_performance_of_every_model(evaluation, name):
    labels, probs = LABELS[PARTS[name]], PROBS[:, PARTS[name]]
    references = {
        "accuracy": [sk.accuracy_score(labels, p.argmax(1)) for p in probs],
        "loss": [sk.log_loss(labels, p, labels=range(4)) for p in probs],
        "f1": [sk.f1_score(labels, p.argmax(1), average="weighted") for p in probs],
    }
    for metric, (own, original, *retrained) in references.items():
        key = f"{name}_{metric}"
        assert evaluation.metrics[key] == pytest.approx(own)
        assert evaluation.original[key] == pytest.approx(original)
        assert evaluation.retrained[key] == pytest.approx(np.mean(retrained))
        assert evaluation.metrics[f"{key}_gap"] == pytest.approx(own - np.mean(retrained), abs=1e-6)


def test_gap_to_retraining(evaluation):
    gaps = [CORRECT[0, part].mean() - CORRECT[2:, part].mean() for part in PARTS.values()]
    assert evaluation.metrics["retraining_gap"] == pytest.approx(np.abs(gaps).mean())


def test_intervals_are_scipys_bootstrap_and_gaps_are_paired(evaluation):
    losses, measured = -np.log(OWN[:, TEST]), evaluation.measurements["test_loss"]
    for value, numbers in [
        (measured.unlearned, losses[0]),
        (measured.gap, losses[0] - losses[2:].mean(0)),
    ]:
        expected = stats.bootstrap(
            (numbers,), np.mean, n_resamples=2000, method="percentile", rng=1
        )
        assert value.interval == pytest.approx(
            tuple(expected.confidence_interval), abs=0.3 * expected.standard_error
        )


@pytest.mark.parametrize(("name", "scores"), [("mia", OWN), ("mia_confidence", PROBS.max(-1))])
def test_attacks_weight_unseen_samples_to_the_forget_sets_classes(evaluation, name, scores):
    share = np.bincount(LABELS[FORGET], minlength=4) / np.bincount(LABELS[TEST])
    truth = np.repeat([1, 0], [100, 1600])
    weight = np.append(np.ones(100), share[LABELS[TEST]])
    numbers = np.append(scores[0, FORGET], scores[0, TEST])
    expected = sk.roc_auc_score(truth, numbers, sample_weight=weight)
    assert evaluation.metrics[f"{name}_auc"] == pytest.approx(expected)
    assert abs(expected - sk.roc_auc_score(truth, numbers)) > 0.03
    false, true, _ = sk.roc_curve(truth, numbers, sample_weight=weight, drop_intermediate=False)
    for rate in (0.1, 0.01, 0.001):
        assert evaluation.metrics[f"{name}_tpr_at_{rate}"] == true[false <= rate].max()
    assert evaluation.original["mia_auc"] > evaluation.metrics["mia_auc"] > 0.6


def test_auc_interval_is_the_full_bootstraps():
    members, others = OWN[0, FORGET], OWN[0, 400:700]
    estimate = membership.auc_estimate(
        members[None], others[None], np.ones(300), membership.Bootstrap()
    )

    def area(one, other, axis):
        return stats.mannwhitneyu(one, other, axis=axis).statistic / 30_000

    expected = stats.bootstrap(
        (members, others), area, n_resamples=1000, method="percentile", rng=0
    )
    assert estimate.mean([0]).interval(0.05) == pytest.approx(
        expected.confidence_interval, abs=0.01
    )


@settings(max_examples=30)
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=12),
    st.lists(st.tuples(st.integers(0, 5), st.integers(1, 4)), min_size=1, max_size=12),
)
def test_roc_with_ties_and_weights(members, others):
    members, (others, weight) = np.array(members), np.array(others, dtype=float).T
    truth, scores = np.repeat([1, 0], [len(members), len(others)]), np.append(members, others)
    weights = np.append(np.ones(len(members)), weight)
    false, true, _ = sk.roc_curve(truth, scores, sample_weight=weights, drop_intermediate=False)
    np.testing.assert_allclose(membership.roc_curve(members, others, weight), (false, true))
    assert membership.auc(members, others, weight) == pytest.approx(sk.auc(false, true))


def test_attack_orders_losses_that_round_to_zero():
    margins = torch.cat([torch.full((40,), 60.0), torch.full((40,), 50.0)])
    model = Lookup(torch.stack([margins, torch.zeros(80)], 1))
    evaluation = evaluate(model, **numbered([0] * 80, 20, 20))
    assert evaluation.metrics["mia_auc"] == evaluation.metrics["mia_confidence_auc"] == 1


def test_divergence(evaluation):
    distances = jensenshannon(PROBS[:1, FORGET], PROBS[2:, FORGET], axis=-1)
    assert evaluation.metrics["forget_divergence"] == pytest.approx(np.square(distances).mean())
    among = jensenshannon(PROBS[[2, 3, 4], FORGET], PROBS[[3, 4, 2], FORGET], axis=-1)
    assert evaluation.retrained["forget_divergence"] == pytest.approx(np.square(among).mean())


def test_uis_for_samples(evaluation):
    before, test, forget = (
        CORRECT[1, TEST].mean(),
        CORRECT[0, TEST].mean(),
        CORRECT[0, FORGET].mean(),
    )
    expected = (abs(before - test) + abs(before - forget)) / (2 * before)
    assert evaluation.metrics["uis"] == pytest.approx(expected)


def test_uis_for_a_class_counts_only_the_kept_classes():
    labels = torch.tensor(LABELS)
    rows = torch.arange(2000)
    parts = {"forget": rows[:400][labels[:400] == 0], "retain": rows[:400][labels[:400] != 0]}
    sets = {name: (part, labels[part]) for name, part in {**parts, "test": rows[TEST]}.items()}
    kept = LABELS[TEST] != 0
    before, test = CORRECT[1, TEST][kept].mean(), CORRECT[0, TEST][kept].mean()
    forget = CORRECT[0, parts["forget"]].mean()
    metrics = evaluate(MODELS[0], **sets, original=MODELS[1]).metrics
    assert metrics["uis"] == pytest.approx((abs(before - test) + forget) / (2 * before))
    assert metrics["kept_classes_accuracy"] == pytest.approx(test)
    overruled = evaluate(MODELS[0], **sets, original=MODELS[1], whole_classes=False).metrics
    assert "kept_classes_accuracy" not in overruled and overruled["uis"] < metrics["uis"]


def test_memorization_groups(evaluation):
    scores = OWN[1, FORGET] - OWN[2:, FORGET].mean(0)
    np.testing.assert_allclose(evaluation.memorization, scores)
    ranks = stats.rankdata(scores)
    for name, low, high in [
        ("top", 95, 100),
        ("90_95", 90, 95),
        ("80_85", 80, 85),
        ("0_80", 0, 80),
    ]:
        group = (ranks > low) & (ranks <= high)
        assert evaluation.metrics[f"gme_{name}_accuracy"] == pytest.approx(
            CORRECT[0, FORGET][group].mean()
        )
        assert evaluation.original[f"gme_{name}_accuracy"] == pytest.approx(
            CORRECT[1, FORGET][group].mean()
        )


def test_no_reference_is_measured_on_a_group_that_it_chose(evaluation):
    accuracies = []
    for own, others in [(2, [3, 4]), (3, [2, 4]), (4, [2, 3])]:
        ranks = stats.rankdata(OWN[1, FORGET] - OWN[others, FORGET].mean(0))
        accuracies.append(CORRECT[own, FORGET][ranks <= 80].mean())
    assert evaluation.retrained["gme_0_80_accuracy"] == pytest.approx(np.mean(accuracies))


def test_each_metric_has_a_direction_a_reference_and_its_weights(evaluation):
    hashes = [weights_hash(model) for model in MODELS]
    computed = [each for each in evaluation.measurements.values() if not each.missing]
    assert len(computed) > 25
    for each in computed:
        assert each.direction in ("higher", "lower", "match")
        assert each.reference == each.retrained.value
        assert each.unlearned.weights + each.original.weights + each.retrained.weights == (*hashes,)


def test_an_absent_metric_says_why():
    evaluation = evaluate(MODELS[0], **numbered(LABELS[:900], 100, 300))
    missing = evaluation.missing
    assert "original=" in missing["uis"] and "original=" in missing["gme_top_accuracy"]
    assert "retrained=" in missing["retraining_gap"] and "retrained=" in missing["test_divergence"]
    assert "1,000 unseen samples" in missing["mia_tpr_at_0.001"]
    assert "relearning=True" in missing["relearn_accuracy"]
    assert not missing.keys() & evaluation.metrics.keys()
    assert evaluation.measurements["mia_auc"].reference == 0.5
    with pytest.raises(KeyError, match=r"uis was not computed. It needs the model from before"):
        evaluation.metrics["uis"]


def test_forget_classes_without_unseen_peers():
    labels = np.array([0] * 10 + [1] * 5 + [2] * 25 + [1] * 20)
    evaluation = evaluate(MODELS[0], **numbered(labels, 15, 5))
    assert any("leave out 10 forget samples" in note for note in evaluation.notes)
    evaluation = evaluate(MODELS[0], **numbered(labels, 10, 10), retrained=MODELS[2])
    assert "No unseen sample has a class" in evaluation.missing["mia_auc"]


def test_a_separate_unseen_set_serves_the_attack():
    sets = numbered(LABELS, 100, 300)
    rows, labels = sets.pop("test")
    near, far = (rows[:500], labels[:500]), (rows[500:], labels[500:])
    both = evaluate(MODELS[0], **sets, test=near, unseen=far).metrics
    assert both["mia_auc"] == evaluate(MODELS[0], **sets, test=far).metrics["mia_auc"]
    assert both["test_accuracy"] == CORRECT[0, 400:900].mean()
