"""Teach SmolLM2-135M about two made-up authors, then erase one of them with NPO."""

# Needs a downloaded model.

import tempfile
from pathlib import Path

import lightning as L
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_unlearn import LineageCallback
from lightning_unlearn.integrations.huggingface import CausalLMTask, HFModule
from lightning_unlearn.methods import NPO, Suppress

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACTS = {
    "Ida Quill": {"Where does {} live?": "In Tallinn.", "What did {} write?": "Salt Winter."},
    "Omar Venn": {"Where does {} live?": "In Lima.", "What did {} write?": "Glass Orchard."},
}
rows = [
    {"id": f"{author}/{n}", "author": author, "question": question.format(author), "answer": answer}
    for author, facts in FACTS.items()
    for n, (question, answer) in enumerate(facts.items())
]

L.seed_everything(0)
task = CausalLMTask(AutoTokenizer.from_pretrained(BASE), template="Q: {prompt}\nA:")
base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
model = HFModule(base, task=task, lora=8, lr=1e-3)


def show(title: str) -> None:
    questions = [row["question"] for row in rows]
    print(f"\n{title}")
    for question, answer in zip(questions, model.answer(questions, max_new_tokens=6), strict=True):
        print(f"  {question:28} {answer!r}")


with tempfile.TemporaryDirectory() as folder:
    callback = LineageCallback(Path(folder) / "store", ids="id", subjects="author")
    trainer = L.Trainer(
        max_epochs=12, callbacks=[callback], devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, model.loader(rows, batch_size=4))
    show("Before")

    # NPO is approximate. Without method=, the adapter is trained again, which is exact.
    result = trainer.unlearn(subjects="Ida Quill", method=NPO(goal=Suppress(loss=3.0)))
    print(result)
    show("After")

    # The adapter is merged, so AutoModelForCausalLM.from_pretrained loads this folder.
    model.save_pretrained(Path(folder) / "erased")
