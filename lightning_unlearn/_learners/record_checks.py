"""Whether what a request was given still matches the recorded run."""

import numpy as np

from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn._data.spot_check import check_rows
from lightning_unlearn._learners.fit_start import UNCHECKED
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.todays_data import last_runs, recorded_rows
from lightning_unlearn._lightning.pre_fit_state import lazy_layers, was_trained_here
from lightning_unlearn._lightning.repeatability import note_timing
from lightning_unlearn._lightning.settings import (
    check_settings,
    describe_loaders,
    refuse_changed,
    warn_changed,
)
from lightning_unlearn._lightning.trainer_flags import flags_of
from lightning_unlearn._weights.module_state import check_starting_state
from lightning_unlearn._weights.stored import Start, check_architecture, read_file, state_of
from lightning_unlearn.errors import counted, some
from lightning_unlearn.store import RunRecord
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, contains, union, without
from lightning_unlearn.store.records import Use
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.roles import WEIGHTS


def check_ids(job: Job, *, compare_rows: bool = True) -> None:
    """That the ids still name the recorded rows. Every method that reads by id needs this."""
    fit_data, findings = job.fit_data, job.findings
    if compare_rows and len(fit_data.catalogue.rows):
        check_rows(job.store, fit_data.catalogue, job.record.recipe["rows"], job.erased, findings)
    for catalogue in fit_data.catalogues:
        unrecorded = catalogue.owned(job.own) & (catalogue.numbers != UNKNOWN)
        unrecorded &= ~contains(job.erased.samples, catalogue.numbers)
        if unrecorded.any():
            ids = [catalogue.ids[position] for position in np.flatnonzero(unrecorded)]
            findings.refuse(
                f"The rows {some(ids)} now belong to a subject of this request, but were not "
                "recorded as theirs. Add those ids to the request, or correct subjects=."
            )


def check_subjects(job: Job) -> None:
    """A model that was recorded without subjects may hold anyone's rows."""
    if job.model is None or not job.store.lineage.lacks_subjects(job.model):
        return
    if job.tracker.id_columns.subjects is None:
        job.findings.refuse(
            f"{job.model.label!r} was recorded without subjects, so it is unknown which of its "
            "rows are theirs. Pass the rows' ids instead, or give the callback subjects=."
        )
    else:
        with job.findings.collecting():
            check_ids(job)


def check_against_record(job: Job, start: Start, *, plans_batches: bool) -> None:
    """For training again as recorded. ``plans_batches`` is the learner's."""
    with job.findings.collecting():
        check_module(job, start)
    with job.findings.collecting():
        check_same_settings(job, plans_batches=plans_batches)
        check_ids(job)
        job.fit_data = recorded_rows(job, last_runs(job)).data
        check_rows_on_offer(job, plans_batches=plans_batches)


def check_same_settings(job: Job, *, plans_batches: bool) -> None:
    findings, recipe = job.findings, job.record.recipe
    check_settings(job.trainer, recipe, _was_steered(job), findings)
    loaders = describe_loaders(job.fit_data, sharded=plans_batches)
    refuse_changed("The loader", recipe["loaders"]["shaping"], loaders["shaping"], findings)
    warn_changed(recipe["loaders"]["incidental"], loaders["incidental"], findings)


def check_rows_on_offer(job: Job, *, plans_batches: bool) -> None:
    runs = last_runs(job)
    job.fit_data.require_rows(job.erased)
    _check_retained(job, runs)
    _check_validation(job, runs, steered=_was_steered(job), moves_bits=not plans_batches)


def _was_steered(job: Job) -> bool:
    return any(run.steered for run in job.trained_runs)


def note_limits(job: Job) -> None:
    """What holds for any retraining."""
    sharded = "sisa" in job.record.recipe
    note_timing(job.trainer, job.fit_data, job.findings, sharded=sharded, steered=_was_steered(job))
    if any(map(is_stream, job.fit_data.train)):
        job.findings.note(
            "A stream's rows are unchecked; erased ones were dropped as it yielded them."
        )
    note_unchecked_validation(job)


def note_unchecked_validation(job: Job) -> None:
    if job.record.recipe.get(UNCHECKED):
        job.findings.note(
            "Validation was not checked: it used another dataset, without val_ids. An erased "
            "sample may be among its rows."
        )


def check_module(job: Job, start: Start) -> None:
    module, model = job.module, job.record
    lazy = tuple(f"{name}." for name in lazy_layers(module))
    drawn_later = {name: value for name, value in state_of(module).items() if name.startswith(lazy)}
    check_architecture(module, drawn_later | start.state, model.label)
    if was_trained_here(module) or "module" not in model.recipe:
        # Its attributes are put back as they were before that fit.
        return
    roles = [role for role in model.files if role.partition("/")[0] == WEIGHTS]
    if roles and any(True for _ in module.buffers()):
        trained = read_file(job.store, model, roles[0]).keys() | model.recipe["inherited"].keys()
    else:
        trained = set(start.state)
    fixed = {name: value for name, value in start.state.items() if name not in trained}
    check_starting_state(job.store, module, model.recipe["module"], fixed, job.findings)


def _check_retained(job: Job, runs: list[RunRecord]) -> None:
    if not runs or runs[-1].members is None or any(map(is_stream, job.fit_data.train)):
        return
    missing, extra = _difference(job, runs, "train")
    if flags_of(job.trainer)["reload_dataloaders_every_n_epochs"]:
        # Later epochs may offer the rest.
        missing = NO_NUMBERS
    if len(missing) or extra:
        job.findings.refuse(
            f"The retained ids differ from the recorded run's: {_described(job, missing, extra)}. "
            "Pass the recorded rows, less any erased ones. Add deleted rows to the request, and "
            "fit again to take in new ones."
        )


def _check_validation(job: Job, runs: list[RunRecord], *, steered: bool, moves_bits: bool) -> None:
    missing, extra = _difference(job, runs, "validate")
    was_unchecked = bool(job.record.recipe.get(UNCHECKED))
    if was_unchecked and job.fit_data.val:
        return
    if len(missing) or extra or was_unchecked:
        if steered:
            cause = "it is missing" if was_unchecked else _described(job, missing, extra)
            job.findings.refuse(
                f"Validation steered the recorded run, and its data differs: {cause}. Pass the "
                "recorded val_dataloaders, with or without the erased rows."
            )
        elif moves_bits:
            job.findings.warn(
                "The samples are removed, but the bits may not reproduce the recorded run: its "
                "validation data differs, and validation draws random numbers."
            )


def _difference(job: Job, runs: list[RunRecord], use: Use) -> tuple[Numbers, list[str]]:
    """The recorded samples that are not on offer, and the ids on offer that were not recorded."""
    fit_data, lineage = job.fit_data, job.store.lineage
    blobs = {run.members if use == "train" else run.val_members: run for run in runs}
    recorded = union(lineage.members(run, use) for run in blobs.values())
    offered = fit_data.members(use, job.erased)
    assert offered is not None
    ever = job.erased.samples
    missing = without(without(without(recorded, offered), ever), job.vanished)
    unrecorded = without(without(offered, recorded), ever)
    extra: list[str] = []
    for catalogue in fit_data.catalogues:
        strange = contains(unrecorded, catalogue.numbers)
        for loader in fit_data.train if use == "train" else fit_data.val:
            if not is_stream(loader) and (catalogue.numbers == UNKNOWN).any():
                positions = catalogue.rows.positions(loader.dataset)[offered_indices(loader)]
                positions = positions[positions >= 0]
                new = (catalogue.numbers == UNKNOWN) & ~catalogue.barred(job.erased)
                strange[positions[new[positions]]] = True
        extra += [catalogue.ids[position] for position in np.flatnonzero(strange)]
    return missing, extra


def _described(job: Job, missing: Numbers, extra: list[str]) -> str:
    parts = []
    if len(missing):
        catalogue = job.fit_data.catalogue
        positions = np.flatnonzero(contains(missing, catalogue.numbers))
        named = (
            f" (such as {some([catalogue.ids[p] for p in positions])})" if len(positions) else ""
        )
        parts.append(f"{counted(len(missing), 'recorded row')} missing{named}")
    if extra:
        parts.append(f"{counted(len(extra), 'row')} added ({some(extra)})")
    return " and ".join(parts)
