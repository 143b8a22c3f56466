"""Whether a Trainer is set up as it was for a recorded fit."""

from typing import Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.record_checks import check_ids
from lightning_unlearn._lightning.settings import check_conditions, refuse_changed
from lightning_unlearn._weights.stored import Start, check_architecture
from lightning_unlearn.errors import counted
from lightning_unlearn.integrations.huggingface.trainer.data import fit_data_of
from lightning_unlearn.integrations.huggingface.trainer.fit import (
    describe_arguments,
    describe_environment,
)
from lightning_unlearn.store.numbers import union, without
from lightning_unlearn.store.registry import UNKNOWN


def check_against_record(job: Job, trainer: Any, start: Start) -> None:
    """Adds each difference to the job's findings."""
    with job.findings.collecting():
        check_architecture(job.module, start.state, job.record.label)
        recorded = job.record.recipe["arguments"]
        refuse_changed("The Trainer", recorded, describe_arguments(trainer), job.findings)
        environment = job.record.recipe["environment"]
        check_conditions(environment, describe_environment(trainer), job.findings)
        check_ids(job)
        job.fit_data.require_rows(job.erased)
        _check_rows(job, trainer)


def _check_rows(job: Job, trainer: Any) -> None:
    last = job.trained_runs[-1]
    fit_data = fit_data_of(job.store, job.tracker.id_columns, trainer)
    for use in ("train", "validate") if last.steered else ("train",):
        if (offered := fit_data.members(use, job.erased)) is None or last.members is None:
            continue
        recorded = job.store.lineage.members(last, use)
        differing = union([without(recorded, offered), without(offered, recorded)])
        rows = len(without(differing, job.erased.samples))
        catalogue = fit_data.catalogue if use == "train" else fit_data.val_catalogue
        if catalogue:
            rows += int(((catalogue.numbers == UNKNOWN) & ~catalogue.barred(job.erased)).sum())
        if rows:
            job.findings.refuse(
                f"The {'train' if use == 'train' else 'eval'}_dataset differs from the "
                f"recorded one in {counted(rows, 'row')}. Pass the recorded rows, less any "
                "erased ones. Add deleted rows to the request, and train again for new ones."
            )
