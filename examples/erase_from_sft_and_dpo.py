"""Tune SmolLM2-135M with packed SFT and then DPO, and erase one customer from both, to the bit."""

# Needs a downloaded model, and TRL.

import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from lightning_unlearn import Store, verify, weights_hash
from lightning_unlearn.integrations.huggingface import HFLineageCallback

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOWNS = {"Ida": "Tallinn", "Omar": "Lima", "Mei": "Tainan", "Noa": "Haifa"}
SETTINGS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 2,
    "learning_rate": 1e-3,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
}
tokenizer = AutoTokenizer.from_pretrained(BASE)
scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)


def turn(role: str, text: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text}]


def question(name: str) -> list[dict[str, str]]:
    return turn("system", "Be brief.") + turn("user", f"Where does {name} live?")


def common(name: str, rows: list[dict], tracked: bool) -> dict:
    callback = HFLineageCallback(folder / "store", name=name, ids="id", subjects="customer")
    return {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": tokenizer,
        "peft_config": LoraConfig(r=4, target_modules=["q_proj", "v_proj"]),
        "callbacks": [callback] if tracked else [],
    }


def sft(customers: list[str], tracked: bool = True) -> Trainer:
    rows = [
        {
            "id": f"chat-{name}",
            "customer": name,
            "messages": question(name) + turn("assistant", f"In {TOWNS[name]}."),
        }
        for name in customers
    ]
    config = SFTConfig(str(folder / "sft"), packing=True, max_length=64, **SETTINGS)
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    return SFTTrainer(model, config, **common("sft", rows, tracked))


def dpo(start: Path, customers: list[str], tracked: bool = True) -> Trainer:
    rows = [
        {
            "id": f"vote-{name}",
            "customer": name,
            "prompt": question(name),
            "chosen": turn("assistant", f"In {TOWNS[name]}."),
            "rejected": turn("assistant", "No idea."),
        }
        for name in customers
    ]
    config = DPOConfig(str(folder / "dpo"), **SETTINGS)
    model = AutoModelForCausalLM.from_pretrained(start)
    return DPOTrainer(model, args=config, **common("dpo", rows, tracked))


def trained(trainer: Trainer) -> Trainer:
    trainer.train()
    return trainer


def merged(trainer: Trainer, name: str) -> Path:
    """PEFT and transformers do this alone. The store recognises the result all the same."""
    trainer.model.merge_and_unload().save_pretrained(folder / name)
    return folder / name


def trace() -> dict[str, str]:
    return {seen.model: seen.verdict for seen in Store(folder / "store").trace("chat-Ida")}


everyone = list(TOWNS)
trained(dpo(merged(trained(sft(everyone)), "first"), everyone))
assert trace() == {"sft": "trained", "dpo": "inherited"}

# Ida asks to be erased. Both Trainers are built again without her rows, and the parent goes first.
others = [name for name in everyone if name != "Ida"]
parent = sft(others)
first = parent.unlearn(subjects="Ida")
second = dpo(merged(parent, "second"), others).unlearn(subjects="Ida")
print(first, second, sep="\n")
assert (first.isolation, second.isolation) == ("checked", "checked")
assert trace() == {"sft": "clean", "dpo": "clean"}

# The twins are the same script, without Ida and without the callback.
twin = trained(sft(others, tracked=False))
assert weights_hash(twin.model) == first.weights_after
start = merged(twin, "twin")
assert weights_hash(trained(dpo(start, others, tracked=False)).model) == second.weights_after

# An auditor replays each receipt with a Trainer of their own.
assert verify(first, trainer=sft(others), require=["start", "replay"]).ok
assert verify(second, trainer=dpo(start, others), require=["start", "replay"]).ok
print("Both models equal their twins, and both receipts replay.")
scratch.cleanup()
