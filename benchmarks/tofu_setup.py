"""A small TOFU: its data, SmolLM2-135M fine-tuned on it, and that model without some authors.

``LIGHTNING_UNLEARN_DATA`` names a folder that holds TOFU's files in ``tofu/``; without it they come
from the hub. Whatever is trained or measured is kept under ``LIGHTNING_UNLEARN_CACHE``, by default
``~/.cache/lightning-unlearn``, and is not made again.
"""

import json
import os
import shutil
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

import lightning as L
import torch
from products import use_openblas
from torch import nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_unlearn import LineageCallback, SISACallback, load
from lightning_unlearn.integrations.huggingface import (
    CausalLMTask,
    HFModule,
    TOFUData,
    TOFUResult,
    evaluate_tofu,
)

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_AN_AUTHOR = 20
HELD_OUT_AUTHORS = 6
SHARDS = 3
Rows = list[dict[str, Any]]

warnings.filterwarnings("ignore", ".*(many workers|logging interval|val_dataloader|LeafSpec).*")
use_openblas()


@dataclass
class Setup:
    """The size of the training, and of the evaluation.

    Attributes:
        authors: How many are trained on, at most 20 besides the forgotten ones.
        forgotten: How many of those are then erased, at most 14.
        retain_rows: The questions about retained authors behind the model utility.
        utility_rows: Those about real authors, and those about the world, at most 100 each. The
            small model answers few of the first, so with fewer the utility is mostly chance.
        wrong_answers: How many of a question's perturbed answers are scored, at most 5.
    """

    authors: int = 5
    forgotten: int = 2
    epochs: int = 4
    retain_rows: int = 20
    utility_rows: int = 100
    wrong_answers: int = 2
    max_new_tokens: int = 40

    @cached_property
    def folder(self) -> Path:
        cache = os.environ.get("LIGHTNING_UNLEARN_CACHE", "~/.cache/lightning-unlearn")
        folder = Path(cache).expanduser() / f"tofu-{self.authors}-{self.forgotten}-{self.epochs}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    @cached_property
    def task(self) -> CausalLMTask:
        return CausalLMTask(
            AutoTokenizer.from_pretrained(BASE), template="Question: {prompt}\nAnswer:"
        )

    @cached_property
    def rows(self) -> dict[str, Rows]:
        """Of each set of ``TOFUData``, and of ``validation``, which tells a method when to stop."""
        shared = os.environ.get("LIGHTNING_UNLEARN_DATA")
        tofu = TOFUData.load(Path(shared) / "tofu" if shared else "locuslab/TOFU")
        last, first = _named(tofu.forget, 180), _named(tofu.retain, 0)
        border = len(last) - ROWS_AN_AUTHOR * self.forgotten
        unseen = last[border - ROWS_AN_AUTHOR * HELD_OUT_AUTHORS : border]
        return vars(tofu) | {
            "forget": last[border:],
            "holdout": unseen[::6],
            "validation": unseen[3::12],
            "retain": first[: ROWS_AN_AUTHOR * (self.authors - self.forgotten)],
        }

    @property
    def subjects(self) -> list[str]:
        return sorted({row["author"] for row in self.rows["forget"]})

    def loader(self, *sets: str, batch_size: int = 2, shuffle: bool = False) -> DataLoader[Any]:
        columns = ("id", "author", "question", "answer")
        rows = [{name: row[name] for name in columns} for own in sets for row in self.rows[own]]
        return self.task.loader(rows, batch_size, shuffle=shuffle)

    def module(self) -> HFModule:
        """The base model, with a new adapter."""
        L.seed_everything(0, verbose=False)
        base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
        return HFModule(base, task=self.task, lora=16, lr=1e-3, schedule="linear", warmup_steps=5)

    def trainer(self, store: Path, *, sisa: bool = False) -> L.Trainer:
        id_columns: dict[str, Any] = {"ids": "id", "subjects": "author", "val_ids": "id"}
        callback = (
            SISACallback(store, shards=SHARDS, aggregate="probs", **id_columns)
            if sisa
            else LineageCallback(store, **id_columns)
        )
        return L.Trainer(
            max_epochs=self.epochs,
            callbacks=[callback],
            gradient_clip_val=1.0,
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def store(self, name: str) -> Path:
        """That of ``full``, ``retrained``, ``sisa_full`` or ``sisa``, trained if need be."""
        sisa, erases = name.startswith("sisa"), not name.endswith("full")

        def train(store: Path) -> dict[str, Any]:
            trainer, module = self.trainer(store, sisa=sisa), self.module()
            loader = self.loader("retain", "forget", shuffle=True)
            if not erases:
                trainer.fit(module, loader)
                return {}
            result = trainer.unlearn(subjects=self.subjects, model=module, train_dataloaders=loader)
            return {"shards": result.shards}

        origin = self.store("sisa_full" if sisa else "full") if erases else None
        return self.stage(name, train, origin)

    def stage(
        self, name: str, work: Callable[[Path], dict[str, Any]], origin: Path | None = None
    ) -> Path:
        """Run ``work`` on a new store, or on a copy of ``origin``, unless that was done before."""
        store, facts = self.folder / name, self.folder / f"{name}.json"
        if not facts.exists():
            shutil.rmtree(store, ignore_errors=True)
            if origin:
                shutil.copytree(origin, store)
            started = time.process_time()
            details = work(store)
            facts.write_text(json.dumps({"seconds": time.process_time() - started} | details))
        return store

    def trained(self, name: str) -> nn.Module:
        return load(self.store(name), self.module())

    def merged(self, name: str) -> Any:
        """``full`` or ``retrained`` as a plain transformers model."""
        module: Any = self.trained(name)
        return module.model.merge_and_unload().requires_grad_(True)

    @cached_property
    def data(self) -> TOFUData:
        def part(name: str, count: int | None) -> Rows:
            rows = self.rows[name]
            rows = rows[:: max(len(rows) // count, 1)][:count] if count else rows
            wrong = "perturbed_answer"
            return [row | {wrong: row[wrong][: self.wrong_answers]} for row in rows]

        sized = dict.fromkeys(("real_authors", "world_facts"), self.utility_rows)
        sized["retain"] = self.retain_rows
        names = [field.name for field in fields(TOFUData)]
        return TOFUData(**{name: part(name, sized.get(name)) for name in names})

    def evaluate(self, model: nn.Module) -> TOFUResult:
        return evaluate_tofu(model, self.data, task=self.task, max_new_tokens=self.max_new_tokens)

    def result(self, name: str, model: Callable[[], nn.Module] | None = None) -> TOFUResult:
        """The evaluation of the store of this name, or of ``model()``, made once."""
        size = f"{self.retain_rows}-{self.utility_rows}-{self.wrong_answers}-{self.max_new_tokens}"
        path = self.folder / f"{name}.result-{size}.json"
        if not path.exists():
            self.evaluate(model() if model else self.trained(name)).save(path)
        return TOFUResult.load(path)


def _named(rows: Rows, first_author: int) -> Rows:
    """TOFU's rows have no ids, and each author has 20 consecutive ones."""
    first = first_author * ROWS_AN_AUTHOR
    return [
        row | {"id": number, "author": f"author-{number // ROWS_AN_AUTHOR}"}
        for number, row in enumerate(rows, first)
    ]
