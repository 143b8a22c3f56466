"""Whether a Trainer is set up as it was for a recorded fit."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

from lightning_unlearn._learners.isolation.compared_redo import ComparedRedo
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.todays_data import last_runs, recorded_rows
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn._weights.inheritance import REFERENCES, Origin, given_origin, recorded_origin
from lightning_unlearn._weights.stored import check_architecture, copied
from lightning_unlearn._weights.taint import sources_of
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.integrations.huggingface.trainer.data import fit_data_of
from lightning_unlearn.integrations.huggingface.trainer.fit import CARRIED_ON
from lightning_unlearn.integrations.huggingface.trainer.own_loaders import (
    attributes_kept,
    check_own_loaders,
)
from lightning_unlearn.integrations.huggingface.trainer.references import (
    Weights,
    references_of,
    title_of,
)
from lightning_unlearn.integrations.huggingface.trainer.settings import SETTINGS, check_settings
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SourceRows

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached


def give_data(job: Job, rows: SourceRows) -> None:
    """The stand-in Trainer knows nothing of evaluation, so the job is given all of the data."""
    job.fit_data = job.given_data = fit_data_of(job.store, job.tracker.id_columns, rows)


class CheckedSetUp(ComparedRedo):
    """All that has to hold before a ``transformers.Trainer`` trains for a request.

    Attributes:
        references: Where each reference model starts, by its name.
    """

    plans_batches = False

    def __init__(self, job: Job, attached: Attached, *, afresh: bool, everything: bool) -> None:
        super().__init__(job, afresh=afresh, everything=everything)
        self.attached = attached
        self.references: dict[str, Origin] = {}

    @cached_property
    def rows(self) -> SourceRows:
        return self.attached.rows_as_for(self.job.record)

    @cached_property
    def outside(self) -> OutsideState:
        return self.attached.outside_state()

    def choose_origin(self) -> None:
        # It notes where the generators stand.
        self.job.module  # noqa: B018
        give_data(self.job, self.rows)
        super().choose_origin()

    def recorded_batching(self) -> dict[str, Any] | None:
        return None

    def check_same_settings(self) -> None:
        check_settings(self.attached.trainer, self.job.record.recipe, self.job.findings)

    def check_set_up(self) -> None:
        job = self.job
        if not (self.afresh or job.max_missing or job.fit_data.catalogue.positional):
            self._require_recorded_rows()
        super().check_set_up()
        self._choose_references()

    def check_own_limits(self) -> None:
        job, trainer = self.job, self.attached.trainer
        recipe, doubts = job.record.recipe, []
        with job.findings.collecting(), attributes_kept(trainer):
            self.attached.pristine.restore_subclass()
            doubts += check_own_loaders(trainer)
        if not getattr(trainer.args, "dataloader_in_order", True):
            doubts.append("With dataloader_in_order=False, the workers' speed orders the batches.")
        if recipe.get(CARRIED_ON) and not self.afresh:
            doubts.append("The recorded fit went on with the optimiser of an earlier one.")
        if SETTINGS not in recipe and not (self.afresh or self.recipe):
            doubts.append("The release that recorded the fit kept only some of its settings.")
        for doubt in doubts:
            job.findings.doubt(doubt)

    def _require_recorded_rows(self) -> None:
        if missing := len(recorded_rows(self.job, last_runs(self.job)).missing):
            raise UnlearnError(
                f"The Trainer's data differs from the recorded one in {counted(missing, 'row')}, "
                "which it lacks and no request erased. Pass the recorded rows, add the deleted "
                "ones to the request, or allow for them with max_missing=."
            )

    def _choose_references(self) -> None:
        job, given = self.job, references_of(self.attached.trainer)
        recorded = {} if self.afresh else job.record.recipe.get(REFERENCES, {})
        for name in sorted(recorded.keys() - given.keys()):
            job.findings.refuse(
                f"The recorded fit had the reference {name!r}, which this Trainer lacks. Build it "
                "as for the fit.",
                check="settings",
            )
        for name, weights in given.items():
            with job.findings.collecting():
                if name in recorded:
                    self.references[name] = self._recorded_reference(name, weights)
                elif not job.tracker.has_fitted:
                    # After a fit it may be one that training made. The retraining looks again.
                    self.references[name] = self._given_reference(name, weights)
        parents = {number for own in self.references.values() for number in own.parents}
        self.origin.parents = sorted({*self.origin.parents, *parents})

    def _recorded_reference(self, name: str, weights: Weights) -> Origin:
        job, state = self.job, weights.state()
        origin = recorded_origin(job.store, job.record, job.erased, job.findings, reference=name)
        origin.parents = sorted({entry[0] for entry in origin.inherited.values()})
        changed = {k: v for k, v in state.items() if digest_of(v) != origin.start.digests.get(k)}
        if changed and self.compares:
            models = {source.model for source in sources_of(job.store, changed).values()}
            lineage = job.store.lineage
            if not any(len(lineage.held(lineage.model(n), job.erased, "exact")) for n in models):
                self.differences.append(f"the weights of the reference {name!r}")
                return self._given_reference(name, weights)
            job.findings.doubt(
                f"The given reference {name!r} had seen erased rows, so the store's was used."
            )
        shared = {key: weights.module.state_dict()[key] for key in weights.shared}
        check_architecture(weights.module, shared | origin.start.state, name)
        return origin

    def _given_reference(self, name: str, weights: Weights) -> Origin:
        job, state = self.job, copied(weights.state())
        given = job.erased, job.findings, weights.module
        return given_origin(job.store, state, *given, title_of(name))
