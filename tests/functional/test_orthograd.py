import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lightning_unlearn import UnlearnError
from lightning_unlearn.functional import orthograd_direction, rows
from lightning_unlearn.functional.per_sample import PerSampleGradients
from tests.functional.layers import (
    FACTORED,
    FALLING_BACK,
    Custom,
    assert_matches,
    case,
    cross_entropy,
    flat,
    gradients_alone,
    headed,
    path_of,
    reference,
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", FACTORED)
def test_one_pass_matches_the_reference(name, monkeypatch):
    model, forget, retain = case(*FACTORED[name])
    assert path_of(model, cross_entropy, retain) == ("factored", {})
    assert_matches(model, cross_entropy, forget, retain)
    monkeypatch.setattr(rows, "BLOCK", 4)
    assert_matches(model, cross_entropy, forget, retain)


@pytest.mark.parametrize("name", FALLING_BACK)
def test_other_models_fall_back_and_still_match(name):
    build, shape, expected = FALLING_BACK[name]
    model, forget, retain = case(build, shape)
    path, reasons = path_of(model, cross_entropy, retain)
    assert path == expected
    assert reasons["factored"]
    assert_matches(model, cross_entropy, forget, retain)


def test_channels_last_images():
    model, forget, (images, labels) = case(lambda: headed(nn.Conv2d(3, 4, 3)), (3, 6, 6))
    retain = images.contiguous(memory_format=torch.channels_last), labels
    assert path_of(model, cross_entropy, retain)[0] == "factored"
    assert_matches(model, cross_entropy, forget, retain)


def test_a_loss_that_weighs_samples_keeps_the_span_but_not_the_mean():
    def weighted(model, batch):
        classes = torch.tensor([1.0, 5.0, 0.2]).to(batch[0])
        return F.cross_entropy(model(batch[0]), batch[1], classes)

    model, forget, retain = case(*FACTORED["mlp"])
    assert path_of(model, weighted, retain)[0] == "factored"
    assert path_of(model, weighted, retain, even=True)[0] == "vmap"
    assert_matches(model, weighted, forget, retain)


def test_a_layer_without_a_rule_is_noticed_on_a_later_batch():
    def forward(m, x):
        return m.rare(m.f(x)) if len(x) == 5 else m.f(x)

    model, _, retain = case(lambda: Custom(forward, f=nn.Linear(4, 3), rare=nn.PReLU()), (4,))
    per_sample = PerSampleGradients(model, cross_entropy)
    per_sample(retain)
    assert per_sample.path == "factored"
    per_sample([field[:5] for field in retain])
    assert "rare.weight is used by prelu" in per_sample.reasons["factored"]


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "llama with LoRA"])
def test_language_models_take_one_pass(architecture):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture.split()[0], intermediate_size=24, tie_word_embeddings=True, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    if "LoRA" in architecture:
        targets = ["q_proj", "up_proj", "embed_tokens"]
        lora = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        with pytest.warns(UserWarning, match="tie"):
            model = peft.inject_adapter_in_model(lora, model)

    def loss(model, batch):
        return model(input_ids=batch[0], labels=batch[0]).loss

    forget, retain = (torch.randint(50, (2, 7)),), (torch.randint(50, (4, 7)),)
    assert path_of(model, loss, retain) == ("factored", {})
    assert_matches(model, loss, forget, retain)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 1000),
    copies=st.lists(st.integers(0, 7), min_size=1, max_size=14),
    faint=st.sampled_from([1.0, 1e-8, 1e-20, 0.0]),
    double=st.booleans(),
)
def test_orthogonal_to_duplicate_and_near_zero_gradients(seed, copies, faint, double):
    def loss(model, batch):
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * batch[2]).mean()

    torch.manual_seed(seed)
    dtype = torch.float64 if double else torch.float32
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).to(dtype)
    inputs, labels, scales = torch.randn(12, 6).to(dtype), torch.randint(3, (12,)), torch.ones(12)
    scales[:3] = faint
    forget = inputs[8:], labels[8:], scales[8:]
    retain = inputs[copies], labels[copies], scales[copies]
    assert_matches(model, loss, forget, retain, 1e-9 if double else 2e-4, alpha=0)
    direction = flat(orthograd_direction(model, loss, forget, retain, alpha=0).values())
    cosines = F.normalize(gradients_alone(model, loss, retain), eps=1e-200) @ direction
    assert cosines.abs().max() / direction.norm() < (1e-10 if double else 1e-5)


def test_nothing_is_left_when_the_retain_gradients_span_every_direction():
    def squared(model, batch):
        return F.mse_loss(model(batch[0]), batch[1])

    torch.manual_seed(0)
    forget, retain = ((torch.randn(size, 4), torch.randn(size, 1)) for size in (3, 30))
    direction = orthograd_direction(nn.Linear(4, 1), squared, forget, retain, alpha=0)
    assert flat(direction.values()).norm() < 1e-5


def test_mixed_precision_stays_on_the_fast_path():
    model, forget, retain = case(*FACTORED["conv2d"])

    def halved(model, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return cross_entropy(model, batch)

    assert path_of(model, halved, retain, tolerance=0.1)[0] == "factored"
    with torch.autocast("cpu", torch.bfloat16):
        found = flat(orthograd_direction(model, cross_entropy, forget, retain).values())
    expected = reference(model, cross_entropy, forget, retain, 0.5)
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_the_model_is_left_as_it_was():
    model, forget, retain = case(*FACTORED["norms"])
    model[1].eval()
    model.lock = threading.Lock()
    before = copy.deepcopy(model.state_dict())
    with torch.no_grad():
        direction = orthograd_direction(model, cross_entropy, forget, retain)
    assert list(direction) == [name for name, _ in model.named_parameters()]
    assert [layer.training for layer in model[:3]] == [True, False, True]
    assert all(parameter.grad is None for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_wide_layer_is_kept_in_factors():
    model, _, retain = case(lambda: nn.Linear(500, 400), (500,), count=32)
    found, _ = PerSampleGradients(model, cross_entropy)(retain)
    (piece,) = found._pieces["weight"]
    assert piece.left.numel() + piece.right.numel() == 32 * (500 + 400)


def test_bad_input():
    model, forget, retain = case(*FACTORED["mlp"])
    empty = [field[:0] for field in retain]
    with pytest.raises(UnlearnError, match="retain batch is empty"):
        orthograd_direction(model, cross_entropy, forget, empty)
    with pytest.raises(UnlearnError, match="forget batch is empty"):
        orthograd_direction(model, cross_entropy, empty, retain)
    with pytest.raises(UnlearnError, match="alpha=2"):
        orthograd_direction(model, cross_entropy, forget, retain, alpha=2)
    with pytest.raises(UnlearnError, match=r"has shape \(1, 3\)"):
        orthograd_direction(model, lambda m, batch: m(batch[0]), forget, retain)
    with pytest.raises(UnlearnError, match="no trainable parameters"):
        orthograd_direction(model.requires_grad_(False), cross_entropy, forget, retain)
