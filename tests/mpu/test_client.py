"""Whole rounds, against the same method run directly on the server's model."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lightning_unlearn import UnlearnError, UnlearnWarning, methods
from lightning_unlearn.integrations.huggingface import CausalLMTask
from lightning_unlearn.methods import Context, GradientAscent, LossMethod, NegGradPlus, OrthoGrad
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.mpu import MPUClient, MPUServer, client
from lightning_unlearn.mpu.equivariance import equivariant
from lightning_unlearn.mpu.reparameterisation import Reparameterisation
from lightning_unlearn.mpu.secret import Secret
from tests.mpu.tiny import (
    CONFIGS,
    FORGET,
    HELD_OUT,
    RETAIN,
    edit_json,
    fixed,
    flat,
    sign_again,
    tiny,
    unlearn,
)


@dataclass
class Erratic(LossMethod):
    """Its steps agree across copies only if their chance does."""

    def loss(self, context, forget, retain):
        return torch.rand(()) * context.loss(retain) - torch.rand(()) * context.loss(forget)


def directly(method, kind="llama", **data):
    model = tiny(kind, torch.float64)
    outcome = method.run(Context(model, FORGET, RETAIN, task=CausalLMTask(), **data))
    assert outcome.met, outcome.notes
    return flat(model) - flat(tiny(kind, torch.float64))


def through_mpu(method, kind="llama", store="store", **settings):
    """The combined update, and the first copy's alone."""
    model = tiny(kind, torch.float64)
    start, server = flat(model), MPUServer(model, store, **settings)
    server.publish("out")
    assert unlearn(method).status == "done"
    [secret] = Path(store, "mpu").iterdir()
    first = load_file("updates/copy-1/update.safetensors")
    Reparameterisation(model, Secret(secret.read_bytes()), 0).undo(first)
    alone = torch.cat([first[name].flatten() for name, _ in model.named_parameters()])
    return flat(server.apply("updates").model) - start, alone


def error(update, reference):
    return float((update - reference).norm() / reference.norm())


@pytest.mark.parametrize("kind", CONFIGS)
def test_with_sgd_the_combined_update_is_that_of_direct_unlearning(kind):
    model = tiny(kind, torch.float64)
    start, sgd = flat(model), torch.optim.SGD(model.parameters(), 0.02, maximize=True)
    for batch in [*FORGET, FORGET[0]]:
        sgd.zero_grad()
        model(**batch).loss.backward()
        sgd.step()
    assert error(through_mpu(fixed(), kind, noise=0)[0], flat(model) - start) < 1e-5


@pytest.mark.parametrize("copies", [2, 3])
def test_the_error_shrinks_with_the_square_of_the_noise(copies, monkeypatch):
    monkeypatch.setattr(Secret, "new", lambda: Secret(bytes(32)))
    reference = directly(fixed())
    large, small = (
        [error(u, reference) for u in through_mpu(fixed(), store=f"{n}", noise=n, copies=copies)]
        for n in (0.01, 0.001)
    )
    combined, alone = (math.log10(a / b) for a, b in zip(large, small, strict=True))
    assert combined == pytest.approx(2, abs=0.1) and alone == pytest.approx(1, abs=0.1)
    assert small[0] < small[1] / 50


@pytest.mark.parametrize(
    "method",
    [
        fixed(OrthoGrad),
        fixed(Erratic),
        fixed(methods.NPO),
        fixed(methods.RMU),
        fixed(NegGradPlus, lora_rank=2, lora_targets=["q_proj", "k_proj", "v_proj", "up_proj"]),
    ],
    ids=lambda method: type(method).__name__,
)
def test_other_methods_cancel_the_noise_too(method):
    reference = directly(method)
    combined, alone = (error(update, reference) for update in through_mpu(method, noise=1e-3))
    assert combined < alone / 10 and combined < 2e-3


@pytest.mark.parametrize(
    ("kind", "rank"), [("llama", None), ("gpt2", None), ("qwen3", 2), ("gpt2", 2)]
)
def test_adam_and_adapters_take_the_same_steps_in_every_basis(kind, rank):
    combined, alone = through_mpu(fixed(optimizer="adam", lora_rank=rank), kind, noise=0)
    assert error(alone, combined) < 1e-4


def test_with_adam_the_noise_cancels_too():
    method = fixed(methods.NPO, optimizer="adam")
    reference = directly(equivariant(method, tiny()))
    assert error(reference, directly(method)) < 0.5
    combined, alone = (error(update, reference) for update in through_mpu(method, noise=1e-5))
    assert combined < alone / 10


def test_adapters_whose_inputs_differ_between_copies_are_refused():
    MPUServer(tiny(), "store").publish("out")
    with pytest.raises(UnlearnError, match=r"o_proj.*another basis"):
        unlearn(fixed(lora_rank=2, lora_targets=["q_proj", "o_proj"]))


def test_calibration_and_rollbacks_are_repeated_on_every_copy(monkeypatch):
    schedules = []
    monkeypatch.setattr(
        client, "repeat", lambda *a, f=client.repeat: schedules.append(a[2]) or f(*a)
    )
    harmful = iter([False, False, True])

    def harm_once(self, now):
        return "harm" if next(harmful, False) else None

    monkeypatch.setattr(Monitor, "_harm", harm_once)
    method = Erratic(goal=lambda _, metrics: metrics["step"] >= 8, optimizer="sgd")
    combined, alone = through_mpu(method, noise=0, copies=3)
    legs = schedules[0].legs
    assert any(leg.kept == 0 for leg in legs) and len({s for leg in legs for s in leg.sizes}) > 2
    assert error(alone, combined) < 1e-4


def test_only_weight_changes_are_sent():
    MPUServer(tiny(), "store").publish("out")
    state = torch.get_rng_state()
    result = unlearn(forget=iter(FORGET))
    assert torch.equal(torch.get_rng_state(), state)
    assert result.metrics["after"]["forget_loss"] > result.metrics["before"]["forget_loss"]
    assert result.samples_retrained == 2 * 3 * 3 and result.receipt is None
    for folder in Path("updates").iterdir():
        assert sorted(p.name for p in folder.iterdir()) == ["mpu.json", "update.safetensors"]
        manifest = json.loads((folder / "mpu.json").read_text())
        assert set(manifest) == {"format", "version", "round", "copy", "copies", "files"}
        assert (
            load_file(folder / "update.safetensors").keys()
            == dict(tiny().named_parameters()).keys()
        )


def test_an_update_shows_the_clients_tokens_as_the_threat_model_says():
    MPUServer(tiny(), "store").publish("out")
    unlearn(forget=[{"input_ids": torch.tensor([[3, 17, 5, 3]])}])
    update = load_file("updates/copy-1/update.safetensors")["model.embed_tokens.weight"]
    assert update.any(1).nonzero().flatten().tolist() == [3, 5, 17]


def test_a_miss_writes_nothing_and_a_met_goal_sends_zeros():
    server = MPUServer(tiny(), "store")
    server.publish("out")
    assert unlearn(fixed(goal=lambda *_: False)).status == "target_missed"
    assert not Path("updates").exists()
    assert unlearn(fixed(goal=lambda *_: True)).status == "nothing_to_do"
    assert server.apply("updates").status == "nothing_to_do"


def test_methods_that_cannot_be_repeated_are_refused():
    causes = {"ssd": "single weights", "salun": "single weights", "retrain": "server's data"}
    for name, cause in (causes | {"influence": "steps on a loss"}).items():
        with pytest.raises(UnlearnError, match=cause):
            MPUClient(name, forget=FORGET, retain=RETAIN)
    for argument in ({"device": "abacus"}, {"task": "text"}, {"forget": "rows.json"}):
        with pytest.raises(UnlearnError, match=f"{next(iter(argument))}="):
            MPUClient(fixed(), **{"forget": FORGET} | argument)


def test_without_held_out_data_the_goal_changes_and_says_so(recwarn):
    method = GradientAscent()
    MPUClient(method, forget=FORGET, held_out=HELD_OUT)
    assert not [w for w in recwarn if w.category is UnlearnWarning]
    with pytest.warns(UnlearnWarning, match="the goal is 'suppress'"):
        MPUClient(method, forget=FORGET)
    assert method.goal == "match_unseen"


def configured(**settings):
    for folder in Path("out").iterdir():
        edit_json(folder / "config.json", **settings)
        sign_again(folder)


@pytest.mark.parametrize(
    ("words", "damage"),
    [
        ("truncated", lambda: Path("out/copy-2/model.safetensors").write_bytes(b"")),
        ("'copy-2' is missing", lambda: Path("out/copy-2").rename("aside")),
        ("model type 'bert'", lambda: configured(model_type="bert")),
        ("describes no model", lambda: configured(hidden_size="wide")),
        ("has the shape", lambda: configured(intermediate_size=25)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_copies_are_refused(words, damage):
    MPUServer(tiny(), "store").publish("out")
    damage()
    with pytest.raises(UnlearnError, match=words):
        unlearn()
    assert not Path("updates").exists()


def test_the_client_runs_no_code_of_the_servers_and_keeps_its_copies():
    MPUServer(tiny(), "store").publish("out")
    for folder in Path("out").iterdir():
        (folder / "theirs.py").write_text("open('ran', 'w')")
    configured(auto_map={"AutoModelForCausalLM": "theirs.Model"}, _attn_implementation="theirs")
    assert unlearn().status == "done" and not Path("ran").exists()
    with pytest.raises(UnlearnError, match="is in the way"):
        unlearn(updates="out")


def test_tokens_that_the_copies_cannot_read_are_refused():
    MPUServer(tiny("gpt2"), "store").publish("out")
    tokens = FORGET[0]["input_ids"]
    for words, wrong in {"server's tokenizer": tokens + 40, "most 32": tokens.repeat(1, 4)}.items():
        with pytest.raises(UnlearnError, match=words):
            unlearn(forget=[*FORGET, {"input_ids": wrong}])
