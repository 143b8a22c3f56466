"""Rows that list several ids, as packed sequences do.

Such a row is a sample of its own, named by its ids. The store links each id to the rows that hold
it, so a text that was split across rows takes all of them along.
"""

import json
import re
from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import Erased
from lightning_unlearn.store.columns import Ids
from lightning_unlearn.store.ids import canonical_id, canonical_ids
from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.store.registry import Registry
from lightning_unlearn.store.token_search import among

_ONE_ID = re.compile(r'\[("(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-f]{4})*")\](?: \d+)?')


def is_packed(ids: Any, what: str) -> bool:
    if isinstance(ids, np.ndarray) and ids.ndim > 1:
        # Its rows, like tuples, are more likely keys of several parts.
        raise UnlearnError(
            f"{what} is a table of shape {ids.shape}. Give one id a row; or, if each row is packed "
            "from several samples, a list of lists, as by tolist()."
        )
    if isinstance(ids, range) or (isinstance(ids, np.ndarray) and ids.dtype != object):
        return False
    may_list = any(issubclass(kind, list | np.ndarray | Tensor) for kind in set(map(type, ids)))
    return may_list and any(map(_lists_ids, ids))


def document_of(name: str) -> str:
    """The id that a row lists, if it lists just one. Any other row stands for itself."""
    found = _ONE_ID.fullmatch(name)
    return json.loads(found[1]) if found else name


def owners_of(ids: list[str], subjects: list[str], where: str) -> list[str]:
    """The subject of each id, or none at all."""
    if len(subjects) not in (0, 1, len(ids)):
        raise UnlearnError(
            f"{where} has {counted(len(ids), 'id')} but {len(subjects)} subjects. Give each id "
            "exactly one subject, in the same order."
        )
    return subjects * len(ids) if len(subjects) == 1 else subjects


class PackedRows:
    """A column of ids in which some rows have a list, and the column of their subjects.

    Attributes:
        names: Each row's own id.
    """

    def __init__(self, ids: Any, subjects: Any, prefix: str = "") -> None:
        self.names: list[str] = []
        members: list[str] = []
        rows: list[int] = []
        owned: list[str] = []
        owners: list[str] = []
        seen: Counter[str] = Counter()
        what = f"{prefix}ids"
        for row, value in enumerate(ids):
            theirs = canonical_ids(subjects[row], f"{prefix}subjects") if len(subjects) else []
            if not _lists_ids(value):
                self.names.append(canonical_id(value, what))
                owned += self.names[-1:] * len(theirs)
                owners += theirs
                continue
            if not (listed := canonical_ids(value, what)):
                raise UnlearnError(
                    f"Row {row} has an empty list in {what}. List the ids of what it holds, or "
                    "drop the row."
                )
            # A long text may fill several rows alone.
            seen[name := json.dumps(listed, ensure_ascii=False)] += 1
            self.names.append(name if seen[name] == 1 else f"{name} {seen[name]}")
            members += listed
            rows += [row] * len(listed)
            owned += listed if theirs else []
            owners += owners_of(listed, theirs, f"Row {row}")
        self._members, self._rows = Ids(members), np.array(rows, np.int64)
        self._owned, self._owners = Ids(owned), Ids(owners)

    def register(self, registry: Registry, numbers: Numbers) -> None:
        """``numbers`` are those of the rows."""
        registry.pack(registry.register("sample", self._members), numbers[self._rows])
        if self._owners:
            owners = registry.register("subject", self._owners)
            registry.link(owners, registry.numbers("sample", self._owned))

    def barred_rows(self, registry: Registry, erased: Erased) -> Numbers:
        """Those that hold a barred id, whether or not the store knows the row."""
        tokens = registry.tokens("sample", self._members)
        known = contains(erased.barred, registry.lookup("sample", tokens))
        return self._rows[known | among(erased.sample_tokens, tokens)]


def _lists_ids(value: Any) -> bool:
    return isinstance(value, list) or getattr(value, "ndim", 0) > 0
