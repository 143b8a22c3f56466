"""Tiny language models in which no weight is special: biases and norm gains are random too."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.mpu import MPUClient
from lightning_unlearn.store.files import file_digest

VOCABULARY = 40
_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}
_GPT2 = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 32}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 50.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8,
}
CONFIGS = {
    "llama": ("llama", _SHAPE | {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    "llama-tied": (
        "llama",
        _SHAPE
        | {"tie_word_embeddings": True, "num_key_value_heads": 1, "rope_parameters": _LLAMA3_ROPE},
    ),
    "mistral": ("mistral", _SHAPE | {"sliding_window": 4, "num_key_value_heads": 4}),
    "qwen2": ("qwen2", _SHAPE | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", _SHAPE | {"attention_bias": True, "head_dim": 16}),
    "gpt2": ("gpt2", _GPT2 | {"n_inner": 24, "bos_token_id": 0, "eos_token_id": 0}),
}


def tiny(kind="llama", dtype=torch.float32, seed=0):
    model_type, settings = CONFIGS[kind]
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.25 + is_gain)
    return model.eval()


def batches(seed, count=2, rows=3):
    tokens = torch.randint(
        VOCABULARY, (count, rows, 10), generator=torch.Generator().manual_seed(seed)
    )
    return [{"input_ids": t, "attention_mask": torch.ones_like(t), "labels": t} for t in tokens]


FORGET, RETAIN, HELD_OUT = batches(1), batches(2, 3), batches(3, 4)


def fixed(method=GradientAscent, **settings):
    """A few plain steps, with nothing left to calibrate."""
    plain = {"goal": None, "max_steps": 3, "step_size": 0.02, "max_utility_drop": None}
    sgd = {"optimizer": "sgd"} if hasattr(method, "optimizer") else {}
    return method(**plain | sgd | settings)


def unlearn(method=None, copies="out", updates="updates", **data):
    client = MPUClient(method or fixed(), **{"forget": FORGET, "retain": RETAIN} | data)
    return client.run(copies, updates)


def answer(scale=1e-3, copies="out", updates="updates"):
    """Updates from a client that knows only the documented format."""
    shutil.rmtree(updates, ignore_errors=True)
    for folder in sorted(Path(copies).iterdir()):
        manifest = json.loads((folder / "mpu.json").read_text())
        target = Path(updates) / folder.name
        target.mkdir(parents=True, exist_ok=True)
        change = {name: scale * t for name, t in load_file(folder / "model.safetensors").items()}
        save_file(change, target / "update.safetensors")
        manifest["format"] = "lightning-unlearn-mpu-update"
        manifest["files"] = {"update.safetensors": file_digest(target / "update.safetensors")}
        (target / "mpu.json").write_text(json.dumps(manifest))


def edit_json(path, **fields):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | fields))


def sign_again(folder):
    """As a sender would who means what is in the files."""
    folder = Path(folder)
    files = {p.name: file_digest(p) for p in folder.iterdir() if p.name != "mpu.json"}
    edit_json(folder / "mpu.json", files=files)


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def logits(model):
    with torch.no_grad():
        return model(FORGET[0]["input_ids"]).logits


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)
