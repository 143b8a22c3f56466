"""The copies: other weights, the same function, and noise that sums to zero."""

import dataclasses
import json
from pathlib import Path

import pytest
import scipy.stats
import torch
import transformers
from safetensors.torch import load_file

from lightning_unlearn import Store, UnlearnError, weights_hash
from lightning_unlearn.mpu import MPUServer
from lightning_unlearn.mpu.architectures import ARCHITECTURES
from lightning_unlearn.mpu.noise import ZeroSumNoise, harmonic_weights, strengths
from lightning_unlearn.mpu.reparameterisation import Reparameterisation
from lightning_unlearn.mpu.secret import Secret
from tests.mpu.tiny import CONFIGS, flat, loaded, logits, tiny

SECRET = Secret(bytes(range(32)))


def noise_in(folder, model, secret, copy):
    tensors = load_file(folder / "model.safetensors")
    Reparameterisation(model, secret, copy).undo(tensors)
    return {name: tensors[name] - weight.detach() for name, weight in model.named_parameters()}


def open_secret():
    [path] = Path("store/mpu").iterdir()
    return Secret(path.read_bytes())


def rms(tensor):
    return float(tensor.detach().square().mean().sqrt())


@pytest.mark.parametrize("kind", CONFIGS)
def test_without_noise_a_copy_has_the_same_logits_and_other_weights(kind):
    model = tiny(kind)
    before = weights_hash(model)
    first, second = map(loaded, MPUServer(model, "store", noise=0).publish("out"))
    assert weights_hash(model) == before
    for copy in (first, second):
        assert type(copy) is type(model)
        assert (logits(copy) - logits(model)).abs().max() < 1e-4
        assert len(flat(copy)) == len(flat(model))
    inner = [n for n, p in model.named_parameters() if p.ndim == 2 and ("attn" in n or "mlp" in n)]
    assert len(inner) == (8 if kind == "gpt2" else 14)
    for name in inner:
        own, one, two = (m.get_parameter(name) for m in (model, first, second))
        assert min(rms(own - one), rms(own - two), rms(one - two)) > 0.3 * rms(own), name


@pytest.mark.parametrize("kind", CONFIGS)
def test_inversion_round_trips(kind):
    model = tiny(kind, torch.float64)
    tensors = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    Reparameterisation(model, SECRET, 0).apply(tensors)
    assert any(not torch.equal(tensors[name], w) for name, w in model.named_parameters())
    Reparameterisation(model, SECRET, 0).undo(tensors)
    torch.testing.assert_close(tensors, dict(model.named_parameters()), rtol=0, atol=1e-13)


@pytest.mark.parametrize(
    ("kind", "wrong"), [("llama", "any rotation"), ("qwen3", "pair rotations")]
)
def test_a_copy_that_computes_something_else_is_not_published(kind, wrong, monkeypatch):
    careless = dataclasses.replace(ARCHITECTURES[kind], query_key=wrong)
    monkeypatch.setitem(ARCHITECTURES, kind, careless)
    with pytest.raises(UnlearnError, match="changed its logits"):
        MPUServer(tiny(kind), "store").publish("out")
    assert not Path("out").exists()
    assert Store("store").requests() == []


def test_a_model_that_a_copy_cannot_stand_for_is_refused():
    model = tiny()
    model.model.norm.register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.raises(UnlearnError, match="computes something else"):
        MPUServer(model, "store").publish("out")
    model = tiny()
    model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(UnlearnError, match=r"extra\.bias"):
        MPUServer(model, "store").publish("out")
    model = tiny()
    model.lm_head.weight.data[0, 0] = torch.nan
    with pytest.raises(UnlearnError, match="not finite"):
        MPUServer(model, "store").publish("out")


def test_other_models_are_refused_by_name():
    import peft

    class Mine(transformers.LlamaForCausalLM):
        pass

    shape = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 8}
    neox = transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(intermediate_size=8, **shape))
    adapted = peft.get_peft_model(tiny(), peft.LoraConfig(target_modules=["q_proj"]))
    cases = {
        "GPTNeoXForCausalLM": neox,
        "Mine": Mine(tiny().config),
        "LlamaModel": tiny().model,
        "str": "gpt2",
        "merge_and_unload": adapted,
        "offloaded": tiny().to("meta"),
    }
    for words, model in cases.items():
        with pytest.raises(UnlearnError, match=words):
            MPUServer(model, "store")


def test_a_head_that_was_untied_stays_untied():
    model = tiny("qwen2")
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.detach())
    copy = loaded(MPUServer(model, "store", noise=0).publish("out")[0])
    assert (logits(copy) - logits(model)).abs().max() < 1e-4


@pytest.mark.parametrize("copies", [2, 5])
def test_the_noise_has_the_papers_distribution(copies):
    noise, drawn = ZeroSumNoise(SECRET, copies, {"w": 0.5}), []
    for copy, alpha in enumerate(strengths(SECRET, copies)):
        assert 1 <= alpha <= 2
        weight = torch.zeros(40_000, dtype=torch.float64)
        noise.add_to({"w": weight}, copy)
        drawn.append(weight / (0.5 * alpha))
        assert scipy.stats.kstest(drawn[-1], "norm").pvalue > 1e-3
    expected = (torch.eye(copies).double() - 1 / copies) * copies / (copies - 1)
    torch.testing.assert_close(torch.stack(drawn).cov(), expected, rtol=0, atol=0.03)


def test_every_tensor_gets_noise_that_cancels_under_harmonic_weights():
    model = tiny("gpt2", torch.float64)
    folders = MPUServer(model, "store", copies=3, noise=0.1).publish("out")
    noises = [noise_in(f, model, open_secret(), copy) for copy, f in enumerate(folders)]
    shares = harmonic_weights(open_secret(), 3)
    assert sum(shares) == pytest.approx(1)
    for name, weight in model.named_parameters():
        assert all(0.04 < rms(noise[name]) / rms(weight) < 0.3 for noise in noises), name
        assert rms(sum(s * noise[name] for s, noise in zip(shares, noises, strict=True))) < 1e-14


def test_a_base_scales_the_noise_by_the_distance_from_it():
    base, model = tiny(), tiny()
    model.resize_token_embeddings(44, mean_resizing=False)
    model.lm_head.weight.data += 0.02
    [first, _] = MPUServer(model, "store", noise=0.1, base=base).publish("out")
    noise = noise_in(first, model, open_secret(), 0)
    alpha = strengths(open_secret(), 2)[0]
    assert rms(noise.pop("lm_head.weight")) == pytest.approx(0.1 * 0.02 * alpha, rel=0.1)
    assert max(map(rms, noise.values())) < 1e-6
    for wrong, words in ((tiny(), "own weights"), (tiny("gpt2"), "no tensor of the model's shape")):
        with pytest.raises(UnlearnError, match=words):
            MPUServer(tiny(), "other", base=wrong).publish("out")


def test_secrets_are_new_each_round_and_never_published(real_secrets):
    server, seen = MPUServer(tiny(), "store"), []
    for _ in range(2):
        torch.manual_seed(0)
        state = torch.get_rng_state()
        first, _ = server.publish("out")
        assert torch.equal(torch.get_rng_state(), state)
        seen.append((open_secret().key, (first / "model.safetensors").read_bytes()))
    assert seen[0][0] != seen[1][0] and seen[0][1] != seen[1][1]
    [path] = Path("store/mpu").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    key = open_secret().key
    for file in [*Path("out").glob("*/*"), Path("store/ledger.sqlite")]:
        assert key not in file.read_bytes() and key.hex().encode() not in file.read_bytes()
    manifest = json.loads((first / "mpu.json").read_text())
    assert set(manifest) == {"format", "version", "round", "copy", "copies", "files"}
    assert set(manifest["files"]) == {"config.json", "generation_config.json", "model.safetensors"}
    assert key.hex() not in repr(open_secret())


def test_a_secret_gives_the_same_values_in_every_release():
    """An open round must survive an upgrade. The stream is AES-256's own test vector."""
    stream = bytes.fromhex("dc95c078a2408989ad48a21492842087")
    words = [int.from_bytes(stream[i : i + 4], "little", signed=True) for i in range(0, 16, 4)]
    assert Secret(bytes(32)).uniform(4).tolist() == [((w >> 8) + 0.5) / 2**23 for w in words]
