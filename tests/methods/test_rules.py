"""Each method's own rule against a direct computation, and methods that users write."""

import copy
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn._lightning.snapshot import MODES_BEFORE
from lightning_unlearn.methods import (
    SCRUB,
    SSD,
    Context,
    LossMethod,
    Method,
    OrthoGrad,
    SalUn,
    Suppress,
)
from tests.methods.cases import CLASS_ZERO, DATA, FORGET, accuracy, held_out, kept, rows

ONCE = {"goal": None, "max_utility_drop": None}
TO_FORGET, TO_KEEP = DATA[:20], DATA[20:50]


def flat(parts):
    return torch.cat([part.detach().flatten() for part in parts]).double()


def slope(model, batch):
    loss = F.cross_entropy(model.eval()(batch[0]), batch[1])
    return flat(torch.autograd.grad(loss, list(model.parameters())))


def change(method, model):
    model = copy.deepcopy(model)
    before = flat(model.parameters())
    assert method.run(Context(model, [TO_FORGET], [TO_KEEP])).met
    return flat(model.parameters()) - before


def test_an_orthograd_step_is_the_projected_ascent_and_the_retain_descent(trained):
    matrix = torch.stack([slope(trained, DATA[row : row + 1]) for row in range(20, 50)])
    basis, ascent = torch.linalg.qr(F.normalize(matrix).T).Q, slope(trained, TO_FORGET)
    ascent = F.normalize(ascent - basis @ (basis.T @ ascent), dim=0)
    descent = matrix.mean(0) / matrix.mean(0).norm().clamp(min=1)
    step = change(OrthoGrad(0.25, max_steps=1, step_size=0.5, **ONCE), trained)
    assert (step - 0.5 * (0.75 * ascent - 0.25 * descent)).norm() < 1e-4


def test_ssd_dampens_by_the_ratio_of_importances(trained):
    ratio = slope(trained, TO_FORGET) ** 2 / slope(trained, TO_KEEP) ** 2
    expected = flat(trained.parameters()) * torch.where(ratio > 10, 2 / ratio - 1, 0)
    assert expected.count_nonzero() > 100
    step = change(SSD(dampening=2, **ONCE), trained)
    torch.testing.assert_close(step, expected, atol=1e-4, rtol=1e-3)


def test_salun_changes_only_the_salient_weights(trained):
    sizes = slope(trained, TO_FORGET).abs()
    step = change(SalUn(share=0.1, max_steps=3, **ONCE), trained)
    assert torch.equal(step != 0, sizes >= sizes.quantile(0.9, interpolation="higher"))


def test_scrub_leaves_the_original_on_the_forget_set_only_in_its_forget_steps(trained):
    def divergence(steps):
        model = copy.deepcopy(trained).eval()
        method = SCRUB(retain_steps=2, max_steps=steps, step_size=0.1, **ONCE)
        method.run(Context(model, [TO_FORGET], [TO_KEEP]))
        new, old = ((m.eval()(TO_FORGET[0]) / 4).log_softmax(1) for m in (model, trained))
        return F.kl_div(new, old, log_target=True, reduction="batchmean")

    assert divergence(3) > 2 * divergence(2) > 0


class Rooted(nn.Module):
    """Has no rule for one backward pass."""

    def __init__(self):
        super().__init__()
        self.power = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x * self.power.exp()


def test_the_result_says_which_path_ran(later, trained):
    assert later.unlearn(method="orthograd").details["path"] == "factored"
    trained.net.append(Rooted())
    outcome = OrthoGrad(max_steps=1, **ONCE).run(Context(trained, [TO_FORGET], [TO_KEEP]))
    assert outcome.details["path"] == "vmap"
    assert "power is used by exp" in outcome.details["paths_given_up"]["factored"]


@pytest.mark.parametrize("method", [OrthoGrad, SCRUB])
def test_adapters_are_merged_and_gone(method, later, trained):
    pytest.importorskip("peft")
    attributes = {*vars(later.module), MODES_BEFORE}
    chosen = method(goal="suppress", lora_rank=2, lora_targets=["net.0"])
    result = later.unlearn(CLASS_ZERO, method=chosen)
    model = result.model
    assert result.status == "done" and result.details.get("path", "factored") == "factored"
    assert list(map(type, model.modules())) == list(map(type, trained.modules()))
    assert set(vars(model)) == attributes and all(p.requires_grad for p in model.parameters())
    old, new = trained.state_dict(), model.state_dict()
    assert [name for name in new if not torch.equal(old[name], new[name])] == ["net.0.weight"]
    assert torch.linalg.matrix_rank(new["net.0.weight"] - old["net.0.weight"], atol=1e-4) == 2
    assert accuracy(model, CLASS_ZERO) < 0.02 and later.published() == weights_hash(model)


def test_adapters_are_dropped_after_a_miss_and_bad_targets_are_named(trained):
    pytest.importorskip("peft")
    before = weights_hash(trained)
    context = Context(trained, rows(FORGET), rows(kept(FORGET)), held_out())
    assert not OrthoGrad(lora_rank=2, max_steps=1).run(context).met
    with pytest.raises(UnlearnError, match="'q_proj' match no layer"):
        OrthoGrad(lora_rank=2, lora_targets=["q_proj"]).run(context)
    assert weights_hash(trained) == before and all(p.requires_grad for p in trained.parameters())


@dataclass
class Uniform(LossMethod):
    def loss(self, context, forget, retain):
        return 5 * context.loss(retain) - context.predict(forget).log_softmax(1).mean()


@dataclass
class Shrink(Method):
    factor: float = 0.99

    def run(self, context):
        for parameter in context.model.parameters():
            parameter.data *= self.factor


def test_a_loss_is_enough_for_a_method(later):
    result = later.unlearn(CLASS_ZERO, method=Uniform(goal=Suppress(0.3)))
    assert (result.status, result.method) == ("done", "Uniform")
    assert accuracy(result.model, CLASS_ZERO) <= 0.301 < accuracy(result.model, kept(CLASS_ZERO))


def test_a_method_with_its_own_run_is_guarded_too(later, trained):
    assert later.unlearn(method=Shrink(0.0)).status == "target_missed"
    assert later.published() == weights_hash(trained)
    result = later.unlearn(method=Shrink())
    assert (result.status, result.guarantee) == ("done", "approximate")
    torch.testing.assert_close(flat(result.model.parameters()), 0.99 * flat(trained.parameters()))
    assert '"factor":0.99' in result.receipt.read_text().replace(" ", "")


def test_an_own_method_cannot_call_itself_exact(later):
    class Boastful(Shrink):
        guarantee = "exact"

    with pytest.raises(UnlearnError, match="Set it to 'approximate'"):
        later.unlearn(method=Boastful())
