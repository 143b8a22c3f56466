"""Every classifier method at its defaults, beside retraining and the cheap rivals.

    python benchmarks/methods.py

Each run is a whole request with ``forget=`` and ``retain=``, timed from the call to the receipt.
It stops by 2,000 held-out training images, and is judged on the official test set against three
retrained models. Models and finished runs are kept in ``--cache``, so a stopped benchmark goes on
where it was; delete that folder to measure again.
"""

import argparse
import json
import logging
import tempfile
import time
import warnings
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from memorised_cnn import CNN, Data, fit, loader, original, retrained, trainer
from torch import Tensor, nn
from torch.utils.data import Subset

from lightning_unlearn import UnlearnLoop, evaluate
from lightning_unlearn.evaluation.calibrated_attack import calibrated_auc
from lightning_unlearn.methods import resolve_method

# No default was chosen on these seeds, or on this forget set.
SEEDS = (3, 4, 5)
BASELINES = ("nothing done", "retrained")
RIVALS = ("short fine-tune", "short retrain", "random reset")
RIVALS_VISITS, RESET_SHARE = 45_000, 0.7
OF_THE_ORTHOGRAD_PAPER = ("orthograd", "gdr_gma", "duck", "scar", "neggrad_plus")
METHODS = (
    "shrink_repair",
    *OF_THE_ORTHOGRAD_PAPER,
    *("amun", "scrub", "salun", "finetune", "gradient_ascent", "influence", "ssd"),
)
COLUMNS = {
    "uis": ("UIS", "{:.3f}"),
    "forget_accuracy": ("Forget", "{:.1%}"),
    "test_accuracy": ("Test", "{:.1%}"),
    "gme_top_accuracy": ("GME", "{:.0%}"),
    "attack_auc": ("Attack", "{:.3f}"),
    "relearn_accuracy": ("Relearnt", "{:.0%}"),
    "seconds": ("Seconds", "{:.1f}"),
}
Figures = dict[str, Any]


@dataclass(frozen=True)
class Table:
    case: str
    goal: str
    retained: int | None
    rows: tuple[str, ...]


TABLES = {
    "random": Table("random", "match_unseen", None, (*RIVALS, *METHODS)),
    "random-500": Table("random", "match_unseen", 500, ("shrink_repair", *OF_THE_ORTHOGRAD_PAPER)),
    "class-500": Table("class", "suppress", 500, ("short fine-tune", *METHODS)),
}


class Remembering(nn.Module):
    """A model that never changes, so each batch goes through it once in the whole benchmark."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.outputs: dict[int, Tensor] = {}

    def forward(self, images: Tensor) -> Tensor:
        key = zlib.crc32(images.contiguous().numpy().data)
        if key not in self.outputs:
            self.outputs[key] = self.model(images).detach()
        return self.outputs[key].clone()


def rival(name: str, start: CNN, kept: Subset[Any], seed: int) -> tuple[CNN, float]:
    """The original's own training script, cut short. It has no goal and no guard."""
    torch.manual_seed(200 + seed)
    model = CNN(epochs=round(RIVALS_VISITS / len(kept)))
    fresh = {"short fine-tune": 0.0, "short retrain": 1.0, "random reset": RESET_SHARE}[name]
    for new, old in zip(model.parameters(), start.parameters(), strict=True):
        new.data = torch.where(torch.rand_like(new) < fresh, new.data, old.data)
    return model, fit(model, kept)


class Bench:
    def __init__(self, cache: Path) -> None:
        self.cache, self.data = cache, Data()
        self._originals = {seed: Remembering(original(cache, self.data, seed)) for seed in SEEDS}
        self._twins = {
            case: {seed: Remembering(retrained(cache, self.data, case, seed)[0]) for seed in SEEDS}
            for case in self.data.forget
        }

    def figures(self, title: str, name: str, seed: int) -> Figures:
        table = TABLES[title]
        path = self.cache / "runs" / f"{table.case if name in BASELINES else title}-{name}-{seed}"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(self._measure(table, name, seed)))
        return dict(json.loads(path.read_text()))

    def _measure(self, table: Table, name: str, seed: int) -> Figures:
        twins = dict(self._twins[table.case])
        model, seconds = original(self.cache, self.data, seed), 0.0
        kept = self.data.kept(table.case, table.retained, seed)
        if name == "retrained":
            model, seconds = retrained(self.cache, self.data, table.case, seed)
            # Judged against the other two, since it would match itself.
            del twins[seed]
        elif name in RIVALS:
            model, seconds = rival(name, model, kept, seed)
        elif name in METHODS:
            result, seconds = self._request(table, name, model, kept, seed)
            if result.status != "done":
                return {"met": False, "seconds": seconds, "notes": result.notes}
        judged = self._judge(table.case, model, self._originals[seed], list(twins.values()))
        return {"met": True, "seconds": seconds, **judged}

    def _request(
        self, table: Table, name: str, model: CNN, kept: Subset[Any], seed: int
    ) -> tuple[Any, float]:
        method: Any = resolve_method(name)
        with tempfile.TemporaryDirectory() as folder:
            loop, start = UnlearnLoop(trainer(folder)), time.process_time()
            result = loop.run(
                method=replace(method, goal=table.goal, seed=seed),
                model=model,
                forget=loader(Subset(self.data.images, self.data.forget[table.case])),
                retain=loader(kept),
                val_dataloaders=loader(self.data.held_out),
            )
            return result, time.process_time() - start

    def _judge(
        self, case: str, model: nn.Module, before: nn.Module, references: list[Remembering]
    ) -> Figures:
        images = self.data.images
        sets = {
            "forget": images[self.data.forget[case]],
            # Drawn apart from the 500 that a method is given, so that it favours none.
            "retain": images[self.data.kept(case, 1000, seed=0).indices],
            "test": self.data.test.tensors,
        }
        batches: dict[str, Any] = {
            name: list(zip(x.split(250), y.split(250), strict=True))
            for name, (x, y) in sets.items()
        }
        fixed = Remembering(model)
        evaluation = evaluate(
            fixed, **batches, original=before, retrained=references, resamples=200
        )
        # Without the references, which would be attacked again for every run.
        attacked = evaluate(
            model, **batches | {"test": batches["test"][:1]}, relearning=True, resamples=100
        )
        metrics = evaluation.metrics | {
            "relearn_accuracy": attacked.metrics["relearn_accuracy"],
            "attack_auc": calibrated_auc(fixed, references, batches["forget"], batches["test"]),
        }
        if case == "class":
            metrics["test_accuracy"] = metrics["kept_classes_accuracy"]
        found = [check.metric for check in evaluation.verdict.checks if check.finding]
        return {"verdict": evaluation.verdict.outcome, "found": found, **metrics}


def table_row(name: str, runs: list[Figures]) -> str:
    """Means over the seeds that met the goal. The others published nothing."""
    met = [run for run in runs if run["met"]]
    cells = [f'`"{name}"`', f"{len(met)}/{len(runs)}"] if name in METHODS else [name, ""]
    for key, (_, form) in COLUMNS.items():
        values = [run[key] for run in met or runs if key in run]
        cells.append(form.format(fmean(values)).rstrip("%") if values else "")
    passed = sum(run["verdict"] == "indistinguishable" for run in met)
    cells.append(f"{passed}/{len(met)}" if met else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("methods-benchmark"))
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--rows", nargs="+", choices=(*RIVALS, *METHODS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    warnings.filterwarnings("ignore", module="lightning.pytorch")
    options.cache.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.cache)
    titles = ["Method", "Met", *(title for title, _ in COLUMNS.values()), "Passed"]
    for title in options.tables:
        print(f"\n{title}\n\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        rows = [name for name in TABLES[title].rows if name in (options.rows or [name])]
        for name in (*BASELINES, *rows):
            print(table_row(name, [bench.figures(title, name, seed) for seed in SEEDS]), flush=True)


if __name__ == "__main__":
    main()
