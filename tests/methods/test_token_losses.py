"""The formulas of the methods that work token by token, on a table of logits."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical, kl_divergence

from lightning_unlearn import UnlearnError
from lightning_unlearn.methods import NPO, UNDIAL, WGA, Context, GradDiff, HarryPotter, SatImp

pytestmark = pytest.mark.parametrize("seed", range(3))


class Table(nn.Module):
    """The logits of two rows of four positions are its weights."""

    def __init__(self, seed):
        super().__init__()
        chance = torch.Generator().manual_seed(seed)
        self.logits = nn.Parameter(2 * torch.randn(2, 4, 5, generator=chance, dtype=torch.float64))
        self.labels = torch.randint(5, (2, 4), generator=chance)
        self.labels[0, :2] = self.labels[1, 3] = -100


class Task:
    def aligned(self, model, batch):
        return batch, batch

    def answer_logits(self, model, batch):
        return model.logits[batch != -100]

    def answer_tokens(self, model, batch):
        losses = F.cross_entropy(model.logits.mT, batch, reduction="none")
        return SimpleNamespace(log_probs=-losses, mask=batch != -100)

    def log_likelihood(self, model, batch):
        tokens = self.answer_tokens(model, batch)
        return tokens.log_probs.sum(1), tokens.mask.sum(1)

    def loss(self, model, batch):
        return F.cross_entropy(model.logits.mT, batch)


def gradient(method, model):
    context = Context(model, [model.labels], task=Task())
    with context.attempt(0, changes=model.parameters()):
        return context.gradient(method.forget_loss(context, model.labels))["logits"]


def true_probabilities(model, values):
    known = model.labels != -100
    return values[known].gather(1, model.labels[known, None])[:, 0]


def test_undial_aims_at_the_start_with_the_true_token_lowered(seed):
    model = Table(seed)
    before = true_probabilities(model, model.logits.softmax(-1))
    # The gradient of a cross-entropy is the prediction less the target, over five tokens.
    slope = gradient(UNDIAL(beta=3), model)
    lowered = before * torch.e**-3
    torch.testing.assert_close(
        before - 5 * true_probabilities(model, slope), lowered / (1 - before + lowered)
    )
    assert not slope[model.labels == -100].any()
    assert gradient(UNDIAL(beta=0), model).abs().max() < 1e-12


def test_npo_shares_an_answers_push_by_how_likely_each_token_is(seed):
    model = Table(seed)
    tokens = Task().answer_tokens(model, model.labels)
    likely = tokens.log_probs.detach().exp() * tokens.mask
    shares = likely / (likely.sum(1) / tokens.mask.sum(1))[:, None]
    papers = gradient(NPO(balanced=False), model)
    torch.testing.assert_close(gradient(NPO(), model), shares[..., None] * papers)


def test_wga_is_ascent_on_a_power_of_the_probability(seed):
    model = Table(seed)
    torch.testing.assert_close(gradient(WGA(beta=0), model), gradient(GradDiff(), model))
    powers = true_probabilities(model, model.logits.softmax(-1)) ** 1.5
    [expected] = torch.autograd.grad(powers.mean() / 1.5, model.logits)
    torch.testing.assert_close(gradient(WGA(beta=1.5), model), expected)


def test_satimp_extends_wga_and_peaks_where_its_powers_say(seed):
    model, first, second = Table(seed), 2.0 + seed, 1.0 + seed / 2
    torch.testing.assert_close(gradient(SatImp(first, 0), model), gradient(WGA(first), model))
    probabilities = torch.linspace(0.001, 1, 1000)
    peak = probabilities[SatImp(first, second).weights(probabilities.log()).argmax()]
    assert float(peak) == pytest.approx(first / (first + second), abs=0.001)


def test_harry_potter_lowers_only_the_logits_that_rose(seed):
    original, reinforced = Table(seed).logits, Table(seed + 10).logits
    generic = HarryPotter().generic_logits(original, reinforced)
    assert torch.equal(generic < original, reinforced > original)
    assert torch.equal(generic == original, reinforced <= original)
    assert torch.equal(HarryPotter(strength=0).generic_logits(original, reinforced), original)


def test_the_kl_term_holds_the_starting_predictions_and_fits_no_further(seed):
    model, start, method = Table(seed), Table(seed), WGA(retain_term="kl")
    context, known = Context(model, [model.labels], task=Task()), model.labels != -100
    with context.attempt(0, changes=model.parameters()):
        at_the_start = context.gradient(method.retain_loss(context, model.labels))["logits"]
        assert at_the_start.abs().max() < 1e-12
        model.load_state_dict(Table(seed + 10).state_dict())
        was, now = (Categorical(logits=table.logits[known]) for table in (start, model))
        torch.testing.assert_close(
            method.retain_loss(context, model.labels), kl_divergence(was, now).mean()
        )


def test_auto_is_the_kl_term_where_the_task_gives_logits(seed):
    without_logits = SimpleNamespace(loss=Task().loss, log_likelihood=Task().log_likelihood)

    def direction(term, task):
        model, method = Table(seed), NPO(retain_term=term, balanced=False, optimizer="sgd")
        context = Context(model, [model.labels], task=task)
        with context.attempt(0, changes=model.parameters()):
            return method.directions(context, None)(model.labels, model.labels)["logits"]

    assert direction("auto", Task()).equal(direction("kl", Task()))
    assert direction("auto", without_logits).equal(direction("loss", Task()))
    assert not direction("kl", Task()).allclose(direction("loss", Task()))
    with pytest.raises(UnlearnError, match="retain_term='nll' is unknown"):
        NPO(retain_term="nll")
