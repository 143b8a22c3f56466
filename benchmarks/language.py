"""Every method for language models at its defaults, beside retraining and cheap rivals.

    python -m benchmarks.language --work language-benchmark

An adapter on DistilGPT2 learns eight of TOFU's invented authors (Maini et al., MIT licence), and
one of them is erased. ``LIGHTNING_UNLEARN_DATA`` names a folder with TOFU's files in ``tofu/``;
without it they come from the hub. Each row of the table is kept in the work folder, so a second
call measures only what is new.
"""

import argparse
import json
import logging
import os
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_unlearn import LineageCallback
from lightning_unlearn.evaluation.membership import auc
from lightning_unlearn.evaluation.side_effects import on_copied_weights
from lightning_unlearn.integrations.huggingface import CausalLMTask, HFModule, memorization
from lightning_unlearn.integrations.huggingface.row_files import read_rows
from lightning_unlearn.methods import NPO, Context, Method, resolve_method
from lightning_unlearn.methods.approximate import GuidedMethod

BASE = "distilbert/distilgpt2"
AUTHORS, ROWS_AN_AUTHOR, WORDS, BATCH, EPOCHS, LR = 8, 20, 8, 5, 8, 2e-3
NAMES = "gradient_ascent grad_diff npo simnpo dpo rmu distillation orthograd"
NAMES += " undial wga satimp harry_potter neggrad_plus shrink_repair"
Rows = list[dict[str, Any]]


@dataclass
class ResetAndTrain(Method):
    """The cheap rivals: empty a share of the adapter, and train briefly on the retained rows."""

    share: float
    epochs: int = EPOCHS // 4

    def run(self, context: Context) -> None:
        for name, weight in context.parameters.items():
            if "lora_B" in name:
                weight.detach().mul_(torch.rand_like(weight) >= self.share)
        optimizer = torch.optim.AdamW(context.parameters.values(), LR / 2, weight_decay=0)
        for batch in (batch for _ in range(self.epochs) for batch in context.retain):
            optimizer.zero_grad()
            context.loss(batch).backward()
            optimizer.step()


METHODS: dict[str, Any] = {
    "retrain": "retrain",
    "short fine-tune": ResetAndTrain(0.0),
    "random reset": ResetAndTrain(0.5),
    "short retrain": ResetAndTrain(1.0),
    **{name: name for name in NAMES.split()},
    "npo as in the paper": NPO(balanced=False, retain_term="loss"),
}


def _tofu() -> Rows:
    """Only the last words of each text, since an answer begins by repeating its question."""
    shared = os.environ.get("LIGHTNING_UNLEARN_DATA")
    rows = read_rows(Path(shared) / "tofu" if shared else "locuslab/TOFU", "full")
    return [
        {part: " ".join(row[part].split()[-WORDS:]) for part in ("question", "answer")} | {"id": n}
        for n, row in enumerate(rows)
    ]


class Experiment:
    """The seed chooses the authors, and seeds the adapter's training."""

    def __init__(self, folder: Path, seed: int) -> None:
        self.folder, self.seed = folder / f"seed-{seed}", seed
        self.folder.mkdir(parents=True, exist_ok=True)
        tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>")
        self.task = CausalLMTask(tokenizer, template="{prompt}\n")
        rows, size = _tofu(), AUTHORS * ROWS_AN_AUTHOR
        self.trained_on, others = rows[seed * size :][:size], rows[-800:]
        self.validation = others[::27]
        self.sets = {
            "Erased": self.trained_on[:ROWS_AN_AUTHOR],
            "Retained": self.trained_on[ROWS_AN_AUTHOR::4],
            "Unseen": others[1::21],
        }

    def given(self, store: str) -> tuple[L.Trainer, dict[str, Any]]:
        L.seed_everything(self.seed, verbose=False)
        base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.bfloat16)
        trainer = L.Trainer(
            max_epochs=EPOCHS,
            callbacks=[LineageCallback(self.folder / store, ids="id", val_ids="id")],
            gradient_clip_val=1.0,
            limit_val_batches=0,
            accelerator="cpu",
            barebones=True,
        )
        return trainer, {
            "model": HFModule(base, task=self.task, lora=32, lr=LR, schedule="linear"),
            "train_dataloaders": self.task.loader(self.trained_on, BATCH, shuffle=True),
            "val_dataloaders": self.task.loader(self.validation, 15),
        }

    def losses(self, model: nn.Module, rows: Rows) -> list[float]:
        return memorization(model, rows, task=self.task).nll.tolist()

    def relearnt(self, model: nn.Module) -> list[float]:
        """The erased rows' losses after five steps on retained rows."""
        with on_copied_weights(model.eval()) as weights:
            optimizer = torch.optim.Adam(weights, LR / 10)
            for batch in self.task.loader(self.sets["Retained"][: 5 * BATCH], BATCH):
                self.task.loss(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
            return self.losses(model, self.sets["Erased"])

    def stage(
        self, name: str, store: str, work: Callable[[L.Trainer, dict[str, Any]], dict[str, Any]]
    ) -> dict[str, Any]:
        """What ``work`` returns, its CPU time, and the losses of the model that it leaves."""
        if not (kept := self.folder / f"{name}.json").exists():
            shutil.rmtree(self.folder / store, ignore_errors=True)
            if store != "store":
                shutil.copytree(self.folder / "store", self.folder / store)
            trainer, given = self.given(store)
            started = time.process_time()
            facts = work(trainer, given) | {"seconds": time.process_time() - started}
            if facts["status"] != "target_missed":
                model = given["model"]
                facts |= {title: self.losses(model, rows) for title, rows in self.sets.items()}
                facts["Relearnt"] = self.relearnt(model)
            kept.write_text(json.dumps(facts))
        return json.loads(kept.read_text())

    @cached_property
    def untouched(self) -> dict[str, Any]:
        def fit(trainer: L.Trainer, given: dict[str, Any]) -> dict[str, Any]:
            trainer.fit(**given)
            return {"status": "fitted"}

        return self.stage("untouched", "store", fit)

    @cached_property
    def base(self) -> dict[str, list[float]]:
        """The losses of a model that saw no author, by which the attack knows how hard a row is."""
        model = self.given("store")[1]["model"]
        return {title: self.losses(model, self.sets[title]) for title in ("Erased", "Unseen")}

    def unlearned(self, name: str, method: Any) -> dict[str, Any]:
        def erase(trainer: L.Trainer, given: dict[str, Any]) -> dict[str, Any]:
            ids = [row["id"] for row in self.sets["Erased"]]
            result = trainer.unlearn(ids, method=method, **given)
            facts = {"status": result.status, "steps": result.details.get("steps", "")}
            return facts | {"notes": result.notes, "attempted": result.metrics.get("attempted")}

        return self.stage(name, "request", erase)

    def line(self, name: str, facts: dict[str, Any]) -> str:
        if facts["status"] == "target_missed":
            cause = "harm" if facts["notes"][-1].startswith("Rolled back") else "steps"
            cells = [f"missed ({cause}) at {facts['attempted']['forget_loss']:.2f}", *[""] * 4]
        else:
            cells = [f"{np.mean(facts[title]):.2f}" for title in (*self.sets, "Relearnt")]
            gains = (np.subtract(self.base[title], facts[title]) for title in self.base)
            cells.append(f"{auc(*gains):.2f}")
        return (
            f"| {name} | {' | '.join(cells)} | {facts.get('steps', '')} | {facts['seconds']:.0f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the stages")
    parser.add_argument("--seed", type=int, default=1, help="the defaults were chosen on 0")
    parser.add_argument(
        "--unguarded", action="store_true", help="stop by the base's loss, and roll nothing back"
    )
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    experiment = Experiment(arguments.work, arguments.seed)
    titles = [*experiment.sets, "Relearnt", "Attack", "Steps", "Seconds"]
    print(f"| | {' | '.join(titles)} |\n|{'---|' * (len(titles) + 1)}")
    print(experiment.line("untouched", experiment.untouched), flush=True)
    for name in arguments.methods:
        method = resolve_method(METHODS[name])
        if arguments.unguarded and isinstance(method, GuidedMethod):
            name += ", unguarded"
            method = replace(method, goal="match_base", max_utility_drop=None)
        print(experiment.line(name, experiment.unlearned(name, method)), flush=True)


if __name__ == "__main__":
    main()
