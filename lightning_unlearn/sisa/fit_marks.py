"""What a sharded fit records, so that a later request can check what it keeps."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_unlearn._learners.fit_start import OUTSIDE
from lightning_unlearn._learners.isolation.rows import is_readable, reader_of, record_contents
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.module_state import keyed
from lightning_unlearn.errors import some, warn
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.numbers import union, within
from lightning_unlearn.store.roles import CONTENTS, ROWS
from lightning_unlearn.store.row_digests import RowDigests

AVOIDING_RETRAINS = (
    "Every request will then train all shards again. To keep requests cheap, compute such values "
    "from other data and fix them, or from each shard's own batches, inside the module."
)


@contextmanager
def marking(shards: Shards, model: Model, earlier: Model | None) -> Iterator[None]:
    """Around training. ``earlier`` is the fit whose stages this one keeps, if it keeps any."""
    store, fit_data, lead = shards.store, shards.fit_data, ranks_of(shards.store).lead
    outside = shards.outside_state()
    reader, began = reader_of(fit_data, own_seeds=True), time.perf_counter()

    def before() -> None:
        # Kept stages were trained on the rows, and with the values, that were recorded for them.
        old = earlier and RowDigests.of(store, earlier, ROWS)
        marks = earlier.recipe.get(OUTSIDE, {}) if earlier else keyed(store, outside.digests)
        is_known = is_readable(model.recipe) and (earlier is None or old is not None)
        rows = reader.read(shards.erased) if is_known else None
        with store.journal.transaction():
            store.recording.amend_model(model, recipe={OUTSIDE: marks})
            store.recording.set_files(model, {ROWS: None, CONTENTS: None})
            if rows is not None:
                kept = union(store.lineage.members(run) for run in _inherited_runs(shards, model))
                (old.within(kept).joined(rows) if old else rows).save(store, model, ROWS)

    lead(before)
    yield
    changed = outside.after_training()
    if ranks_of(store).is_first:
        _warn_of_shared_state(shards, model, changed)
        if outside.logs:
            marks = {k: v for k, v in model.recipe[OUTSIDE].items() if k not in outside.logs}
            store.recording.amend_model(model, recipe={OUTSIDE: marks})
    seconds = time.perf_counter() - began
    lead(lambda: record_contents(model, fit_data, shards.erased, seconds) if reader.drew else None)


def _inherited_runs(shards: Shards, model: Model) -> list[RunRecord]:
    return [run for run in shards.store.lineage.runs(model) if run.model != model.id]


def _warn_of_shared_state(shards: Shards, model: Model, changed: list[str]) -> None:
    if model.request is not None:
        return
    lineage = shards.store.lineage
    if changed and shards.sharding.shards > 1:
        warn(
            f"Training changed {some(changed)}, which lies outside the module and so passes from "
            f"one shard to the next. If training also reads it, the shards are not isolated. "
            f"{AVOIDING_RETRAINS}"
        )
    most = max(
        (len(within(shards.samples, lineage.read(r))) for r in lineage.runs(model)), default=0
    )
    if 2 * most > len(shards.samples):
        warn(
            "A hook reads the whole training set outside the training loop, so each shard sees "
            f"the rows of the others. {AVOIDING_RETRAINS} trainer.train_dataloader yields those."
        )
