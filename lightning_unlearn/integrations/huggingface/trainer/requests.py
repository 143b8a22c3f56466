"""Serving a request for a Trainer's model, through the same loop as a Lightning one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.tasks import task_for
from lightning_unlearn.integrations.huggingface.trainer.checks import check_against_record
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.fit import (
    KIND,
    Redo,
    TrainerFit,
)
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import (
    AsLightning,
    lightning_trainer,
)
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.methods import Retrain, resolve_method
from lightning_unlearn.methods.base import Work
from lightning_unlearn.methods.exact import FitWork
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.numbers import without
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.patching import patched
from lightning_unlearn.training.randomness import isolated
from lightning_unlearn.training.recorded_fit import RANDOM
from lightning_unlearn.training.stored_weights import (
    copied,
    put_weights,
    read_file,
    state_of,
)
from lightning_unlearn.training.tracking import Tracking

Refit = Callable[[Store, Redo], TrainerFit]
"""Runs the Trainer as it was when it was built."""


def serve(
    trainer: Any, tracking: Tracking, refit: Refit, ids: Any, method: Any, **options: Any
) -> UnlearnResult:
    if given := sorted(options.keys() & {"model", "train_dataloaders", "datamodule"}):
        raise UnlearnError(
            f"{given[0]}= cannot be used here: a request works on the Trainer's own model and "
            "train_dataset. Build the Trainer with them."
        )
    chosen = resolve_method("retrain" if method is None else method)
    train, validation = loaders_of(trainer)
    if isinstance(chosen, Retrain):
        if method is None and options.get("forget") is not None:
            raise UnlearnError(
                "forget= serves approximate methods, and those are never the default. Name one, "
                "as in method='npo', or pass ids to retrain."
            )
        chosen = _Retrain(chosen.start)
        chosen.trainer, chosen.refit = trainer, refit
    elif chosen.guarantee == "exact":
        raise UnlearnError(
            f"method={chosen.name!r} needs a model that was fitted in shards, which "
            "transformers.Trainer cannot do. Use 'retrain', or fit an HFModule with SISACallback."
        )
    elif options.get("task") is None:
        options["task"] = task_for(trainer.model, trainer.processing_class)
    data: dict[str, Any] = {"train_dataloaders": train, "val_dataloaders": validation or None}
    loop = UnlearnLoop(lightning_trainer(trainer, tracking))
    result = loop.run(ids, method=chosen, model=AsLightning(trainer.model), **data | options)
    result.model = None if result.model is None else trainer.model
    return result


@dataclass
class _Retrain(Retrain):
    def __post_init__(self) -> None:
        # No fields, since those go into the receipt.
        self.trainer: Any = None
        self.refit: Refit

    def prepare(self, job: Job) -> Work:
        return _RefitWork(job, self, afresh=self.start == "given")


class _RefitWork(FitWork):
    kinds = (KIND,)
    method: _Retrain

    def check(self) -> None:
        job = self.job
        self.choose_start()
        if not self.afresh:
            check_against_record(job, self.method.trainer, self.start)
        self.settle()
        lineage, runs = job.store.lineage, job.trained_runs
        self.service.samples_full = sum(run.samples_trained for run in runs)
        used = lineage.used(runs[-1])
        share = len(without(used, job.erased.samples)) / max(len(used), 1)
        self.service.samples_retrained = round(self.service.samples_full * share)

    def train(self) -> Model:
        job, trainer = self.job, self.method.trainer
        random = None if self.afresh else read_file(job.store, job.record, RANDOM)["global"]
        redo = Redo(self.request, job.record, self.parents, self.inherited, random)
        # The Trainer would overwrite the user's checkpoints, and delete the older ones.
        folder = Path(trainer.args.output_dir) / f"request-{self.request}"
        own = {"output_dir": str(_unused(folder)), "push_to_hub": False}
        before = copied(state_of(job.module))
        try:
            put_weights(job.module, self.start.state)
            with isolated(), patched(trainer.args, **own), patched(trainer, model_init=None):
                fit = self.method.refit(job.store, redo)
        finally:
            # The model gets the new weights only when they are published.
            put_weights(job.module, before)
        self.service.weights_after = fit.weights
        runs = job.store.lineage.runs(fit.model)
        self.service.samples_retrained = sum(run.samples_trained for run in runs)
        return fit.model


def _unused(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in count(2))
    return next(path for path in chain([folder], numbered) if not path.exists())
