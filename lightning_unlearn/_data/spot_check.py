"""Noticing that ids no longer name the rows that they named, by a few rows' fingerprints."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from lightning_unlearn._data.catalogue import Catalogue
from lightning_unlearn._data.indexed_loader import own_reads
from lightning_unlearn._runtime.randomness import (
    isolated,
    owned_generators,
    seed_generators,
    seed_globals,
)
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.numbers import as_set, contains

_SPOTS = 24
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
UNCHECKED = "The rows are unchecked against the recorded run: they cannot be read reproducibly."


def describe_rows(store: Store, catalogue: Catalogue, erased: Erased) -> dict[str, Any]:
    """What a later check needs: keyed fingerprints of rows spread from the first to the last."""
    usable = np.flatnonzero(~catalogue.barred(erased))
    positions = usable[_spread(len(usable))].tolist()
    first, second = (_fingerprints(store, catalogue, positions) for _ in range(2))
    spots = [
        [int(catalogue.numbers[position]), mark]
        for position, mark, again in zip(positions, first, second, strict=True)
        if mark is not None and mark == again
    ]
    return {"positional": catalogue.positional, "count": len(catalogue.rows), "spots": spots}


def spot_marks(store: Store, catalogue: Catalogue) -> list[str | None]:
    """Of a few rows, by position. None stands for one that does not read the same twice."""
    positions = _spread(len(catalogue.rows))
    first, second = (_fingerprints(store, catalogue, positions) for _ in range(2))
    return [mark if mark == again else None for mark, again in zip(first, second, strict=True)]


def _spread(rows: int) -> list[int]:
    return [*map(round, np.linspace(0, rows - 1, min(_SPOTS, rows)))]


def check_rows(
    store: Store,
    catalogue: Catalogue,
    recorded: Mapping[str, Any],
    erased: Erased,
    findings: Findings,
) -> None:
    if catalogue.positional and recorded["count"] != len(catalogue.rows):
        findings.refuse(_resized(catalogue, recorded))
    elif (changed := _changed_ids(store, catalogue, recorded, erased)) is None:
        findings.note(UNCHECKED)
    elif changed:
        findings.refuse(
            f"{_failed(catalogue, changed)} Restore the rows, or correct ids=.", check="rows"
        )


def check_positions(store: Store, catalogue: Catalogue, erased: Erased) -> None:
    """Before a fit with positional ids: do they still mean what they meant in this store?"""
    earlier = [m for m in store.records.models.values() if "rows" in m.recipe and m.weights]
    if not (catalogue.positional and earlier and len(catalogue.rows)):
        return
    recorded = earlier[-1].recipe["rows"]
    changed = _changed_ids(store, catalogue, recorded, erased)
    growth = len(catalogue.rows) - recorded["count"]
    if changed == [] and growth >= 0:
        return
    if growth or (changed is None and not recorded["positional"]):
        problem = _resized(catalogue, recorded)
    elif changed:
        problem = (
            f"{_failed(catalogue, changed)} If only that changed, pass ids=range(len(dataset))."
        )
    else:
        return
    if erased.bars_anything:
        raise UnlearnError(f"Erased rows could come back. {problem}")
    warn(f"The earlier models in this store may have other rows under the same ids. {problem}")
    for model in earlier if growth else ():
        if model.live and model.recipe["rows"]["positional"]:
            store.recording.amend_model(model, gap="its positional ids were reused for other rows")


def _resized(catalogue: Catalogue, recorded: Mapping[str, Any]) -> str:
    was = "positional ids" if recorded["positional"] else "ids of its own"
    return (
        f"The dataset has {len(catalogue.rows):,} rows and positional ids, but was recorded with a "
        f"length of {recorded['count']:,} and {was}, so a position may now name another row. Pass "
        "ids= with the id that each remaining row had; for another dataset, use another store."
    )


def _failed(catalogue: Catalogue, changed: list[str]) -> str:
    return (
        f"The rows with {'positional ' * catalogue.positional}ids {some(changed)} failed a spot "
        "check: they differ from the recorded ones. The data was reordered or edited, its ids no "
        "longer line up with it, or its preprocessing changed."
    )


def _changed_ids(
    store: Store, catalogue: Catalogue, recorded: Mapping[str, Any], erased: Erased
) -> list[str] | None:
    """None if no row could be compared. A readmitted row may well have been corrected."""
    marks = dict(recorded["spots"])
    present = contains(as_set(list(marks)), catalogue.numbers)
    positions = np.flatnonzero(present & ~contains(erased.samples, catalogue.numbers)).tolist()
    found = zip(positions, _fingerprints(store, catalogue, positions), strict=True)
    changed = [catalogue.ids[p] for p, mark in found if mark != marks[catalogue.numbers[p]]]
    return changed if positions else None


def _fingerprints(store: Store, catalogue: Catalogue, positions: list[int]) -> list[str | None]:
    generators = owned_generators(*catalogue.rows.parts)
    marks: list[str | None] = []
    with isolated(*generators), own_reads:
        for position in positions:
            # Under one seed, random augmentation repeats itself.
            seed_globals(0)
            seed_generators(generators, 0)
            try:
                digest = digest_of(_content(catalogue.rows.read(position)))
            except Exception:
                # Some datasets can be read only by their loader's workers.
                marks.append(None)
            else:
                marks += hex_tokens(store.registry.tokens("content", [digest]))
    return marks


def _content(row: Any) -> Any:
    if isinstance(row, Mapping):
        return {key: _content(value) for key, value in row.items()}
    if isinstance(row, list | tuple):
        return [_content(value) for value in row]
    if isinstance(row, Tensor | np.ndarray | str):
        return row
    if hasattr(row, "__array_interface__"):
        return np.asarray(row)
    if _ADDRESS.search(repr(row)):
        return _content(vars(row))
    return row
