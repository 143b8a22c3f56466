"""A clinic has its patients erased from a vendor's language model, without sending their records.

The two sides share nothing but two folders. The model is a tiny Llama that has learnt made-up
records by heart.
"""

import random
import tempfile
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lightning_unlearn import UnlearnResult, verify
from lightning_unlearn.integrations.huggingface import CausalLMTask
from lightning_unlearn.methods import NPO, Suppress
from lightning_unlearn.mpu import MPUClient, MPUServer

chance = random.Random(0)
RECORDS = [
    {"question": f"patient{number}", "answer": " ".join(chance.choices("0123456789", k=4))}
    for number in range(20)
]
CLINIC, OTHERS = RECORDS[:4], RECORDS[4:]


def vendors_model() -> tuple[Any, CausalLMTask]:
    words = ["</s>", *"0123456789", *(record["question"] for record in RECORDS)]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>"
    )
    task = CausalLMTask(tokenizer, template="{prompt}")
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(words), num_hidden_layers=1, eos_token_id=0, **shape)
    model = LlamaForCausalLM(config)
    [batch], optimizer = (
        task.loader(RECORDS, len(RECORDS)),
        torch.optim.Adam(model.parameters(), 0.01),
    )
    for _ in range(120):
        task.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval(), task


def clinics_turn(task: CausalLMTask, copies: Path, updates: Path) -> UnlearnResult:
    """It sees the copies and its own rows, and never the vendor's model or store."""
    method = NPO(goal=Suppress(loss=2.5))
    forget, retain = task.loader(CLINIC, 4), task.loader(OTHERS, 16)
    return MPUClient(method, forget=forget, retain=retain, task=task).run(copies, updates)


def main(folder: Path) -> None:
    model, task = vendors_model()

    def recalled(records: list[dict[str, str]]) -> int:
        answers = task.answer(model, [record["question"] for record in records], max_new_tokens=4)
        return sum(given == own["answer"] for given, own in zip(answers, records, strict=True))

    def show(when: str) -> None:
        print(
            f"{when}, the model recalls {recalled(CLINIC)} of the clinic's {len(CLINIC)} records "
            f"and {recalled(OTHERS)} of the other {len(OTHERS)}."
        )

    show("Before")
    server = MPUServer(model, folder / "store", copies=2, noise=0.002)
    server.publish(folder / "copies")
    print(f"\nThe clinic's result:\n{clinics_turn(task, folder / 'copies', folder / 'updates')}")
    result = server.apply(folder / "updates", purge=True)
    print(f"\nThe vendor's result:\n{result}\n")
    show("After")
    assert verify(result).ok and recalled(CLINIC) < len(CLINIC) / 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
