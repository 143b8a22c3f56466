"""Retraining a model that was fitted in one piece."""

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods.exact.common import ExactWork
from lightning_unlearn.requests import LifeCycle
from lightning_unlearn.store import Model
from lightning_unlearn.training.loaders import is_rebuildable, is_stream, offered_indices
from lightning_unlearn.training.preflight import check_against_record
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.recorded_fit import Retraining
from lightning_unlearn.training.refit import Rewind, recorded_rewind, retrain
from lightning_unlearn.training.starting_state import describe_modes


class FitWork(ExactWork):
    _retrained = False

    def is_needed(self, cycle: LifeCycle) -> bool:
        job = self.job
        offered = (
            job.store.lineage.held_by_run(run, job.own, offered=True) for run in job.trained_runs
        )
        return super().is_needed(cycle) or any(map(len, offered))

    def check(self) -> None:
        job, runs = self.job, self.job.trained_runs
        self.choose_start()
        if not self.afresh:
            check_against_record(job, runs[-1:], self.start)
        if not job.findings.refusals:
            self._warn_of_other_bits()
        self.settle()
        members = job.store.lineage.members(runs[-1])
        erased = len(job.store.lineage.held_by_run(runs[-1], job.erased))
        self.service.samples_full = sum(run.samples_trained for run in runs)
        share = max(1 - erased / len(members), 0) if len(members) else 1
        self.service.samples_retrained = round(self.service.samples_full * share)

    def train(self) -> Model:
        job = self.job
        if self.afresh:
            rewind = Rewind(job, self.start, describe_modes(job.module), None)
        else:
            rewind = recorded_rewind(job, self.start)
        retraining = Retraining(
            self.request, job.record, job.trainer, self.parents, self.inherited, rewind.on_loader
        )
        outcome = retrain(job, rewind, retraining)
        if outcome is None:
            raise UnlearnError(
                "The retraining ran no batch, so nothing was published. Check the Trainer's "
                "limits, and that the remaining rows fill a batch where drop_last is set."
            )
        draft, self.service.weights_after = outcome
        self.service.samples_retrained = sum(
            run.samples_trained for run in job.store.lineage.runs(draft)
        )
        # Other ranks' running statistics differ from the published ones.
        self._retrained = ranks_of(job.store).is_first
        return draft

    def adopt(self, model: Model) -> nn.Module:
        module: nn.Module = self.job.module if self._retrained else super().adopt(model)
        return module

    def _warn_of_other_bits(self) -> None:
        job = self.job
        causes = [
            "its sampler is a custom one, so erased rows are struck from its output; delete them "
            "from the dataset instead"
            for loader in job.census.train
            if not is_stream(loader)
            and not job.census.kept(loader, job.erased)[offered_indices(loader)].all()
            and not is_rebuildable(loader)
        ]
        if job.record.recipe.get("resumed_from_another") and not self.afresh:
            causes.append(
                "it was resumed from another model's checkpoint, and now starts at epoch 0"
            )
        for cause in causes:
            job.findings.warn(
                f"The samples are removed, but the bits may not equal a fresh run's: {cause}."
            )
