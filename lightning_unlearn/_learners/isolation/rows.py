"""The rows' digests: recording them with a fit, and comparing them at a request."""

import numpy as np

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.item_digests import ItemReader
from lightning_unlearn._learners.job import Job
from lightning_unlearn.errors import some
from lightning_unlearn.store import Erased, Model
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, contains, without
from lightning_unlearn.store.roles import CONTENTS, ROWS
from lightning_unlearn.store.row_digests import RowDigests

# Digests that serve only to find copies get this share of the fit's time, and at least this long.
_SHARE, _LEAST_SECONDS = 0.005, 0.05


def reader_of(fit_data: FitData, *, own_seeds: bool) -> ItemReader:
    return ItemReader(fit_data, fit_data.store.journal.key, own_seeds)


def is_readable(recipe: dict[str, object]) -> bool:
    """Whether a few rows read the same twice, in this process."""
    return bool(recipe["rows"]["spots"])  # type: ignore[index]


def record_contents(model: Model, fit_data: FitData, erased: Erased, fit_seconds: float) -> None:
    """Of all rows if that is cheap beside the fit, else of a sample."""
    if is_readable(model.recipe):
        seconds = max(_SHARE * fit_seconds, _LEAST_SECONDS)
        contents = reader_of(fit_data, own_seeds=False).read(erased, seconds=seconds)
        contents.save(fit_data.store, model, CONTENTS)


def refuse_moved_ids(job: Job) -> None:
    """Rows that differ are served, unless they are the recorded rows under other ids.

    Then the row that was dropped may not be the erased one.
    """
    recorded = RowDigests.of(job.store, job.record, CONTENTS, ROWS)
    assert recorded is not None
    now = reader_of(job.fit_data, own_seeds=False).read(job.erased)
    changed = recorded.within(recorded.differing(now))
    moved = changed.samples[np.isin(changed.values, now.values)]
    if 2 * len(moved) > len(changed.samples):
        job.findings.refuse(
            f"The rows with ids {some(ids_of(job.fit_data, moved))} failed a spot check: what was "
            "recorded under them now stands under other ids. The data was reordered, and its ids "
            "no longer line up with it. Correct ids=.",
            check="rows",
        )


def find_copies(job: Job, visits: int) -> Numbers:
    """The kept samples with the content of one that this request erases.

    Digests that the fit had no time for are read now, if that is cheap beside ``visits``.
    """
    store, own = job.store, job.own.samples
    digests = RowDigests.of(store, job.record, CONTENTS, ROWS)
    rows = job.record.recipe.get("rows", {"count": 0, "spots": []})
    is_partial = digests is None or 2 * len(digests.samples) < rows["count"]
    is_partial |= digests is not None and len(digests.within(own).samples) < len(own)
    if is_partial and rows["spots"] and visits >= 2 * rows["count"]:
        is_there = any(contains(own, c.numbers).any() for c in job.fit_data.catalogues)
        if is_there:
            now = reader_of(job.fit_data, own_seeds=False).read(job.erased)
            digests = now.joined(_erased_rows(job, digests))
    if digests is None:
        return NO_NUMBERS
    same = digests.samples[np.isin(digests.values, digests.within(own).values)]
    return without(same, job.erased.samples)


def _erased_rows(job: Job, recorded: RowDigests | None) -> RowDigests:
    """Their digests, read only where none was recorded."""
    known = (recorded or RowDigests(NO_NUMBERS, np.empty(0, np.uint64))).within(job.own.samples)
    try:
        missing = without(job.own.samples, known.samples)
        return known.joined(reader_of(job.fit_data, own_seeds=False).read(None, missing))
    except Exception:
        # The erased rows' files may be gone already.
        return known


def ids_of(fit_data: FitData, samples: Numbers) -> list[str]:
    return [
        text
        for catalogue in fit_data.catalogues
        for text in catalogue.ids.at(np.flatnonzero(contains(samples, catalogue.numbers)))
    ]
