"""SISA under TRL's SFTTrainer beside one plain LoRA: held-out loss, a request, and recording.

    python benchmarks/sisa_trainer.py [--rows 640] [--held-out 200] [--requests 3]

It tunes distilgpt2 in bfloat16 on short questions of Banking77, on one thread, and needs
LIGHTNING_UNLEARN_DATA. The held-out questions are from the test split. The learning rates were
chosen on other questions of the training split.

The baseline for a request is the time that the plain fit spent inside transformers' own train. All
of a fit's other time counts as recording, which for shards includes tokenising each stage's rows.
"""

import argparse
import csv
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from torch import nn

from lightning_unlearn import verify
from lightning_unlearn.integrations.huggingface import (
    HFLineageCallback,
    HFSISACallback,
    load_ensemble,
)
from lightning_unlearn.sisa.plan import Sharding, place

MODEL = "distilbert/distilgpt2"
SHARDS, SLICES, EPOCHS, RANK, BATCH = 8, 3, 3, 16, 8
PLAIN_RATE, SHARD_RATE = 1e-3, 6e-3
MOST_TOKENS = 15
Rows = list[dict[str, str]]


class Clock:
    """It adds up the time inside transformers' own ``Trainer.train``."""

    def __init__(self) -> None:
        self._seconds, train = 0.0, transformers.Trainer.train

        def timed_train(*args: Any, **kwargs: Any) -> Any:
            began, output = time.perf_counter(), train(*args, **kwargs)
            self._seconds += time.perf_counter() - began
            return output

        transformers.Trainer.train = timed_train

    def timed(self, action: Callable[[], Any]) -> tuple[Any, float, float]:
        """Its value, its seconds, and those of them that the Trainer trained."""
        self._seconds, began = 0.0, time.perf_counter()
        return action(), time.perf_counter() - began, self._seconds


def questions(split: str, count: int, tokenizer: Any) -> Rows:
    path = Path(os.environ["LIGHTNING_UNLEARN_DATA"], "banking77", f"{split}.csv")
    with path.open(encoding="utf-8", newline="") as file:
        texts = [row["text"].strip() for row in csv.DictReader(file)]
    short = [text for text in texts if len(tokenizer(text).input_ids) <= MOST_TOKENS]
    random.Random(0).shuffle(short)
    return [{"id": f"q{number}", "text": text} for number, text in enumerate(short[:count])]


def base() -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)


def lora() -> peft.LoraConfig:
    return peft.LoraConfig(r=RANK, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)


def build(rows: Rows, tokenizer: Any, rate: float, callback: Any) -> Any:
    transformers.set_seed(0)
    settings = trl.SFTConfig(
        "runs",
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=BATCH,
        learning_rate=rate,
        pad_to_multiple_of=None,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        base(),
        settings,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora(),
        callbacks=[callback],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@torch.no_grad()
def loss_of(model: nn.Module, rows: Rows, tokenizer: Any) -> float:
    """The mean over all tokens, the closing one included."""
    texts, losses = sorted((row["text"] + tokenizer.eos_token for row in rows), key=len), []
    for first in range(0, len(texts), 16):
        batch = tokenizer(texts[first : first + 16], padding=True, return_tensors="pt")
        logits = model(**batch, use_cache=False).logits[:, :-1]
        counted = batch.attention_mask[:, 1:].bool()
        targets = batch.input_ids[:, 1:][counted]
        losses += [nn.functional.cross_entropy(logits[counted].float(), targets, reduction="none")]
    return torch.cat(losses).mean().item()


def served_loss(trainer: Any, rows: Rows, tokenizer: Any) -> float:
    """Of the saved adapter, as stock PEFT loads it."""
    trainer.save_model("adapter")
    return loss_of(peft.PeftModel.from_pretrained(base(), "adapter"), rows, tokenizer)


def spread_over_places(rows: Rows, count: int) -> list[str]:
    """Ids from each shard and each slice in turn, since those decide a request's cost."""
    ids = [row["id"] for row in rows]
    places = list(zip(*place(Sharding(SHARDS, SLICES), ids, [], None), strict=True))
    return [ids[places.index((number % SHARDS, number % SLICES))] for number in range(count)]


def measure(count: int, held_out_count: int, requests: int) -> None:
    tokenizer, clock = transformers.AutoTokenizer.from_pretrained(MODEL), Clock()
    tokenizer.pad_token = tokenizer.eos_token
    rows = questions("train", count, tokenizer)
    held_out = questions("test", held_out_count, tokenizer)
    print(f"untuned: loss {loss_of(base(), held_out, tokenizer):.3f}", flush=True)

    def fit(title: str, trainer: Any) -> tuple[float, float]:
        _, seconds, training = clock.timed(trainer.train)
        loss = served_loss(trainer, held_out, tokenizer)
        share = f"{seconds - training:.2f} s ({seconds / training - 1:.1%}) for recording"
        print(f"{title}: loss {loss:.3f}; fit {seconds:.1f} s, with {share}", flush=True)
        return loss, training

    def sharded(own: Rows) -> Any:
        callback = HFSISACallback("shards", shards=SHARDS, slices=SLICES, ids="id")
        return build(own, tokenizer, SHARD_RATE, callback)

    whole = HFLineageCallback("whole", ids="id")
    plain, retraining = fit("plain LoRA", build(rows, tokenizer, PLAIN_RATE, whole))
    merged, _ = fit("merged adapter", trainer := sharded(rows))
    ensemble = load_ensemble("shards", peft.get_peft_model(base(), lora()))
    together = loss_of(ensemble, held_out, tokenizer)
    print(f"ensemble: loss {together:.3f}")
    print(f"over plain: merged {merged / plain - 1:+.1%}, ensemble {together / plain - 1:+.1%}")

    def report(title: str, trainer: Any, ids: list[str]) -> Any:
        results, seconds, training = zip(
            *(clock.timed(lambda one=one: trainer.unlearn(one)) for one in ids), strict=True
        )
        mean, each = statistics.mean(seconds), ", ".join(f"{own:.1f}" for own in seconds)
        print(
            f"{title} ({results[-1].isolation}): {mean:.1f} s ({each}), of which "
            f"{statistics.mean(training):.1f} s are training; {retraining / mean:.1f}x faster than "
            f"retraining in {retraining:.1f} s",
            flush=True,
        )
        return results[-1]

    # After three requests or six, the last id is in the middle slice, whose cost is typical.
    *erased, _, last = spread_over_places(rows, requests + 2)
    report("a request", trainer, erased)
    trainer = sharded([row for row in rows if row["id"] not in (*erased, last)])
    result = report("a request with new objects", trainer, [last])
    print("replay of one stage:", verify(result, trainer=trainer, stages=1, require=["replay"]).ok)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=640)
    parser.add_argument("--held-out", type=int, default=200)
    parser.add_argument("--requests", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        measure(options.rows, options.held_out, options.requests)


if __name__ == "__main__":
    main()
