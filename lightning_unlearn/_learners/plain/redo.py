"""Retraining a model that was fitted in one piece."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import WeightedRandomSampler

from lightning_unlearn._data.loaders import is_rebuildable, is_stream, offered_indices, row_sampler
from lightning_unlearn._learners.isolation.compared_redo import ComparedRedo
from lightning_unlearn._learners.isolation.rows import reader_of
from lightning_unlearn._learners.isolation.start import compare_draws, compare_loader_draws
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.plain.fit import DRAWN, KIND, RecordedFit
from lightning_unlearn._learners.plain.refit import SegmentFit, changed_batching, plan_fits, retrain
from lightning_unlearn._learners.plain.requested_fit import RequestedFit
from lightning_unlearn._learners.plain.segments import Segment, files_of, segments_of
from lightning_unlearn._learners.redo import Cost, Retrained
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.settings import describe_trainer, refuse_changed
from lightning_unlearn._lightning.trainer_flags import SHAPING_FLAGS
from lightning_unlearn._runtime.draws import GENERATORS
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.module_state import describe_modes
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.errors import counted, some
from lightning_unlearn.store import Model
from lightning_unlearn.store.numbers import union, without
from lightning_unlearn.store.roles import CONTENTS, RANDOM, START, segment_role
from lightning_unlearn.store.row_digests import RowDigests
from lightning_unlearn.store.urls import is_url, without_credentials


def was_on_offer(job: Job) -> bool:
    """Rows that were only on offer still moved the shuffle."""
    held_by_run = job.store.lineage.held_by_run
    return any(len(held_by_run(run, job.own, offered=True)) for run in job.trained_runs)


class WholeRedo(ComparedRedo):
    """It reuses only the start: the weights and the random state."""

    plans_batches = False
    _draws_are_given = False

    def is_needed(self) -> bool:
        return was_on_offer(self.job)

    def check_own_limits(self) -> None:
        """Whatever a Trainer can fit, it can fit again."""

    def check_same_settings(self) -> None:
        if not self.job.keeps_settings:
            super().check_same_settings()

    def recorded_batching(self) -> dict[str, Any] | None:
        job = self.job
        return changed_batching(job, segments_of(job)[-1]) if job.keeps_settings else None

    def describe_last_part(self) -> str:
        count = len(self.job.trained_runs)
        return f"segment {count} of {count}" if count > 1 else super().describe_last_part()

    def plan(self) -> Cost:
        job = self.job
        segments = segments_of(job)
        self._draws_are_given = self.afresh or (self.recipe is not None and len(segments) == 1)
        if self.reads_rows and not self.afresh:
            self._compare_rows()
        if self.compares:
            self._compare()
        if self.afresh:
            modes, whole = describe_modes(job.module), replace(segments[-1], handover=None)
            self._kept, self._fits = [], [SegmentFit(whole, job.fit_data, modes, job.random, False)]
        else:
            self._check_segments(segments)
            first = self._first_to_redo(segments)
            self._kept, self._fits = segments[:first], plan_fits(job, segments[first:])
            if self._draws_are_given and not first:
                self._fits[0].random = job.random
        self._warn_of_other_bits()
        job.findings.settle()
        lineage, last = job.store.lineage, job.trained_runs[-1]
        members = lineage.members(last)
        gone = len(lineage.held_by_run(last, job.erased)) + len(job.vanished)
        share = max(1 - gone / len(members), 0) if len(members) else 1
        return Cost(round((job.visits - sum(s.run.samples_trained for s in self._kept)) * share))

    def train(self, request: int) -> Retrained:
        job, origin, first = self.job, self.origin, self._fits[0].segment
        requested = RequestedFit(
            request, job.record, job.trainer, origin, self.describe_version, first
        )
        if self._kept:
            requested.state = first.resume_state(job)
            requested.draft = ranks_of(job.store).lead(partial(self._begin_with_kept, request))
        fit = retrain(job, self._fits, None if self.start_is_given else origin.start, requested)
        assert fit.weights is not None
        # Other ranks' running statistics differ from the published ones.
        has_them = ranks_of(job.store).is_first or splits_weights(job.trainer)
        adopt = (lambda: job.module) if has_them else None
        return Retrained(fit.model, fit.weights, adopt, best=_best_checkpoint(job, fit))

    def _begin_with_kept(self, request: int) -> Model:
        job, old = self.job, self.job.record
        runs = [segment.run.id for segment in self._kept]
        with job.store.journal.transaction():
            return job.store.recording.begin_model(
                old.name,
                KIND,
                recipe=old.recipe | self.describe_version(request),
                parents=self.origin.parents,
                runs=runs,
                files={role: old.files[role] for role in (START, RANDOM)} | files_of(old, runs),
                replaces=old,
                request=request,
            )

    def _first_to_redo(self, segments: list[Segment]) -> int:
        """The first that had an erased row, or the last before it whose start the store has."""
        job = self.job
        held_by_run = job.store.lineage.held_by_run
        tainted = [len(held_by_run(s.run, job.erased, offered=True)) > 0 for s in segments]
        first = 0 if self.origin.renewed or True not in tainted else tainted.index(True)
        while first and segment_role("resume", segments[first].run.id) not in job.record.files:
            first -= 1
        return first

    def _check_segments(self, segments: list[Segment]) -> None:
        job, lineage = self.job, self.job.store.lineage
        given = describe_trainer(job.trainer)["shaping"]
        for segment in segments if job.keeps_settings else segments[:-1]:
            # A child Trainer can be given the flags, but not another precision or callback.
            recorded = segment.settings["trainer"]["shaping"]
            refuse_changed(
                "The Trainer",
                recorded,
                given | {k: recorded[k] for k in SHAPING_FLAGS},
                job.findings,
            )
        earlier = union(map(lineage.members, job.trained_runs[:-1]))
        lost = without(without(earlier, lineage.members(job.trained_runs[-1])), job.erased.samples)
        if len(segments) == 1 and len(lost):
            job.findings.refuse(
                f"{job.record.label!r} was resumed on other rows, and the store lacks the settings "
                f"of its earlier fits, whose {counted(len(lost), 'row')} would be missing from a "
                "retraining. Pass the rows of all fits with method=Retrain(start='given')."
            )

    def _compare_rows(self) -> None:
        job = self.job
        if recorded := RowDigests.of(job.store, job.record, CONTENTS):
            now = reader_of(job.fit_data, own_seeds=False).read(job.erased, recorded.samples)
            if len(changed := recorded.differing(now)):
                self.accept_changed_rows(changed, len(now.samples))
            elif self.rows_changed:
                self.differences.append("the content of some kept rows")

    def _compare(self) -> None:
        job, recipe = self.job, self.job.record.recipe
        if len(job.trained_runs) > 1 or recipe.get("resumed_from_another"):
            job.findings.doubt(
                "The model was fitted in several segments, and one set-up was given."
            )
        if learned := sorted(self.outside.learned.intersection(self.changed_outside())):
            self.differences.append(f"the values {some(learned)}")
        if self._draws_are_given:
            return
        draws = compare_draws(job, recipe.get(DRAWN, GENERATORS))
        # Layers of another size took another number of draws, however many.
        recorded = Start.of(job.store, job.record).state if self.start_is_given else {}
        is_reshaped = any(
            getattr(value, "shape", None) != getattr(recorded.get(name, value), "shape", None)
            for name, value in self.origin.start.state.items()
        )
        outcomes = {
            "fewer" if draws == "other" and is_reshaped else draws,
            compare_loader_draws(job),
        }
        self._draws_are_given = "fewer" in outcomes and "other" not in outcomes
        if "other" in outcomes:
            job.findings.doubt(
                "The random generators are not where the recorded fit found them, so the recorded "
                "ones were used. Seed them as for the fit, and draw nothing more before the call."
            )

    def _warn_of_other_bits(self) -> None:
        job = self.job
        causes = [
            "its sampler is a custom one, so erased rows are struck from its output; delete them "
            "from the dataset instead"
            for loader in job.fit_data.train
            if not is_stream(loader)
            and not job.fit_data.kept(loader, job.erased)[offered_indices(loader)].all()
            and not is_rebuildable(loader)
        ]
        if job.record.recipe.get("resumed_from_another") and not self.afresh:
            causes.append(
                "it was resumed from another model's checkpoint, and now starts at epoch 0"
            )
        for loader in (loader for loader in job.fit_data.train if not is_stream(loader)):
            is_weighted = type(row_sampler(loader)) is WeightedRandomSampler
            if is_weighted and not job.fit_data.kept(loader, job.erased).all():
                job.findings.note(
                    "The weighted sampler keeps the weights that it has. If they come from class "
                    "counts, those still count the erased rows: build the sampler again without."
                )
        for cause in causes:
            job.findings.warn(
                f"The samples are removed, but the bits may not equal a fresh run's: {cause}."
            )


def _best_checkpoint(job: Job, fit: RecordedFit) -> tuple[Path | str, str] | None:
    """The one that a ``ModelCheckpoint`` with a monitor chose, and the hash of its weights."""
    for callback in job.trainer.checkpoint_callbacks:
        path = getattr(callback, "best_model_path", "")
        if getattr(callback, "monitor", None) and (weights := fit.watch.saved.get(path)):
            return without_credentials(path) if is_url(path) else Path(path), weights
    return None
