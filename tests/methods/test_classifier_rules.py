"""What follows from the formulas of GDR-GMA, DUCK, SCAR, AMUN and shrink-and-repair."""

import copy

import pytest
import torch
import torch.nn.functional as F
from scipy.spatial import distance
from torch import nn

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn.methods import AMUN, DUCK, GDRGMA, SCAR, Context, ShrinkRepair, duck, scar
from lightning_unlearn.methods._approximate.features import forward_pass, nearest_other
from lightning_unlearn.methods._approximate.scorer import Scorer
from lightning_unlearn.methods.gdr_gma import forget_weight, rectified, without_conflicts
from tests.methods.cases import CLASS_ZERO, DATA, kept
from tests.methods.kinds import Module, cross_entropy

ONCE = {"goal": None, "max_utility_drop": None}


def drawn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("scale", [1, 1e-25])
@pytest.mark.parametrize("seed", range(6))
def test_gdr_gma_removes_a_conflict_and_nothing_else(seed, scale):
    retain, forget = drawn(2, 30, seed=seed)
    forget = -scale * forget * (retain @ forget).sign()
    new_retain, new_forget = rectified(retain, forget)
    assert abs(new_retain @ forget) < 1e-4 * scale > abs(new_forget @ retain)
    assert new_retain @ retain > 0 and new_forget @ (forget / scale) > 0
    assert all(map(torch.equal, rectified(retain, -forget), (retain, -forget)))
    assert abs(without_conflicts(forget, [retain, forget / scale]) @ retain) < 1e-4 * scale


def test_gdr_gma_weighs_both_alike_at_epsilon_and_only_repairs_far_above_it(trained):
    assert forget_weight(0.02, 0.02, 100) == 0.5
    assert forget_weight(0.07, 0.02, 100) < 0.01 and forget_weight(1e4, 0.02, 100) == 0

    def forget_loss_after(epsilon):
        method = GDRGMA(epsilon, max_steps=3, step_size=0.1, **ONCE)
        outcome = method.run(Context(copy.deepcopy(trained), [DATA[:20]], [DATA[20:90]]))
        return outcome.after["forget_loss"] / outcome.before["forget_loss"]

    assert forget_loss_after(9) > 1.3 * forget_loss_after(0)


@pytest.mark.parametrize("seed", range(3))
def test_duck_aims_at_the_nearest_other_kept_class_whatever_the_features_length(seed):
    features, centres, classes = drawn(50, 8, seed=seed), drawn(3, 8), torch.tensor([0, 2, 5])
    own, distances = torch.arange(50) % 6, duck.cosine_distances(features, centres)
    reference = torch.tensor(distance.cdist(features, centres, "cosine")).float()
    torch.testing.assert_close(distances, reference)
    torch.testing.assert_close(duck.cosine_distances(37 * features, centres), distances)
    for row, column in enumerate(nearest_other(distances, classes, own)):
        assert classes[column] != own[row]
        assert reference[row, column] == reference[row, classes != own[row]].min()


@pytest.mark.parametrize("method", [DUCK, SCAR])
def test_the_features_of_a_removed_class_move_to_kept_classes(method, trained):
    forget, retain = DATA[CLASS_ZERO], DATA[kept(CLASS_ZERO)]
    context = Context(trained.eval(), [forget], [retain])
    features = trained.net[:4]
    centres = torch.stack([features(retain[0][retain[1] == c]).mean(0) for c in (1, 2, 3)])
    seen = forward_pass(context, Scorer(context, [forget]), forget)
    assert torch.equal(seen.features, features(forget[0]))
    assert method(retain_weight=0, max_steps=5, step_size=0.3, **ONCE).run(context).met
    before, after = (
        duck.cosine_distances(h, centres) for h in (seen.features, features(forget[0]))
    )
    assert after.min(1).values.mean() < 0.95 * before.min(1).values.mean()


def test_scars_distance_is_the_cosine_without_correlations_and_finite_on_few_samples():
    features, means = drawn(5, 20).abs(), drawn(3, 20, seed=1).abs()
    plain = scar.mahalanobis(features, means, torch.eye(20).expand(3, -1, -1))
    torch.testing.assert_close(plain, 2 * duck.cosine_distances(features, means))
    inverses = torch.stack([scar.inverse_correlation(features[:n], 3) for n in (1, 2, 5)])
    distances = scar.mahalanobis(features, means, inverses)
    assert distances.isfinite().all() and (distances > 0).all()
    expected = distance.mahalanobis(F.normalize(features)[0], F.normalize(means)[2], inverses[2])
    assert distances[0, 2] == pytest.approx(expected**2, rel=1e-4)
    many = drawn(200, 4).cumsum(1)
    torch.testing.assert_close(
        scar.inverse_correlation(many, 0), many.T.corrcoef().inverse(), rtol=1e-3, atol=1e-3
    )


def test_scar_copies_nothing_of_a_removed_class():
    teacher, student = drawn(40, 4), drawn(40, 4, seed=1).log_softmax(1)
    whole = F.kl_div(student, teacher.softmax(1), reduction="batchmean")
    torch.testing.assert_close(scar.divergence(teacher, student, torch.arange(0)), whole)
    other = torch.where(teacher.argmax(1, keepdim=True) == 2, 0, student)
    assert (
        len({float(scar.divergence(teacher, s, torch.tensor([2]))) for s in (student, other)}) == 1
    )


def test_amuns_neighbours_are_misclassified_and_within_their_radius(trained):
    inputs, labels = batch = DATA[:40]
    scorer = Scorer(Context(trained.eval(), [batch]), [batch])
    near = AMUN(radius=0.01).neighbours(scorer, batch, (-4.0, 4.0))
    assert torch.equal(trained(near.inputs).argmax(1), near.classes)
    assert (near.classes != labels).all() and near.inputs.abs().max() <= 4
    assert ((near.inputs - inputs).norm(dim=1) <= near.radii + 1e-5).all()
    assert len(near.radii.unique()) > 1
    hopeless = AMUN(radius=1e-9, attack_steps=1).neighbours(scorer, batch, (-4.0, 4.0))
    assert torch.equal(hopeless.classes, labels)


@pytest.mark.parametrize("method", [DUCK, SCAR])
def test_a_model_without_features_to_move_is_refused(method):
    context = Context(Module(nn.Linear(40, 4), cross_entropy), [DATA[:20]], [DATA[20:50]])
    with pytest.raises(UnlearnError, match="no trainable layer of Module comes before"):
        method(**ONCE).run(context)


def test_the_repair_shrinks_all_but_norms_and_learns_nothing_from_the_erased_rows(trained):
    def repaired(forget, **settings):
        model = copy.deepcopy(trained)
        method = ShrinkRepair(epochs=0, min_steps=3, **ONCE, **settings)
        assert method.run(Context(model, [forget], [DATA[100:150]])).met
        return model

    assert weights_hash(repaired(DATA[:20])) == weights_hash(repaired(DATA[20:40]))
    norms = set(map(id, trained.net[1].parameters()))
    for new, old in zip(
        repaired(DATA[:20], rate=1e-9).parameters(), trained.parameters(), strict=True
    ):
        torch.testing.assert_close(new, old if id(old) in norms else old / 5)
    trained.net[1].requires_grad_(False)
    assert weights_hash(repaired(DATA[:20]).net[1]) == weights_hash(trained.net[1])


def test_pretrained_weights_are_not_shrunk(trained):
    trained.net.name_or_path = "someone/encoder"
    with pytest.raises(UnlearnError, match="would shrink the pretrained Sequential"):
        ShrinkRepair(**ONCE).run(Context(trained, [DATA[:20]], [DATA[20:50]]))
