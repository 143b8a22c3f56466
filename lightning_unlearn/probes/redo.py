"""A deletion from a probe: its head again, from the features of the other rows."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from lightning_unlearn._learners.isolation.compared_redo import ComparedRedo
from lightning_unlearn._learners.isolation.rows import ids_of
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.plain.redo import was_on_offer
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._learners.record_checks import (
    check_ids,
    check_module,
    note_unchecked_validation,
)
from lightning_unlearn._learners.redo import Cost, Retrained
from lightning_unlearn._lightning.pre_fit_state import remember_module
from lightning_unlearn._lightning.settings import (
    check_settings,
    describe_environment,
    describe_trainer,
    refuse_changed,
)
from lightning_unlearn._runtime.draws import seed_of
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import digests_of
from lightning_unlearn._weights.inheritance import Origin, recorded_origin
from lightning_unlearn._weights.module_state import describe_module
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, put_weights, read_file, state_of
from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.probes.encoded_data import EncodedData, encoded_alike, save_start
from lightning_unlearn.probes.feature_table import FeatureTable, require_intact
from lightning_unlearn.probes.head_fit import (
    HEAD_START,
    PROBE,
    HeadFit,
    ProbeVersion,
    encoder_hash,
    encoder_part,
    fit_on_first_rank,
)
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.feature_files import delete_features, feature_roles
from lightning_unlearn.store.numbers import Numbers, as_set, union, within
from lightning_unlearn.store.roles import RANDOM, SUMS, WEIGHTS, segment_role


class ProbeRedo(ComparedRedo):
    """Data is read only to compare a set-up that was built anew, or if the features cannot stay."""

    plans_batches = True

    def __init__(
        self, job: Job, make_head: Callable[[], HeadFit], *, afresh: bool, everything: bool
    ) -> None:
        super().__init__(job, afresh=afresh, everything=everything)
        self._make_head, self._recorded = make_head, job.record.recipe[PROBE]
        self._encodes = False

    def is_needed(self) -> bool:
        return was_on_offer(self.job)

    def trains_unreplayed(self) -> bool:
        return not self._head.is_solved

    def check(self) -> Cost:
        job = self.job
        job.trainer.precision_plugin.convert_module(self._head.probe)
        self.reads_data = self.afresh or self.recipe is not None
        if not self.reads_data:
            self.origin = self._recorded_origin()
            self.reads_data = self._needs_data() or self._is_built_anew()
        cost = super().check() if self.reads_data else self._check_without_data()
        self.details = {"encoder": encoder_hash(self.origin.start.digests)}
        return cost

    def check_own_limits(self) -> None:
        with self.job.findings.collecting():
            self._data.require_usable()

    def check_same_settings(self) -> None:
        job, recorded = self.job, self._recorded
        refuse_changed("The probe", recorded["settings"], self._head.settings(), job.findings)
        if self._head.is_solved:
            return
        if self.reads_data:
            super().check_same_settings()
        else:
            steered = any(run.steered for run in job.trained_runs)
            check_settings(job.trainer, job.record.recipe, steered, job.findings)

    def plan(self) -> Cost:
        job, head = self.job, self._head
        self._encodes = self.afresh or self._has_new_encoder
        if not self._encodes:
            require_intact(job.store, head.files_needed(job, self._gone))
        changed = self._compare() if self.compares and not self._encodes else 0
        if self._encodes and head.is_solved:
            return Cost(changed or job.visits - len(self._gone))
        return Cost(head.cost(job, self._gone))

    def train(self, request: int) -> Retrained:
        job, head, store, start = self.job, self._head, self.job.store, self.origin.start
        ranks = ranks_of(store)
        kept, rows = ([], self._data.rows()) if self._encodes else head.remaining(job, self._gone)
        with head.rolled_back(encoder=self.origin.renewed):
            if self.origin.renewed:
                put_weights(job.module, start.state)
            head.clear()
            draft = ranks.lead(partial(self._begin, request, kept))
            version = ProbeVersion(store, draft, start, rows, f"request-{request}")
            version.data = (job.fit_data, job.erased) if self.reads_data else None
            version.earlier = None if self._has_new_encoder else job.record
            if self._encodes:
                self._data.store_features(store, draft, encoded_alike(store, draft))
            weights, visits = fit_on_first_rank(head, version)
        remember_module(job.module, {}, resumed=False)
        return Retrained(draft, weights, lambda: job.module, visits)

    @cached_property
    def _head(self) -> HeadFit:
        """A request that has nothing to do needs no module."""
        return self._make_head()

    @property
    def _data(self) -> EncodedData:
        return EncodedData(self._head, self.job.fit_data, self.job.erased)

    @cached_property
    def _gone(self) -> Numbers:
        """The recorded rows that have been erased since, or that the given data has lost."""
        lineage, runs = self.job.store.lineage, self.job.trained_runs
        erased = self.job.erased.tainting(max(self.job.record.runs, default=0))
        erased = union([erased, self.job.vanished])
        members = [*map(lineage.members, runs), *(lineage.members(r, "validate") for r in runs)]
        return union(within(erased, numbers) for numbers in members)

    @property
    def _has_new_encoder(self) -> bool:
        return encoder_hash(self.origin.start.digests) != self._recorded["encoding"]["encoder"]

    def _recorded_origin(self) -> Origin:
        """The given encoder has to be hashed anyway, and then stands in for the stored one."""
        job, lineage, record = self.job, self.job.store.lineage, self.job.record
        state = encoder_part(state_of(job.module))
        digests = digests_of(state)
        allowed = [self._recorded["encoding"]["encoder"]]
        if lineage.gap(record) or len(lineage.inherited(record, job.erased)):
            origin = recorded_origin(job.store, record, job.erased, job.findings)
            job.findings.settle()
            allowed.append(encoder_hash(origin.start.digests))
        else:
            head = read_file(job.store, record, HEAD_START)
            start = Start(state | head)
            start.digests = digests | digests_of(head)
            origin = Origin(start, record.parents, record.recipe["inherited"], renewed=False)
        if (given := encoder_hash(digests)) not in allowed:
            raise UnlearnError(
                f"The encoder has changed since the fit: its hash is {given[:12]}, and the stored "
                f"features are from {allowed[0][:12]}. Pass the recorded encoder, which "
                "load(store, model) restores. To encode all rows with this one, pass the data, a "
                "newly built module and method=Retrain(start='given')."
            )
        return origin

    def _needs_data(self) -> bool:
        """Whether the stored features are not enough. Raises if there is no data either."""
        job = self.job
        if job.record.weights is None:
            raise UnlearnError(
                f"The fit of {job.record.label!r} did not finish. Fit again, which reuses the "
                "stored features, and retire this one."
            )
        if self._has_new_encoder:
            cause = "Its encoder was retrained without the rows, so all rows must be encoded again"
        elif not self._head.is_solved and any(run.reads for run in job.trained_runs):
            cause = "A hook read the data while the head trained, or the set-up depends on it"
        else:
            return False
        try:
            job.fit_data  # noqa: B018
        except UnlearnError as error:
            raise UnlearnError(f"{job.record.label!r} needs its data. {cause}. {error}") from error
        return True

    def _check_without_data(self) -> Cost:
        job, findings = self.job, self.job.findings
        if not findings.doubts:
            findings.doubt("No data was given, so the stored features were taken on trust.")
        with findings.collecting():
            check_module(job, self.origin.start)
        self.check_same_settings()
        if any(source is not None for source in vars(job.given).values()):
            with findings.collecting():
                check_ids(job)
        members = [job.store.lineage.members(run) for run in job.trained_runs]
        if all(len(within(self._gone, own)) == len(own) for own in members):
            findings.refuse(
                f"All rows of {job.record.label!r} would be erased, which leaves nothing to train "
                "on. Delete the model, and record that with Store(path).retire(name)."
            )
        if findings.refusals:
            findings.settle()
        note_unchecked_validation(job)
        return self.plan()

    def _check_ids(self) -> None:
        """Where all rows are compared, a few that differ are no cause to refuse."""
        job = self.job
        check_ids(job, compare_rows=not self.compares or job.fit_data.catalogue.positional)

    def _compare(self) -> int:
        """Read every row, and encode a few again. Returns how many rows cannot be reused."""
        job, data, recorded = self.job, self._data, self._recorded
        given = data.describe(self.origin.start, seed_of(job.random["global"]))[PROBE]
        changed = 0
        self.compared |= {"rows": 0, "encoded": 0}
        for name, own in data.passes().items():
            table = FeatureTable(job.store, job.record, name)
            differing, encoded = own.compare(table)
            self._refuse_moved_ids(table, differing)
            changed += len(differing)
            self.compared["rows"] += len(own.samples)
            self.compared["encoded"] += encoded
        if changed:
            self.differences.append(f"the features of {counted(changed, 'row')}")
        elif given["encoding"] != recorded["encoding"]:
            self.differences.append("the conditions under which rows are encoded")
        if not self._head.is_solved:
            rows, stored = data.rows(), self._head.remaining(job, self._gone)[1]
            is_reordered = any(not np.array_equal(rows[n], stored.get(n, ())) for n in rows)
            if is_reordered or given["batches"] != recorded["batches"]:
                self.differences.append("the order or the batches of its rows")
            if given["seed"] != recorded["seed"] and self.recipe:
                self.differences.append("its seed")
            elif given["seed"] != recorded["seed"]:
                job.findings.doubt("torch has another seed than at the fit, whose seed was used.")
        self._encodes = bool(self.differences)
        return changed

    def _refuse_moved_ids(self, table: FeatureTable, differing: dict[int, int]) -> None:
        """Then the row that was dropped from the data may not be the erased one."""
        if not differing:
            return
        samples, digests = np.array([*differing]), np.array([*differing.values()])
        owners: dict[int, int] = {}
        for columns in table.chunks():
            found = np.isin(columns["digests"], digests[digests != 0])
            owners |= dict(zip(columns["digests"][found], columns["samples"][found], strict=True))
        moved = [
            n for n, digest in zip(samples, digests, strict=True) if owners.get(digest, n) != n
        ]
        moved = [n for n in moved if n >= 0]
        if 2 * len(moved) > len(differing):
            self.job.findings.refuse(
                f"The rows with ids {some(ids_of(self.job.fit_data, as_set(moved)))} were recorded "
                "under other ids. The data was reordered, and its ids no longer line up with it. "
                "Correct ids=.",
                check="rows",
            )

    def _begin(self, request: int, kept: list[RunRecord]) -> Model:
        job, store, old, origin = self.job, self.job.store, self.job.record, self.origin
        left_out = {WEIGHTS, SUMS, *(feature_roles(old) if self._encodes else ())}
        left_out |= {segment_role("order", run) for run in old.runs}
        with store.journal.transaction():
            draft = store.recording.begin_model(
                old.name,
                old.kind,
                recipe=self._new_recipe() | self.describe_version(request),
                parents=origin.parents,
                runs=[run.id for run in kept],
                files={role: file for role, file in old.files.items() if role not in left_out},
                replaces=old,
                request=request,
            )
            if origin.renewed:
                save_start(store, draft, origin.start)
            if self._takes_given_seed:
                random = {"global": job.random["global"], OTHER_RANKS: []}
                store.recording.add_file(draft, to_bytes(random), RANDOM)
            delete_features(store, draft, self._gone, strict=True)
        return draft

    @property
    def _takes_given_seed(self) -> bool:
        return self.afresh or self.recipe is not None

    def _new_recipe(self) -> dict[str, Any]:
        job, head, start = self.job, self._head, self.origin.start
        recipe = job.record.recipe | {"start": start.hash, "inherited": self.origin.inherited}
        if self.afresh or self.compares:
            recipe["module"] = describe_module(job.store, job.module)
        if self._encodes:
            given = seed_of(job.random["global"])
            seed = given if self._takes_given_seed else self._recorded["seed"]
            return recipe | self._data.describe(start, seed)
        recipe[PROBE] = self._recorded | {"settings": head.settings()}
        if not head.is_solved:
            recipe["trainer"] = describe_trainer(job.trainer)
            recipe["environment"] = describe_environment(job.trainer)
        return recipe
