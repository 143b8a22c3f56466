"""Every approximate method at its default settings, beside the untouched and the retrained model.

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
import zlib
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from memorised_cnn import FEW, Data, loader, original, retrained, trainer
from torch import Tensor, nn
from torch.utils.data import Subset

from lightning_unlearn import UnlearnLoop, evaluate
from lightning_unlearn.functional.gradients import Vector, blend, inner, unit
from lightning_unlearn.methods import (
    SCRUB,
    SSD,
    Context,
    FineTune,
    GradientAscent,
    InfluenceUpdate,
    NegGradPlus,
    OrthoGrad,
    SalUn,
)
from lightning_unlearn.methods._approximate.monitor import Monitor
from lightning_unlearn.methods._approximate.search import Direction

SEEDS = (0, 1, 2)
GOALS = {"random": "match_unseen", "class": "suppress"}
RETAINED = ("500", "all", "proxy")
BASELINES = ("untouched", "retrained")
COLUMNS = {
    "uis": ("UIS", "{:.3f}"),
    "forget_accuracy": ("Forget", "{:.1%}"),
    "test_accuracy": ("Test", "{:.1%}"),
    "retraining_gap": ("Gap", "{:.1%}"),
    "mia_auc": ("AUC", "{:.3f}"),
    "gme_top_accuracy": ("GME", "{:.0%}"),
    "relearn_accuracy": ("Relearnt", "{:.0%}"),
    "seconds": ("Seconds", "{:.1f}"),
}
Figures = dict[str, Any]


@dataclass
class MeanProjection(OrthoGrad):
    """OrthoGrad's step, but orthogonal only to the retain batch's mean gradient."""

    name = "mean_projection"

    def directions(self, context: Context, monitor: Monitor) -> Direction:
        def direction(forget: Any, retain: Any) -> Vector:
            ascent = unit(context.gradient(context.loss(forget)))
            descent = context.gradient(context.loss(retain))
            mean = unit(descent)
            return self.weigh(descent, blend(1, ascent, -inner(ascent, mean), mean))

        return direction


METHODS = {
    "OrthoGrad": OrthoGrad(),
    "mean projection": MeanProjection(),
    "NegGradPlus": NegGradPlus(),
    "GradientAscent": GradientAscent(),
    "ascent, no guard": GradientAscent(max_utility_drop=None),
    "FineTune": FineTune(),
    "InfluenceUpdate": InfluenceUpdate(),
    "SCRUB": SCRUB(),
    "SSD": SSD(),
    "SalUn": SalUn(),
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


class Bench:
    def __init__(self, cache: Path) -> None:
        self.cache, self.data = cache, Data()
        self._originals = [Remembering(original(cache, self.data, seed)) for seed in SEEDS]
        self._twins = {
            case: [Remembering(retrained(cache, self.data, case, seed)[0]) for seed in SEEDS]
            for case in GOALS
        }

    def figures(self, case: str, retained: str, name: str, seed: int) -> Figures:
        uses_retain = name in METHODS and METHODS[name].needs_retain
        parts = (case, name, retained, seed) if uses_retain else (case, name, seed)
        path = self.cache / "runs" / f"{'-'.join(map(str, parts))}.json"
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            path.write_text(json.dumps(self._measure(case, retained, name, seed)))
        return dict(json.loads(path.read_text()))

    def request(self, case: str, retained: str, method: Any, seed: int) -> tuple[Any, float]:
        data = self.data
        kept = data.kept(case, FEW if retained == "500" else None, seed)
        model = original(self.cache, data, seed)
        with tempfile.TemporaryDirectory() as folder:
            loop, start = UnlearnLoop(trainer(folder)), time.process_time()
            result = loop.run(
                method=replace(method, goal=GOALS[case], seed=seed),
                model=model,
                forget=loader(Subset(data.images, data.forget[case])),
                retain=loader(data.proxy(case, seed) if retained == "proxy" else kept),
                val_dataloaders=loader(data.held_out),
            )
            return result, time.process_time() - start

    def _measure(self, case: str, retained: str, name: str, seed: int) -> Figures:
        twins = [*self._twins[case]]
        if name == "untouched":
            model, seconds = original(self.cache, self.data, seed), 0.0
        elif name == "retrained":
            model, seconds = retrained(self.cache, self.data, case, seed)
            # Judged against the other two, since it would match itself.
            del twins[seed]
        else:
            result, seconds = self.request(case, retained, METHODS[name], seed)
            if result.status != "done":
                return {"met": False, "seconds": seconds, "notes": result.notes}
            model = result.model
        judged = self._judge(case, model, self._originals[seed], twins)
        return {"met": True, "seconds": seconds, **judged}

    def _judge(
        self, case: str, model: nn.Module, before: nn.Module, references: list[Remembering]
    ) -> Figures:
        images = self.data.images
        sets = {
            "forget": images[self.data.forget[case]],
            # Drawn apart from the 500 that a method is given, so that it favours none.
            "retain": images[self.data.kept(case, 1000, seed=len(SEEDS)).indices],
            "test": self.data.test.tensors,
        }
        batches: dict[str, Any] = {
            name: list(zip(x.split(128), y.split(128), strict=True))
            for name, (x, y) in sets.items()
        }
        evaluation = evaluate(
            model, **batches, original=before, retrained=references, resamples=200
        )
        # Without the references, which would be attacked again for every run.
        attacked = evaluate(
            model, **batches | {"test": batches["test"][:1]}, relearning=True, resamples=200
        )
        metrics = evaluation.metrics | {"relearn_accuracy": attacked.metrics["relearn_accuracy"]}
        if case == "class":
            metrics["test_accuracy"] = metrics["kept_classes_accuracy"]
        return {"verdict": evaluation.verdict.outcome, **metrics}


def table_row(name: str, runs: list[Figures]) -> str:
    """Means over the seeds that met the goal. The others published nothing."""
    met = [run for run in runs if run["met"]]
    cells = [name, "" if name in BASELINES else f"{len(met)}/{len(runs)}"]
    for key, (_, form) in COLUMNS.items():
        values = [run[key] for run in met or runs if key in run]
        cells.append(form.format(fmean(values)).rstrip("%") if values else "")
    passed = sum(run["verdict"] == "indistinguishable" for run in met)
    cells.append(f"{passed}/{len(met)}" if met else "")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, default=Path("methods-benchmark"))
    parser.add_argument("--cases", nargs="+", choices=GOALS, default=GOALS)
    parser.add_argument("--retained", nargs="+", choices=RETAINED, default=RETAINED)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    options.cache.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.cache)
    titles = ["Method", "Met", *(title for title, _ in COLUMNS.values()), "Passed"]
    for case, retained in product(options.cases, options.retained):
        print(f"\nForget: {case}. Retained: {retained}.\n")
        print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
        for name in (*BASELINES, *options.methods):
            runs = [bench.figures(case, retained, name, seed) for seed in SEEDS]
            print(table_row(name, runs), flush=True)


if __name__ == "__main__":
    main()
