"""Taking the data as it is today, and finding in it the rows that a recorded fit had."""

from typing import Any

from lightning_unlearn._data.row_order import Arrangement, RowOrder, arrange
from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.trainer_flags import flags_of
from lightning_unlearn._weights.stored import read_file
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import RunRecord
from lightning_unlearn.store.numbers import union
from lightning_unlearn.store.roles import segment_role


def last_runs(job: Job) -> list[RunRecord]:
    """A shard's last run had all of its rows on offer."""
    by_order = sorted(job.trained_runs, key=lambda run: (run.slice or 0, run.id))
    return list({run.shard: run for run in by_order}.values())


def recorded_rows(
    job: Job, runs: list[RunRecord], batching: dict[str, Any] | None = None
) -> Arrangement:
    """The given data with the rows of ``runs``, each on its recorded side and in its place."""
    data, lineage = job.given_data, job.store.lineage
    # Loaders that are built again for each epoch have no one list of rows.
    if not runs or flags_of(job.trainer)["reload_dataloaders_every_n_epochs"]:
        return Arrangement(data)
    if (role := segment_role("order", runs[-1].id)) in job.record.files:
        order = RowOrder.unpacked(read_file(job.store, job.record, role))
    elif runs[-1].members is None:
        return Arrangement(data)
    else:
        val = union(lineage.members(run, "validate") for run in runs)
        is_named = len(val) and data.validation_is_checked
        train = union(map(lineage.members, runs))
        order = RowOrder([train], [val] if is_named else [], is_ordered=False)
    return arrange(data, order, job.erased, batching)


def allow_missing(job: Job, missing: int, expected: int, whose: str) -> None:
    """A job that runs by itself must not publish a model from half a table."""
    if missing > job.max_missing * expected:
        raise UnlearnError(
            f"{missing:,} of the {counted(expected, 'row')} of {whose} are missing from the data, "
            f"and no request erased them. That is over {job.max_missing:.0%}. Pass data that has "
            "them too; or, if they are gone for good, raise max_missing=."
        )
    if missing:
        job.findings.warn(
            f"{counted(missing, 'row')} of {whose} vanished from the data without a request, so "
            "the model is trained without them too."
        )


def tell_of(job: Job, arrangement: Arrangement, *, order_counts: bool) -> None:
    note = job.findings.note
    if arrangement.added:
        note(f"{counted(arrangement.added, 'row')} that the recorded fit did not have went unused.")
    if arrangement.moved:
        note(
            f"The split into training and validation has moved {counted(arrangement.moved, 'row')} "
            "since the fit. The recorded split is used."
        )
    if arrangement.reordered and order_counts:
        note("The rows are in another order than at the fit. The recorded order is used.")
