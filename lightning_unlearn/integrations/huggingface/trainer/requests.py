"""Serving a request for a Trainer's model, through the same loop as a Lightning one."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.integrations.huggingface.tasks import task_for
from lightning_unlearn.integrations.huggingface.trainer.data import loaders_of
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import lightning_trainer
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.methods import SISA, Method, Retrain, resolve_method
from lightning_unlearn.requests import UnlearnResult

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached


def serve(
    attached: Attached, ids: Any, method: str | Method | None, **options: Any
) -> UnlearnResult:
    trainer = attached.trainer
    if given := sorted(options.keys() & {"model", "train_dataloaders", "datamodule"}):
        raise UnlearnError(
            f"{given[0]}= cannot be used here: a request works on the Trainer's own model and "
            "train_dataset. Build the Trainer with them."
        )
    chosen = resolve_method(attached.default_method if method is None else method)
    rows = attached.rows_as_for(attached.recorded_model())
    rows.require_aligned(attached.tracker.id_columns.ids)
    train, validation = loaders_of(rows)
    if isinstance(chosen, Retrain) or (isinstance(chosen, SISA) and attached.tracker.sharding):
        if method is None and options.get("forget") is not None:
            raise UnlearnError(
                "forget= serves approximate methods, and those are never the default. Name one, "
                "as in method='npo', or pass ids to retrain."
            )
        own = _Retrain(chosen.start) if isinstance(chosen, Retrain) else _SISA()
        own.attached, chosen = attached, own
    elif chosen.guarantee == "exact":
        raise UnlearnError(
            f"method={chosen.name!r} needs a model that was fitted in shards, which "
            "HFLineageCallback does not do. Use 'retrain', or train with HFSISACallback."
        )
    elif options.get("task") is None:
        processor: Any = trainer.processing_class
        options["task"] = task_for(model_of(trainer), processor)
    defaults: dict[str, Any] = {"train_dataloaders": train, "val_dataloaders": validation or None}
    if not attached.tracker.recipe:
        defaults["max_missing"] = 0
    loop = UnlearnLoop(lightning_trainer(trainer, attached.tracker))
    result = loop.run(ids, method=chosen, model=attached.stand_in(), **defaults | options)
    result.model = None if result.model is None else model_of(trainer)
    return result


@dataclass
class _Retrain(Retrain):
    def __post_init__(self) -> None:
        # No field, since those go into the receipt.
        self.attached: Attached

    def redo(self, job: Job) -> Redo:
        return self.attached.redo(job, afresh=self.start == "given", everything=True)


@dataclass
class _SISA(SISA):
    def __post_init__(self) -> None:
        self.attached: Attached

    def redo(self, job: Job) -> Redo:
        return self.attached.redo(job, afresh=False, everything=False)
