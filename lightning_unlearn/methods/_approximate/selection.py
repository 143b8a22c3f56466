"""Each model's forget, retain and held-out data: from the lineage, or as the user gave it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import loaders_in
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import learner_of
from lightning_unlearn._learners.record_checks import check_ids
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.evaluation.batches import as_batches
from lightning_unlearn.methods._approximate.row_finder import Chosen, RowFinder
from lightning_unlearn.store import RunRecord
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, union, within, without


@dataclass
class Share:
    """The data for one model, or for one member of an ensemble.

    Attributes:
        by_lineage: The ids vouch that the sets are apart.
        retains_all: ``retain`` is everything else that the model ever learned from here.
        newly_trained: Known samples in ``retain`` that it had not been trained on.
        steering: Known samples in ``held_out``, which decide when it stops.
    """

    shard: int | None
    forget: Any
    retain: Any
    held_out: Any
    by_lineage: bool = False
    retains_all: bool = False
    newly_trained: Numbers | None = None
    steering: Numbers | None = None


def untracked_share(job: Job, val_loaders: Any) -> Share:
    if job.forget is None:
        raise UnlearnError(
            f"No callback recorded the training of {job.tracker.name!r}, so ids cannot be turned "
            "into rows. Pass the samples themselves as forget=, with retain= and val_dataloaders=."
        )
    return Share(None, job.forget, job.retain, _first_loader(val_loaders))


def _first_loader(loaders: Any) -> Any:
    """Of several validation loaders, the first. A list of batches is one loader."""
    is_batch_list = isinstance(loaders, list | tuple) and not all(
        hasattr(loader, "dataset") for loader in loaders
    )
    return loaders if loaders is None or is_batch_list else loaders_in(loaders)[0]


class Selection:
    """For a tracked model.

    Attributes:
        targets: The samples of this request that the model holds, or may; never a packed row.
    """

    def __init__(self, job: Job, *, needs_retain: bool) -> None:
        self._job, self._needs_retain, self._lineage = job, needs_retain, job.store.lineage
        self._in_doubt = bool(self._lineage.gap(job.record))
        treated = job.store.journal.set(job.record.forgotten)
        suspects = job.own.samples if self._in_doubt else self._lineage.held(job.record, job.own)
        self.targets = without(job.store.registry.unpacked(suspects, job.own.samples), treated)

    def shares(self) -> list[Share]:
        job = self._job
        if self._fit_data is not None and (job.forget is None or job.retain is None):
            check_ids(job)
        given = None if job.forget is None else self._given_forget()
        wanted = self.targets if given is None else union([self.targets, given.samples])
        everyone = given is not None and not len(wanted)
        shares = []
        for shard in learner_of(job.record).members(job.record):
            runs = self._lineage.runs(job.record)
            runs = [run for run in runs if shard is None or run.shard in (shard, None)]
            own = wanted if shard is None else self._seen_by(runs, wanted)
            if shard is None or len(own) or everyone:
                shares.append(self._share(shard, runs, own, given))
        if not shares:
            raise UnlearnError(
                f"No member of {job.record.label!r} was trained on the rows in forget=. Check them."
            )
        return shares

    @cached_property
    def _fit_data(self) -> FitData | None:
        """None when the training data is gone, and forget= stands in for it."""
        job = self._job
        try:
            fit_data = job.fit_data
        except UnlearnError as error:
            if job.forget is None:
                raise UnlearnError(f"{error} If it is gone, pass forget= and retain=.") from None
            return None
        if job.val_loaders is not None and not fit_data.val:
            fit_data.add_validation(job.val_loaders)
        return fit_data

    @cached_property
    def _finder(self) -> RowFinder:
        visits = sum(run.samples_trained for run in self._lineage.runs(self._job.record))
        return RowFinder(self._job, self._fit_data, most_rows=visits)

    def _seen_by(self, runs: list[RunRecord], samples: Numbers) -> Numbers:
        job, lineage = self._job, self._lineage
        if self._in_doubt:
            return samples
        seen = [lineage.used(run) for run in runs]
        seen += [lineage.held_by_run(run, job.own) for run in runs]
        everything = union([*seen, lineage.inherited(job.record, job.own)])
        return within(samples, job.store.registry.unpacked(everything, samples))

    def _share(
        self, shard: int | None, runs: list[RunRecord], own: Numbers, given: Chosen | None
    ) -> Share:
        job = self._job
        trained = union(self._lineage.used(run) for run in runs)
        if given is None:
            forget = self._forget(own)
        elif shard is not None and given.complete:
            forget = self._finder.choose(given.loader, own).loader
        else:
            forget = given.loader
        barred = union([job.erased.samples, NO_NUMBERS if given is None else given.samples])
        retain, held_out = self._retain(without(trained, barred)), self._held_out(barred)
        return Share(
            shard,
            forget,
            retain.loader,
            held_out.loader,
            by_lineage=job.retain is None and (given is None or given.complete),
            retains_all=job.retain is None
            and not (self._in_doubt or job.record.recipe.get("inherited")),
            newly_trained=without(retain.samples, trained),
            steering=held_out.samples,
        )

    def _given_forget(self) -> Chosen:
        job = self._job
        given = self._finder.identify(as_batches("forget", job.forget))
        if given.complete and len(missing := without(self.targets, given.samples)):
            raise UnlearnError(
                f"forget= lacks {counted(len(missing), 'sample')} of this request. Add those "
                "rows, or leave forget= out to have them found by their ids."
            )
        if len(without(given.samples, job.erased.samples)) or not len(job.own.samples):
            job.findings.warn(
                "forget= holds rows whose ids are not in the request, so the store cannot bar "
                "them: a later fit or exact request learns them again. Pass their ids as well."
            )
        elif not given.complete:
            job.findings.note("The rows in forget= have no ids, so they were taken on trust.")
        return given

    def _forget(self, samples: Numbers) -> Any:
        assert self._fit_data is not None
        loaders = [self._train_loader(), *self._fit_data.val]
        found = self._finder.collect(loaders, samples)
        missing = without(samples, found.samples)
        if len(self._job.store.registry.rows_holding(missing)[0]):
            raise UnlearnError(
                "The samples to forget lie in packed rows, whose loss would rise with any text in "
                "them. Pass the samples as forget=, one a row, or use an exact method."
            )
        if len(missing) or not len(samples):
            raise UnlearnError(
                f"{len(missing) or 'All'} of the rows to forget are not in the data: they are "
                "already deleted, or were never recorded here. An approximate method must read "
                "them. Pass them as forget=, or use an exact method, which needs only their ids."
            )
        return found.loader

    def _retain(self, samples: Numbers) -> Chosen:
        job = self._job
        if job.retain is not None:
            given = self._finder.identify(as_batches("retain", job.retain))
            if shared := len(within(given.samples, job.own.samples)):
                raise UnlearnError(
                    f"The forget set and the retain set overlap in {counted(shared, 'sample')}. "
                    "Take the rows to forget out of retain=."
                )
            if not given.complete and len(without(job.erased.samples, job.own.samples)):
                job.findings.note(
                    "The rows in retain= have no ids, so samples that an exact method erased "
                    "earlier could not be looked for among them."
                )
            return self._finder.without_erased(given)
        if self._fit_data is None or not (self._needs_retain or len(self._fit_data.train) == 1):
            return Chosen(None)
        found = self._finder.choose(self._train_loader(), samples)
        return found if self._needs_retain or len(found.samples) else Chosen(None)

    def _held_out(self, barred: Numbers) -> Chosen:
        job = self._job
        loader = _first_loader(job.val_loaders)
        if loader is None:
            return Chosen(None)
        held_out = self._finder.without_erased(self._finder.identify(loader), barred)
        trained = union(self._lineage.used(run) for run in job.trained_runs)
        if shared := len(within(held_out.samples, trained)):
            raise UnlearnError(
                f"The training set and the held-out set overlap in {counted(shared, 'sample')}. "
                "Pass val_dataloaders= with samples that the model was not trained on."
            )
        return held_out

    def _train_loader(self) -> Any:
        assert self._fit_data is not None
        if len(self._fit_data.train) != 1:
            raise UnlearnError(
                f"The model was trained on {len(self._fit_data.train)} loaders at once, so a batch "
                "of only some samples cannot be built. Pass forget=, retain= and a task= whose "
                "loss takes their batches."
            )
        return self._fit_data.train[0]
