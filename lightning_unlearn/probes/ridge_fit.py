"""A ridge head from exact sums, which follow the rows that come and go."""

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import safetensors.torch
import torch

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import offered_indices
from lightning_unlearn._data.rows import Rows, parts_of
from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.children import Children
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._lightning.trainer_flags import flags_of
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import combine_digests
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.exact_sums import FINE_BITS, ExactSums
from lightning_unlearn.functional.random_layer import LAYER_BITS, expand_exactly
from lightning_unlearn.probes.feature_table import (
    ENCODE_AGAIN,
    TRAIN,
    Columns,
    FeatureTable,
    joined,
    rows_of,
)
from lightning_unlearn.probes.head_fit import PROBE, HeadFit, ProbeVersion, TableRows
from lightning_unlearn.probes.ridge import RidgeProbe
from lightning_unlearn.probes.threads import with_threads
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.feature_files import CHUNK
from lightning_unlearn.store.numbers import Numbers, as_set, pack_batches, union, within, without
from lightning_unlearn.store.roles import SUMS

# Each run lists the rows of this many files, so that a request records only a few rows again.
_CHUNKS_A_RUN = 32
_ROWS_AT_ONCE = 1024


class RidgeFit(HeadFit):
    name = "ridge"
    is_solved = True
    probe: RidgeProbe

    def obstacles(self, loaders: list[Any]) -> list[str]:
        if found := super().obstacles(loaders):
            return found
        flags, dataset = flags_of(self.trainer), loaders[0].dataset
        limit = flags["limit_train_batches"]
        if flags["overfit_batches"] or type(limit) is int or limit != 1:
            found.append("the Trainer limits its batches. Choose the rows with a Subset")
        rows = Rows(parts_of(dataset)).positions(dataset)[offered_indices(loaders[0])]
        if len(as_set(rows)) < len(rows):
            found.append("its loader offers some rows twice. Offer each once")
        return found

    def clear(self) -> None:
        self.probe.unsolve()

    def after_fit(self, fit_data: FitData, erased: Erased) -> None:
        """Validation has no say in the head, so it only logs its scores."""
        parent, ranks = self.trainer, ranks_of(fit_data.store)
        if not fit_data.val:
            return
        loaders = [fit_data.without_erased(val, "validate", erased) for val in fit_data.val]
        children = Children(parent, "", ranks, together=False)
        children.agree_on_folders()
        with ranks.alone(), quiet():
            child = children.build([], leave_out=classes("callbacks.Checkpoint"))
            child.loggers = parent.loggers if ranks.is_first else []
            try:
                child.validate(self.probe, loaders, verbose=False)
            finally:
                self.probe.trainer = parent
        parent.callback_metrics.update(child.callback_metrics)

    def settings(self) -> dict[str, Any]:
        probe = self.probe
        layer = {"features": probe.features, "seed": probe.layer.seed} if probe.features else {}
        return {"outputs": probe.outputs, "ridge": probe.ridge, **layer}

    def files_needed(self, job: Job, gone: Numbers) -> list[str]:
        files = FeatureTable(job.store, job.record).files
        if SUMS not in job.record.files:
            return list(files.values())
        chunks = set((gone // CHUNK).tolist())
        return [files[chunk] for chunk in chunks & files.keys()]

    def cost(self, job: Job, gone: Numbers) -> int:
        return len(gone) if SUMS in job.record.files else job.visits - len(gone)

    def remaining(self, job: Job, gone: Numbers) -> tuple[list[RunRecord], TableRows]:
        lineage, kept, rows = job.store.lineage, [], []
        for run in job.trained_runs:
            if len(within(gone, members := lineage.members(run))):
                rows.append(without(members, gone))
            else:
                kept.append(run)
        return kept, {TRAIN: union(rows)}

    def fit(self, version: ProbeVersion) -> tuple[str, int]:
        store, model = version.store, version.model
        table = FeatureTable(store, model)
        sums, visits = self._sums(store, table, version.earlier)
        with store.journal.transaction():
            _record_runs(store, model, table, as_set(version.rows[TRAIN]))
            if sums.rows != (rows := sum(r.samples_trained for r in store.lineage.runs(model))):
                raise UnlearnError(
                    f"The store has the features of {sums.rows:,} rows, where {rows:,} remain. "
                    f"{ENCODE_AGAIN}"
                )
            self._solve(sums)
            store.recording.add_file(model, safetensors.torch.save(sums.packed()), SUMS)
            return version.save_weights(self.probe), visits

    def solve_anew(self, store: Store, model: Model) -> None:
        """From the model's features alone, which must be those that its runs ended with."""
        table = FeatureTable(store, model)
        if any(run.weights != _hash_of(table, run.shard) for run in store.lineage.runs(model)):
            raise UnlearnError(f"The features of {model.label!r} are not those of its runs.")
        self._solve(self._sums(store, table, None)[0])

    def _solve(self, sums: ExactSums) -> None:
        # The number of threads changes the last bits of a factorisation.
        with with_threads(1):
            weight, bias = sums.solve(self.probe.ridge)
        self.probe.head.load_state_dict({"weight": weight, "bias": bias})

    def _sums(
        self, store: Store, table: FeatureTable, earlier: Model | None
    ) -> tuple[ExactSums, int]:
        """With how many rows were added or subtracted to get them."""
        bits = LAYER_BITS if self.probe.features else FINE_BITS
        if earlier and SUMS in earlier.files and self._sums_alike(earlier):
            # Without its files, all rows are summed.
            with suppress(UnlearnError):
                before, file = FeatureTable(store, earlier), earlier.files[SUMS]
                sums = ExactSums(bits, safetensors.torch.load(store.journal.objects.get(file)))
                visits = self._add(sums, _changes(before, table))
                if visits:
                    return sums, visits
        sums = ExactSums(bits)
        return sums, self._add(sums, ((1, columns) for columns in table.chunks()))

    def _sums_alike(self, earlier: Model) -> bool:
        return earlier.recipe[PROBE]["settings"] | {"ridge": 0} == self.settings() | {"ridge": 0}

    def _add(self, sums: ExactSums, changes: Iterator[tuple[int, Columns]]) -> int:
        """Each addition touches all of the sums, so the few rows of many files go together."""
        waiting: dict[int, list[Columns]] = {1: [], -1: []}
        visits = 0
        for sign, columns in changes:
            visits += len(columns["samples"])
            waiting[sign] += [columns] * bool(len(columns["samples"]))
            if sum(len(part["samples"]) for part in waiting[sign]) >= _ROWS_AT_ONCE:
                self._add_rows(sums, joined(waiting[sign]), sign)
                waiting[sign] = []
        for sign, parts in waiting.items():
            if parts:
                self._add_rows(sums, joined(parts), sign)
        return visits

    def _add_rows(self, sums: ExactSums, columns: Columns, sign: int) -> None:
        probe, features = self.probe, torch.from_numpy(columns["features"])
        if probe.features:
            probe.layer.build(features.shape[1])
            features = expand_exactly(features, probe.layer.weight.cpu())
        sums.add(features, probe.as_values(torch.from_numpy(columns["targets"])), sign)


def _changes(before: FeatureTable, after: FeatureTable) -> Iterator[tuple[int, Columns]]:
    """The rows to subtract and to add."""
    for chunk in sorted(before.files.keys() | after.files.keys()):
        if before.files.get(chunk) != after.files.get(chunk):
            old, new = (t.read(chunk) if chunk in t.files else None for t in (before, after))
            for sign, own, other in ((-1, old, new), (1, new, old)):
                if own:
                    yield sign, rows_of(own, ~_among(own, other)) if other else own


def _among(rows: Columns, others: Columns) -> Any:
    """Which of the rows the others have too, with the same values."""
    places = np.searchsorted(others["samples"], rows["samples"]).clip(
        max=len(others["samples"]) - 1
    )
    same = np.ones(len(places), bool)
    for name in ("samples", "features", "targets"):
        own, theirs = rows[name], others[name][places]
        if (own.shape, own.dtype) != (theirs.shape, theirs.dtype):
            return np.zeros(len(places), bool)
        same &= (own == theirs).reshape(len(own), -1).all(1)
    return same


def _record_runs(store: Store, model: Model, table: FeatureTable, samples: Numbers) -> None:
    groups, recording = samples // (CHUNK * _CHUNKS_A_RUN), store.recording
    for group in as_set(groups).tolist():
        members = samples[groups == group]
        plan = hashlib.sha256(pack_batches([members])).hexdigest()
        run = recording.begin_run(model, members=members, shard=group, plan=plan)
        recording.add_visits(run, "train", 0, [members])
        recording.finish_run(run, weights=_hash_of(table, group))


def _hash_of(table: FeatureTable, group: int | None) -> str:
    """What a run ends with: the files of its rows' features."""
    files = table.files.items()
    return combine_digests({str(n): file for n, file in files if n // _CHUNKS_A_RUN == group})
