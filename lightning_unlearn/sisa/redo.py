"""Retraining the shards that held erased samples, each from its last clean stage."""

import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from lightning_unlearn._learners.fit_start import describe_set_up
from lightning_unlearn._learners.isolation.compared_redo import ASSUMED, ComparedRedo
from lightning_unlearn._learners.isolation.rows import reader_of
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._learners.recipe_inputs import SpentSetUp
from lightning_unlearn._learners.redo import Cost, Retrained
from lightning_unlearn._lightning.settings import describe_environment, differences
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.module_state import describe_module
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.sisa.checks import check_loaders, check_module, check_trainer
from lightning_unlearn.sisa.contents import ShardContents
from lightning_unlearn.sisa.fit import describe_sharding
from lightning_unlearn.sisa.fit_marks import marking
from lightning_unlearn.sisa.layout import Layout, placement, remaining_length
from lightning_unlearn.sisa.length import LENGTH
from lightning_unlearn.sisa.plan import Sharding, ShardPlan
from lightning_unlearn.sisa.recorded import (
    recorded_plan,
    recorded_sharding,
    require_recorded_sampler,
    shards_for,
)
from lightning_unlearn.sisa.restarts import Restart, clean_stages, kept_files, stages_by_shard
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.sisa.single import SINGLE, distilling_seconds, trained_on
from lightning_unlearn.sisa.step_check import StepReplay, Witness, choose_witnesses
from lightning_unlearn.sisa.turns import expected_seconds
from lightning_unlearn.store import Erased, Model, RunRecord
from lightning_unlearn.store.erasures import FOREVER
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, contains, union, within
from lightning_unlearn.store.roles import CONTENTS, RANDOM, ROWS, START
from lightning_unlearn.store.row_digests import RowDigests


class ShardRedo(ComparedRedo):
    """It reuses the start, and each stage that no erased or changed row has reached."""

    plans_batches = True
    replays_together = False
    """Whether a check can replay a shard that several processes trained."""

    def __init__(
        self,
        job: Job,
        contents: type[ShardContents] = ShardContents,
        *,
        afresh: bool,
        everything: bool,
    ) -> None:
        super().__init__(job, afresh=afresh, everything=everything)
        self._contents = contents
        self._given = job.tracker.sharding and job.tracker.sharding.on(job.trainer)
        self._restarts: list[Restart] = []
        self._kept: list[RunRecord] = []
        self._rows: RowDigests | None = None

    @property
    def _sharding(self) -> Sharding:
        return (self.afresh and self._given) or recorded_sharding(self.job)

    def check_own_limits(self) -> None:
        job, findings = self.job, self.job.findings
        self._contents.check(self._sharding, findings)
        check_trainer(job.trainer, self._sharding, findings)
        check_module(job.module, job.tracker.model_factory, findings)
        with findings.collecting():
            check_loaders(job.fit_data, findings)

    def check_same_settings(self) -> None:
        job, given = self.job, self._given
        if given and (changes := differences(recorded_sharding(job).shaping, given.shaping)):
            job.findings.refuse(
                f"SISACallback differs from the recorded run: {changes}. Use the recorded settings."
            )
        with job.findings.collecting():
            require_recorded_sampler(job)
        super().check_same_settings()

    def trains_unreplayed(self) -> bool:
        return not self._kept

    def plan(self) -> Cost:
        job, closing = self.job, 0.0
        self._shards = shards = self._new_shards()
        if self.afresh:
            layout = Layout.placed(shards, *placement(job.fit_data, self._sharding))
            self._restarts = [Restart(plan) for plan in self._new_plans(layout)]
        else:
            self._measure_length()
            began = time.perf_counter()
            shares = self._reusable()
            # Publishing goes through every shard's files and records once more.
            closing = time.perf_counter() - began
            if self.reads_rows:
                shares = self._confirmed(shares)
            self._kept = [run for share in shares for run in share.kept]
            self._restarts = [
                Restart(recorded_plan(shards, share.runs), share.kept)
                for share in shares
                if len(share.kept) < len(share.runs)
            ]
        restarts = self._restarts
        seconds = expected_seconds(shards.turns(restarts), job.trained_runs)
        distilling = self._distilling()
        further = distilling_seconds(job.store, job.record, distilling)
        return Cost(
            sum(restart.visits for restart in restarts) + distilling,
            [restart.plan.shard for restart in restarts],
            None if seconds is None or further is None else seconds + further + closing,
        )

    def _distilling(self) -> int:
        """The sample visits of making the single model again."""
        if (single := self._sharding.single) is None:
            return 0
        samples = self._shards.samples
        trained = as_set(samples) if self.afresh else trained_on(self.job.store, self.job.record)
        return int(single.visits(samples[contains(trained, samples)]))

    def train(self, request: int) -> Retrained:
        job = self.job
        if self.afresh:
            # New rows have numbers only now.
            ranks_of(job.store).in_turn(job.fit_data.register)
            self.plan()
        shards = self._shards
        shards.children.label = f"request-{request}"
        draft = shards.begin(self._restarts, partial(self._begin, request))
        is_new = not self._kept and (self.reads_rows or self.afresh or ROWS not in draft.files)
        outside = self.outside
        with marking(shards, draft, None) if is_new else nullcontext():
            shards.train(draft, self._restarts, "Retraining")
        outside.after_training()
        whole, weights = shards.contents.record(job.store, draft, job.ensemble)
        retrained = Retrained(draft, weights, partial(shards.contents.answer_with, whole))
        if single := self._sharding.single:
            self.details[SINGLE] = made = single.add_to(draft, shards, whole)
            runs = (run for run in job.store.lineage.runs(draft) if run.model == draft.id)
            retrained.visits = made["visits"] + sum(run.samples_trained for run in runs)
        return retrained

    def _new_shards(self) -> Shards:
        job = self.job
        modes = describe_module(job.store, job.module) if self.afresh else None
        return shards_for(
            job, self._contents, job.erased, self.origin.start, "", self._sharding, modes
        )

    def _new_plans(self, layout: Layout) -> list[ShardPlan]:
        layout = layout.keeping_appended(self.job.record)
        self._shards.length = layout.length()
        return layout.plans()

    def _describe_environment(self) -> dict[str, Any]:
        return describe_environment(self.job.trainer)

    def _describe_shards(self) -> dict[str, Any]:
        return describe_sharding(self._shards)

    def _describe_set_up(self) -> dict[str, Any]:
        job = self.job
        return describe_set_up(job.trainer, job.fit_data, job.erased, sharded=True)

    def _reusable(self, changed: Numbers = NO_NUMBERS) -> list[Witness]:
        """A row that has changed or vanished spoils a stage as an erased one does."""
        job, keeps = self.job, not (self.everything or self.origin.renewed)
        others = union([changed, job.vanished])
        as_erased = replace(job.erased, samples=others, until=np.full(len(others), FOREVER))
        tainting = Erased.combined([job.erased, as_erased])
        shares = [
            Witness(runs, clean_stages(job.store, job.record, runs * keeps, tainting, job.findings))
            for runs in stages_by_shard(job.store, job.record).values()
        ]
        return self._drawn_alike(shares) if self._shards.sampling.name else shares

    def _measure_length(self) -> None:
        shards = self._shards
        before, shards.length = shards.length, remaining_length(shards, self.job.record)
        if shards.length != before:
            self.everything = True
            self.job.findings.note(
                f"All shards are trained again, since the rounded length of training moves with "
                f"the number of rows: it was {before}, and is now {shards.length}."
            )

    def _drawn_alike(self, shares: list[Witness]) -> list[Witness]:
        """A sampler's weights or buckets may have been computed from all rows."""
        job, shards, spoiled = self.job, self._shards, False
        for share in (share for share in shares if share.kept):
            alike = shards.planned_alike(recorded_plan(shards, share.runs), share.kept)
            if len(alike) < len(share.kept):
                spoiled = True
                share.kept = clean_stages(job.store, job.record, alike, job.erased, job.findings)
        difference = f"what the sampler {shards.sampling.name} draws"
        if spoiled and not self.compares:
            job.findings.note(f"Stages that differ in {difference} are trained again too.")
        elif spoiled and difference not in self.differences:
            self.differences.append(difference)
        return shares

    def _confirmed(self, shares: list[Witness]) -> list[Witness]:
        """Those of the clean stages that the given set-up is found to reproduce."""
        job = self.job
        recorded = RowDigests.of(job.store, job.record, ROWS)
        if not any(share.kept for share in shares):
            # Nothing is reused, but rows that have changed are still told.
            return self._with_same_rows(shares, recorded) if recorded else shares
        if self.recipe and self.recipe.is_spent:
            self.cannot_compare("Training keeps state outside the module, or does not repeat.")
        elif recorded is None:
            self.cannot_compare("The fit recorded no digests of its rows.")
        elif not self.compares:
            shares = self._with_same_rows(shares, recorded)
        elif self._sharding.processes > 1 and not self.replays_together:
            self.cannot_compare("Shards that several processes trained together are not replayed.")
        else:
            shares = self._with_same_rows(shares, recorded)
            self._replay(shares)
        return self._reusable() if self.everything else shares

    def _with_same_rows(self, shares: list[Witness], recorded: RowDigests) -> list[Witness]:
        job = self.job
        rows = reader_of(job.fit_data, own_seeds=True).read(job.erased)
        compared = len(rows.within(recorded.samples).samples)
        self.compared |= {"rows": compared} if self.compares else {}
        if not len(changed := recorded.differing(rows)):
            return shares
        self.accept_changed_rows(changed, compared)
        self._rows = rows
        return self._reusable(changed)

    def _replay(self, shares: list[Witness]) -> None:
        job, lineage = self.job, self.job.store.lineage
        witnesses = choose_witnesses(self._shards, shares, job.record.recipe.get(ASSUMED, ()))
        if changed := self.changed_outside():
            # The step may look such a value up by row, so one shard shows nothing of the others.
            witnesses = [share for share in shares if share.kept]
            job.findings.note(
                f"The module's code refers to {some(changed)}, which differs without the rows, so "
                "all kept training was replayed. That costs as much as training it again."
            )
        # Validation may steer in ways that the fit could not see, such as through an attribute.
        validated = union(lineage.members(run, "validate") for w in witnesses for run in w.kept)
        thorough = bool(changed or self._rows or len(within(job.own.samples, validated)))
        replay = StepReplay(self._shards, job.record, thorough)
        with self.outside.preserved():
            departure = replay.run(witnesses)
        self.compared["steps"] = replay.steps
        if departure is None:
            return
        with self.outside.preserved():
            repeats = StepReplay(self._shards, job.record, thorough).run(witnesses) == departure
        run = departure[0]
        then = job.store.lineage.model(run.model).recipe["environment"]
        moved = differences(
            then, {k: v for k, v in self._describe_environment().items() if k in then}
        )
        if not repeats:
            self._answer_unrepeatable()
        elif moved and not (changed and self.outside.learned.intersection(changed)):
            self.cannot_compare(f"Kept training does not replay here, where {moved}.")
        else:
            self.everything = True
            cause = f", with {some(changed)} changed" if changed else ""
            self.differences.append(f"the steps of shard {run.shard}, slice {run.slice}{cause}")

    def _answer_unrepeatable(self) -> None:
        """Two replays differ. They may have changed state that cannot be put back."""
        job = self.job
        if self.recipe:
            raise SpentSetUp
        if job.trainer.strategy.root_device.type == "cpu":
            raise UnlearnError(
                "Kept training does not replay, and two replays differ from each other: it keeps "
                "state outside the module, or draws from a generator that nothing seeds. Build the "
                "objects again and pass method='retrain', or use a recipe; or pass check=False to "
                "assume that the shards are isolated."
            )
        job.findings.doubt("Two replays of kept training differ, so its kernels do not repeat.")

    def _begin(self, request: int) -> Model:
        job, old = self.job, self.job.record
        files = kept_files(old, self._kept)
        roles = [*[START] * (not self.origin.renewed), RANDOM, ROWS, CONTENTS]
        files |= {role: file for role, file in old.files.items() if role.partition("/")[0] in roles}
        recipe: dict[str, Any] = old.recipe | self._describe_shards()
        recipe[LENGTH] = asdict(self._shards.length)
        recipe |= {"start": self.origin.start.hash, "inherited": self.origin.inherited}
        recipe["environment"] = self._describe_environment()
        recipe |= self.describe_version(request)
        if job.tracker.sharding is None:
            recipe["aggregate"] = old.recipe["aggregate"]
        if self._rows or not self._kept:
            recipe |= self._describe_set_up()
        if self.start_is_given:
            given = describe_module(job.store, job.module)
            recipe["module"] = (
                given if self.afresh else recipe["module"] | {"constants": given["constants"]}
            )
        draft = job.store.recording.begin_model(
            old.name,
            old.kind,
            recipe=recipe,
            parents=self.origin.parents,
            runs=[run.id for run in self._kept],
            files=files,
            replaces=old,
            request=request,
        )
        if self.origin.renewed:
            job.store.recording.add_file(draft, to_bytes(self.origin.start.state), START)
        if self.start_is_given:
            random = {"global": job.random["global"], OTHER_RANKS: []}
            job.store.recording.add_file(draft, to_bytes(random), RANDOM)
        if self._rows and self._kept:
            self._rows.save(job.store, draft, ROWS)
            job.store.recording.set_files(draft, {CONTENTS: None})
        return draft
