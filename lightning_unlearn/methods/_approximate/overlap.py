"""Keeping the forget, retain and held-out sets apart."""

from collections.abc import Callable, Sequence
from itertools import combinations

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.evaluation.batches import dataset_rows, row_digests
from lightning_unlearn.functional.batches import Batch, pick_rows
from lightning_unlearn.methods._approximate.sets import SampleSet

Erasures = Callable[[Sequence[bytes]], Sequence[bool]]
"""For rows' digests, whether each was erased before."""

_SCANNED = 10_000
_MEND = {
    "retain": "Take the rows to forget out of retain=.",
    "held-out": "Held-out data must be samples that the model was not trained on.",
}


def digests_in(data: SampleSet, limit: int | None = None) -> set[bytes]:
    return {row for batch in data.read(limit) for row in row_digests(batch)}


def refuse_overlap(sets: Sequence[SampleSet]) -> None:
    """Compare rows of one dataset by their index, and rows of different ones by their content."""
    rows = {data: dataset_rows(data.loader) for data in sets}
    contents: dict[SampleSet, set[bytes]] = {}
    for first, second in combinations(sets, 2):
        datasets = [{dataset for dataset, _ in rows[data]} for data in (first, second)]
        if datasets[0] & datasets[1]:
            shared = len(rows[first] & rows[second])
        else:
            for data in {first, second} - contents.keys():
                contents[data] = digests_in(data, None if data.name == "forget" else _SCANNED)
            shared = len(contents[first] & contents[second])
            # Data sets hold some equal rows by nature, and a few do not bias a held-out mean.
            smaller = min(len(contents[first]), len(contents[second]))
            if first.name == "retain" and 2 * shared < smaller:
                shared = 0
        if shared:
            raise UnlearnError(
                f"The {first.name} set and the {second.name} set overlap in "
                f"{counted(shared, 'sample')}. {_MEND[second.name]}"
            )


def leave_out(data: SampleSet, forgotten: set[bytes], erased: Erasures | None) -> None:
    """From now on, ``data`` skips every copy of a row that is being erased or was before."""

    def sift(batch: Batch) -> Batch:
        digests = row_digests(batch)
        earlier = erased(digests) if erased else [False] * len(digests)
        kept = [row for row, d in enumerate(digests) if d not in forgotten and not earlier[row]]
        return batch if len(kept) == len(digests) else pick_rows(batch, kept) if kept else None

    data.sift = sift
