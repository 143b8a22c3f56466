"""Serving a request for a Trainer's model, through the same loop as a Lightning one."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path
from typing import Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import Learner
from lightning_unlearn._learners.plain.redo import was_on_offer
from lightning_unlearn._learners.redo import Cost, Redo, Retrained
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._weights.stored import (
    copied,
    put_weights,
    read_file,
    state_of,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.tasks import task_for
from lightning_unlearn.integrations.huggingface.trainer.checks import check_against_record
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.fit import (
    KIND,
    RequestedTraining,
    TrainerFit,
)
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import (
    AsLightning,
    lightning_trainer,
)
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.methods import Retrain, resolve_method
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Store
from lightning_unlearn.store.numbers import without
from lightning_unlearn.store.roles import RANDOM

Refit = Callable[[Store, RequestedTraining], TrainerFit]
"""Runs the Trainer as it was when it was built."""


def serve(
    trainer: Any, tracker: Tracker, refit: Refit, ids: Any, method: Any, **options: Any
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
    loop = UnlearnLoop(lightning_trainer(trainer, tracker))
    result = loop.run(ids, method=chosen, model=AsLightning(trainer.model), **data | options)
    result.model = None if result.model is None else trainer.model
    return result


@dataclass
class _Retrain(Retrain):
    def __post_init__(self) -> None:
        # No fields, since those go into the receipt.
        self.trainer: Any = None
        self.refit: Refit

    def redo(self, job: Job) -> Redo:
        if job.record.kind != KIND:
            return Learner().redo(job, afresh=False, everything=True)
        return _TrainerRedo(job, self)


class _TrainerRedo(Redo):
    def __init__(self, job: Job, method: _Retrain) -> None:
        super().__init__(job, afresh=method.start == "given", everything=True)
        self.method = method

    def is_needed(self) -> bool:
        return was_on_offer(self.job)

    def check_set_up(self) -> None:
        if not self.afresh:
            check_against_record(self.job, self.method.trainer, self.origin.start)

    def plan(self) -> Cost:
        job = self.job
        used = job.store.lineage.used(job.trained_runs[-1])
        return Cost(round(job.visits * len(without(used, job.erased.samples)) / max(len(used), 1)))

    def train(self, request: int) -> Retrained:
        job, trainer = self.job, self.method.trainer
        random = None if self.afresh else read_file(job.store, job.record, RANDOM)["global"]
        redo = RequestedTraining(
            request, job.record, self.origin.parents, self.origin.inherited, random
        )
        # The Trainer would overwrite the user's checkpoints, and delete the older ones.
        folder = Path(trainer.args.output_dir) / f"request-{request}"
        own = {"output_dir": str(_unused(folder)), "push_to_hub": False}
        before = copied(state_of(job.module))
        try:
            put_weights(job.module, self.origin.start.state)
            with isolated(), patched(trainer.args, **own), patched(trainer, model_init=None):
                fit = self.method.refit(job.store, redo)
        finally:
            # The model gets the new weights only when they are published.
            put_weights(job.module, before)
        return Retrained(fit.model, fit.weights)


def _unused(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in count(2))
    return next(path for path in chain([folder], numbered) if not path.exists())
