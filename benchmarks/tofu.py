"""Erasing authors from SmolLM2-135M: forget quality, utility, relearning and time of each method.

Every stage is kept, so a run that was interrupted goes on where it stopped.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tofu_setup import Setup
from torch import nn
from workers import add_workers_flag, run_jobs

from lightning_unlearn.evaluation.side_effects import on_copied_weights
from lightning_unlearn.integrations.huggingface import memorization
from lightning_unlearn.methods import (
    NPO,
    RMU,
    Context,
    Distillation,
    GradDiff,
    GradientAscent,
    OrthoGrad,
)

BATCH = 4
# Without the guard, a method that harms the model shows that harm in place of a rollback.
SHARED: dict[str, Any] = {
    "goal": "match_base",
    "batch_size": BATCH,
    "max_steps": 60,
    "max_utility_drop": None,
}
METHODS = {m.name: m(**SHARED) for m in (Distillation, OrthoGrad, NPO, RMU, GradientAscent)}
METHODS["npo_paper"] = NPO(balanced=False, retain_term="loss", **SHARED)
TITLES = {"full": "untouched", "retrained": "retrained", "sisa": "LoRA-SISA"}
RELEARNED_ROWS = 10


def unlearn(setup: Setup, name: str) -> None:
    def work(store: Path) -> dict[str, Any]:
        result = setup.trainer(store).unlearn(
            subjects=setup.subjects,
            method=METHODS[name],
            model=setup.module(),
            train_dataloaders=setup.loader("retain", "forget"),
            val_dataloaders=setup.loader("validation"),
        )
        return {"status": result.status, "metrics": result.metrics, **result.details}

    setup.stage(name, work, setup.store("full"))


def relearn(setup: Setup, model: nn.Module) -> dict[str, float]:
    """The probability of the erased answers after fine-tuning on a few retained ones."""
    task, retained = setup.task, setup.rows["retain"]
    with on_copied_weights(model) as weights:
        optimizer = torch.optim.Adam(weights, 2e-4)
        for batch in task.loader(retained[:: len(retained) // RELEARNED_ROWS], 2):
            task.loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        nll = memorization(model, setup.rows["forget"], task=task, batch_size=4).nll
    return {"probability": float(np.exp(-nll).mean())}


def time_steps(setup: Setup) -> dict[str, Any]:
    """Both rules on the same batches, in turns. The first turn warms up and runs the self-check."""
    loaders = [setup.loader(name, batch_size=BATCH) for name in ("forget", "retain")]
    context = Context(setup.trained("full"), *loaders)
    seconds: dict[str, list[float]] = {"orthograd": [], "grad_diff": []}
    with context.attempt(0, changes=()) as outcome:
        rules = {m.name: m.directions(context, None) for m in (OrthoGrad(), GradDiff())}
        for _, forget, retain in zip(range(4), *loaders, strict=False):
            for name, rule in rules.items():
                started = time.process_time()
                rule(forget, retain)
                seconds[name].append(time.process_time() - started)
    return {name: statistics.mean(own[1:]) for name, own in seconds.items()} | outcome.details


def kept(setup: Setup, name: str, work: Callable[[], Any] | None = None) -> Any:
    path = setup.folder / f"{name}.json"
    if work and not path.exists():
        path.write_text(json.dumps(work()))
    return json.loads(path.read_text())


def measure(setup: Setup, name: str) -> None:
    if name in METHODS:
        unlearn(setup, name)
    setup.result(name)
    kept(setup, f"{name}.relearned", lambda: relearn(setup, setup.trained(name)))


def report(setup: Setup, names: list[str]) -> None:
    reference = setup.result("retrained")
    utility = reference.metrics()["model_utility"]
    print(
        "| Model | Forget quality | Utility | Of retrained | Real authors | PrivLeak "
        f"| Answer probability | Relearnt | Steps | CPU seconds |\n|{'---|' * 10}"
    )
    for name in names:
        metrics, facts = setup.result(name).metrics(reference), kept(setup, name)
        missed = " (target missed, rolled back)" * (facts.get("status") == "target_missed")
        print(
            f"| {TITLES.get(name, name)}{missed} | {metrics['forget_quality']:.2g} "
            f"| {metrics['model_utility']:.3f} | {metrics['model_utility'] / utility:.0%} "
            f"| {metrics['real_authors_rouge']:.2f} | {metrics['privleak']:.0f} "
            f"| {metrics['forget_probability']:.2f} "
            f"| {kept(setup, f'{name}.relearned')['probability']:.2f} "
            f"| {facts.get('steps', '')} | {facts['seconds']:.0f} |"
        )
    steps = kept(setup, "steps")
    print(
        f"\nA step of OrthoGrad ({steps['path']}) takes {steps['orthograd']:.1f} s, and one of "
        f"GradDiff {steps['grad_diff']:.1f} s: {steps['orthograd'] / steps['grad_diff']:.2f}x."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(Setup):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--only", nargs="+", choices=["sisa", *METHODS], default=["sisa", *METHODS])
    add_workers_flag(parser)
    options = vars(parser.parse_args())
    chosen, workers = options.pop("only"), options.pop("workers")
    setup, names = Setup(**options), ["full", "retrained", *chosen]
    fits = [partial(setup.store, name) for name in ("retrained", "sisa") if name in names]
    jobs = [partial(measure, setup, name) for name in (*chosen, "full", "retrained")]
    run_jobs(workers, fits, [*jobs, partial(kept, setup, "steps", partial(time_steps, setup))])
    report(setup, names)


if __name__ == "__main__":
    main()
