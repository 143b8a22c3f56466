"""From a Trainer and some ids to a request and a method."""

from collections.abc import Collection
from typing import Any, Literal

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods import Method, resolve_method
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.serving import Call, adopt_from_store, serve
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.launching import on_every_rank, spawns
from lightning_unlearn.training.packages import from_package_of, require_supported_strategy
from lightning_unlearn.training.tasks import Task
from lightning_unlearn.training.tracking import Tracking, tracking_of


class UnlearnLoop:
    """Serves erasure requests with a Trainer's settings. ``trainer.unlearn`` forwards to it."""

    def __init__(self, trainer: Any) -> None:
        from_package_of(trainer, "Trainer")
        self.trainer = trainer

    def run(
        self,
        ids: Any = (),
        *,
        subjects: Any = (),
        method: str | Method | None = None,
        model: nn.Module | None = None,
        task: Task | None = None,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        forget: Any = None,
        retain: Any = None,
        unknown: Literal["raise", "record"] = "raise",
        dry_run: bool = False,
        purge: bool = False,
        waive: Collection[str] = (),
    ) -> UnlearnResult:
        """Remove samples from the model that the Trainer's callback names.

        Args:
            ids: Samples to erase; one bare id will do.
            subjects: People or sources, all of whose samples are erased.
            method: A name, or an instance from ``lightning_unlearn.methods``. By default the exact
                one that the lineage allows: ``"sisa"`` after SISA, else ``"retrain"``.
            model: The architecture, updated in place. By default, the module of the last fit.
            task: The loss and predictions for an approximate method.
            train_dataloaders, val_dataloaders, datamodule: The data, with or without the erased
                rows. By default, that of the last fit.
            forget, retain: Loaders for an approximate method, in place of the lineage's.
            unknown: ``"record"`` goes on past ids that the store never saw, and bars them.
            dry_run: Show the shards, the cost and the files, and change nothing.
            purge: Delete the user's own tainted checkpoints, instead of only listing them.
            waive: Checks to overrule, of ``"settings"``, ``"rows"`` and ``"starting_state"``.
        """
        trainer = self.trainer
        require_supported_strategy(trainer)
        chosen = None if method is None else resolve_method(method)
        if forget is not None and chosen is None:
            raise UnlearnError(
                "forget= serves approximate methods, and those are never the default. Name one, "
                "as in method='orthograd', or pass ids for an exact method."
            )
        tracking = tracking_of(trainer, model) or Tracking()
        sources = Sources(train_dataloaders, val_dataloaders, datamodule)
        if spawned := spawns(trainer):
            # The ranks are new processes, which remember no fit.
            model = tracking.module if model is None else model
            sources = sources.filled_from(tracking.sources)
        call = Call(
            ids=distinct_ids(ids),
            subjects=distinct_ids(subjects, "subjects"),
            method=chosen,
            task=task,
            sources=sources,
            forget=forget,
            retain=retain,
            unknown=unknown,
            dry_run=dry_run,
            purge=purge,
            findings=Findings(waive),
        )
        result = on_every_rank(trainer, serve, {"call": call, "module": model})
        if spawned and model is not None and not dry_run:
            tracking.module, tracking.sources = model, sources
            result.model = adopt_from_store(trainer, tracking, model)
        return result
