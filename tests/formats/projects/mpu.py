"""An MPU server with an applied round, and an open one whose copies and updates are on disk."""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from lightning_unlearn import Store
from lightning_unlearn.methods import GradientAscent
from lightning_unlearn.mpu import MPUClient, MPUServer
from tests.formats.projects.training import outcome

SHAPE = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
STEPS = {"max_steps": 2, "step_size": 0.02, "optimizer": "sgd"}


def server():
    torch.manual_seed(0)
    return MPUServer(LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **SHAPE)), "store")


def answer(updates):
    torch.manual_seed(1)
    forget, retain = ([{"input_ids": torch.randint(20, (3, 8))}] for _ in range(2))
    method = GradientAscent(goal=None, max_utility_drop=None, **STEPS)
    MPUClient(method, forget=forget, retain=retain).run("copies", updates)


def tensors_in(folder):
    return {
        f"{path.parent.name}/{name}": hashlib.sha256(tensor.numpy().tobytes()).hexdigest()
        for path in Path(folder).glob("*/update.safetensors")
        for name, tensor in load_file(path).items()
    }


class MPU:
    def make(self):
        server().publish("copies", subjects=["ann"], unknown="record")
        answer("updates")
        server().apply("updates")
        server().publish("copies", subjects=["bob"], unknown="record")
        answer("updates")
        assert [request.status for request in Store("store").requests()] == ["done", "pending"]

    def resume(self):
        answer("own updates")
        assert tensors_in("own updates") == tensors_in("updates") != {}
        applied = outcome(server().apply("updates"))
        # A new round has a new secret, so its bits are its own.
        server().publish("copies")
        answer("updates")
        following = server().apply("updates")
        return {"pending": applied, "next": [following.status, following.weights_before]}
