"""From a Trainer and some ids to a request and a method."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_unlearn._arguments import real_number
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.tracker import Tracker, tracker_of
from lightning_unlearn._lightning.internals import spawns
from lightning_unlearn._lightning.launchers import on_every_rank
from lightning_unlearn._lightning.packages import from_package_of, require_supported_strategy
from lightning_unlearn._lightning.result_modes import evaluate_until_next_fit, modes_as_for_a_fit
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._trainer_work import TrainerWork, adopt_from_store
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods import Method, resolve_method
from lightning_unlearn.requests import Erasure, Unknown, UnlearnResult, serve
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store.ids import distinct_ids


class UnlearnLoop:
    """Serves erasure requests with a Trainer's settings. ``trainer.unlearn`` forwards to it."""

    def __init__(self, trainer: Trainer) -> None:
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
        unknown: Unknown = "raise",
        dry_run: bool = False,
        purge: bool = False,
        purge_remote: bool = False,
        waive: Collection[str] = (),
        check: bool = True,
        max_missing: float = 0.1,
        requests: Sequence[int] = (),
        receipts: bool = True,
        all_ranks: bool = False,
    ) -> UnlearnResult:
        """Remove samples from the model that the Trainer's callback names.

        Args:
            ids: The samples to erase. One bare id will do.
            subjects: People or sources, all of whose samples are erased.
            method: A name, or an instance from ``lightning_unlearn.methods``. By default it is the
                exact one that suits the model: ``"sisa"`` after SISA, else ``"retrain"``.
            model: The architecture, which is updated in place. By default, the last fit's module.
            task: The loss and the predictions, for an approximate method.
            train_dataloaders: The training data, with or without the erased rows. By default,
                that of the last fit.
            val_dataloaders: The validation data, likewise.
            datamodule: The data as a ``LightningDataModule``, in place of loaders.
            forget: The rows to forget, for an approximate method. By default they are found by id.
            retain: The rows to keep, likewise.
            unknown: ``"record"`` goes on past ids that the store never saw, and bars them.
            dry_run: Show the shards, the cost and the files, and change nothing.
            purge: Delete the user's own tainted checkpoints, instead of only listing them.
            purge_remote: Delete the recorded copies at URLs and in MLflow.
            waive: Checks to overrule, of ``"settings"``, ``"rows"`` and ``"starting_state"``.
            check: Compare a module and data that were built anew, without the rows, with all that
                the request reuses. Without that, ``result.isolation`` is ``"assumed"``.
            max_missing: The share of the recorded rows that may have vanished from the data, or
                changed, without a request. Above it, the call is refused.
            requests: In place of ids, the numbers of requests that ``Store.record`` has queued.
                One retraining serves them all, and each gets its own receipt.
            receipts: False leaves the requests pending, so that a later call for another model
                gives each of them one receipt for both.
            all_ranks: Under DDP, divide the rows of each step of an approximate method among the
                ranks. By default the first rank works alone.

        Returns:
            What was done, with the model to use from now on and the path of the receipt.

        Raises:
            UnlearnError: If an id is unknown, or the Trainer, the module or the data is not that of
                the recorded fit. The model is then unchanged.
        """
        trainer = self.trainer
        require_supported_strategy(trainer)
        chosen = None if method is None else resolve_method(method)
        if forget is not None and chosen is None:
            raise UnlearnError(
                "forget= serves approximate methods, and those are never the default. Name one, "
                "as in method='orthograd', or pass ids for an exact method."
            )
        tracker = tracker_of(trainer, model) or Tracker()
        sources = Sources(train_dataloaders, val_dataloaders, datamodule)
        if spawned := spawns(trainer):
            # The ranks are new processes, which remember no fit.
            model = tracker.module if model is None else model
            sources = sources.filled_from(tracker.sources)
        ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
        erasure = Erasure(
            ids, subjects, unknown, dry_run, purge, list(requests), receipts, purge_remote
        )
        given: dict[str, Any] = {"given_module": model, "given": sources}
        given |= {"findings": Findings(waive), "all_ranks": all_ranks}
        given |= {"task": task, "forget": forget, "retain": retain, "check": check}
        given["max_missing"] = real_number("max_missing", max_missing, 0, 1)
        with modes_as_for_a_fit(tracker.module if model is None else model):
            result = on_every_rank(trainer, _serve, {"erasure": erasure, "method": chosen, **given})
        if spawned and model is not None and not dry_run:
            tracker.module, tracker.sources = model, sources
            result.model = adopt_from_store(trainer, tracker, model)
            if result.best_checkpoint and (saver := trainer.checkpoint_callback):
                vars(saver)["best_model_path"] = str(result.best_checkpoint)
        if result.model is not None and not dry_run:
            evaluate_until_next_fit(result.model)
        return result


def _serve(
    trainer: Trainer, erasure: Erasure, method: Method | None, **given: Any
) -> UnlearnResult:
    """On one rank. ``given`` are the fields of the job that the caller supplies."""
    tracker = tracker_of(trainer, given["given_module"]) or Tracker()
    brings_rows = method is not None and method.guarantee != "exact" and given["forget"] is not None
    store = tracker.join(trainer, create=brings_rows)
    new_job = partial(Job, trainer, tracker, store, **given)
    work = TrainerWork(tracker, new_job, method, dry_run=erasure.dry_run)
    result = serve(store, erasure, work, ranks_of(store))
    result.copies = work.copies
    if not spawns(trainer):
        result.model = work.current
    return result
