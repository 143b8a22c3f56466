"""Copying a data set without its erased rows, and finding the Arrow files that still hold them.

``filter`` and ``select`` only hide rows, and ``cleanup_cache_files`` leaves the first file alone.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.integrations.huggingface.batches import require_columns
from lightning_unlearn.integrations.huggingface.internals import is_cache_file
from lightning_unlearn.integrations.huggingface.models import library
from lightning_unlearn.store import Leftover, Store
from lightning_unlearn.store.files import explain_write_errors, file_digest
from lightning_unlearn.store.ids import Kind, canonical_ids
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.registry import UNKNOWN

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict
    from pyarrow import Table

Folder = str | os.PathLike[str]

_DELETABLE = "it holds erased rows"


@dataclass(frozen=True)
class CleanCopy:
    """What ``save_without_erased`` wrote and found.

    Attributes:
        dataset: The copy, as ``load_from_disk`` gives it.
        removed: How many rows it lacks.
        leftovers: The Arrow files that still hold erased rows, or may.
        purged: Those that were deleted.
    """

    dataset: Dataset | DatasetDict
    removed: int
    leftovers: list[Path]
    purged: list[Path]


def save_without_erased(
    dataset: Dataset | DatasetDict,
    folder: Folder,
    store: Folder | Store,
    *,
    ids: str = "id",
    subjects: str | None = None,
    purge: bool = False,
    search: Iterable[Folder] = (),
) -> CleanCopy:
    """Write a copy of a ``Dataset`` or ``DatasetDict`` that physically lacks the erased rows.

    Args:
        dataset: The data, with or without the erased rows.
        folder: Where the copy is saved. It must be new or empty.
        store: The store that recorded the erasures.
        ids: The column of ids. A row that lists several goes if any of them is erased.
        subjects: The column of subjects, so that an erased person's new rows go too.
        purge: Delete the Arrow files that are known to hold erased rows. One that is no cache
            stays if it has rows or columns that the copy lacks.
        search: Folders of this data set's Arrow files, besides those that it is read from.

    Returns:
        The copy, and the Arrow files that were deleted or still hold erased rows.

    Raises:
        UnlearnError: If the data streams, a column is missing, the store knows none of the ids,
            every row is erased, or the copy cannot be written. Nothing is deleted then.
    """
    datasets, folder = library("datasets"), Path(folder).expanduser()
    splits = dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}
    if not splits or not all(isinstance(split, datasets.Dataset) for split in splits.values()):
        raise UnlearnError(
            f"The data is a {type(dataset).__name__}, which has no files to copy. Pass a Dataset "
            "or a DatasetDict; load a stream without streaming=True first."
        )
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UnlearnError(f"{folder} is not empty, and is left as it is. Name a new folder.")
    homes = {Path(file["filename"]).parent for s in splits.values() for file in s.cache_files}
    searched = set(map(_searched, [search] if isinstance(search, str | os.PathLike) else search))
    homes |= searched
    erasures = _Erasures(Store(store), ids, subjects)
    tables = {name: split.with_format(None) for name, split in splits.items()}
    masks = erasures.in_splits(tables)
    kept, gone = (
        {
            name: table.select(np.flatnonzero(masks[name] == erased), keep_in_memory=True)
            for name, table in tables.items()
        }
        for erased in (False, True)
    )
    if not sum(map(len, kept.values())):
        raise UnlearnError("Every row is erased, so a copy would be empty. Delete the data set.")
    inspector = _Inspector(erasures, list(kept.values()), list(gone.values()))
    files = sorted({path for home in homes for path in home.glob("*.arrow")})
    verdicts = {path: inspector.verdict(path) for path in files}
    # Deleting a link would leave the rows where they are.
    due = [p for p in files if purge and verdicts[p] == _DELETABLE and not p.is_symlink()]
    digests = {path: file_digest(path) for path in due}
    _save(datasets.DatasetDict(kept) if isinstance(dataset, Mapping) else kept[""], folder)
    copy = datasets.load_from_disk(str(folder))
    purged = [path for path, digest in digests.items() if Leftover(path, digest).delete()]
    leftovers = [path for path in files if verdicts[path] and path not in purged]
    for path in leftovers if purge else ():
        cause = "it cannot be deleted" if verdicts[path] == _DELETABLE else verdicts[path]
        warn(f"{path} was not purged: {cause}. Look at it, and delete it yourself.")
    if not searched and not all(split.cache_files for split in splits.values() if len(split)):
        warn(
            "The data is held in memory, so the files that it may have been read from were not "
            "searched, and may still hold erased rows. Name their folders as search=."
        )
    return CleanCopy(copy, sum(map(len, gone.values())), leftovers, purged)


class _Erasures:
    def __init__(self, store: Store, ids: str, subjects: str | None) -> None:
        if not isinstance(ids, str) or not isinstance(subjects, str | None):
            raise UnlearnError(
                "ids= and subjects= must name columns, since the copy's rows have other positions. "
                "Add them first: dataset.add_column('id', values)."
            )
        self.ids, self._store, self._erased = ids, store, store.erasures.all()
        self._columns: dict[Kind, str] = {"sample": ids}
        if subjects is not None:
            self._columns["subject"] = subjects

    def in_splits(self, splits: Mapping[str, Dataset]) -> dict[str, np.ndarray]:
        for split in splits.values():
            require_columns(split.column_names, self._columns.values())
        names = [text for split in splits.values() for text in _flat(split[self.ids][:])[0]]
        registry = self._store.registry
        if (registry.numbers("sample", names) == UNKNOWN).all():
            raise UnlearnError(
                f"The store at {self._store.path} knows none of the {counted(len(names), 'id')} in "
                f"the column {self.ids!r}, such as {some(names[:3])}. Name the column and the "
                "store that training used."
            )
        return {
            name: self.among({column: split[column][:] for column in self._columns.values()})
            for name, split in splits.items()
        }

    def among(self, columns: Mapping[str, list[Any]]) -> np.ndarray:
        """For each row, whether it is erased, by whichever of our columns are there."""
        registry, erased = self._store.registry, self._erased
        mask = np.zeros(len(next(iter(columns.values()))), bool)
        for kind, column in self._columns.items():
            names, rows = _flat(columns.get(column, []))
            tokens = registry.tokens(kind, names)
            if kind == "sample":
                hits = contains(erased.sample_tokens, tokens)
                hits |= contains(erased.barred, registry.lookup(kind, tokens))
            else:
                hits = contains(erased.subject_tokens, tokens)
            mask[rows[hits]] = True
        return mask

    def read(self, table: Table) -> dict[str, list[Any]]:
        present = [name for name in self._columns.values() if name in table.column_names]
        return {name: table[name].to_pylist() for name in present}


class _Inspector:
    def __init__(self, erasures: _Erasures, kept: list[Dataset], gone: list[Dataset]) -> None:
        self._erasures, self._kept, self._gone = erasures, kept, gone

    def verdict(self, path: Path) -> str | None:
        """None for a clean file; else why it is listed."""
        arrow = library("pyarrow")
        try:
            with arrow.memory_map(str(path)) as file:
                return self._judge(path, arrow.ipc.open_stream(file).read_all())
        except (OSError, ValueError, arrow.ArrowException, UnlearnError):
            return "it cannot be read as rows with ids"

    def _judge(self, path: Path, table: Table) -> str | None:
        if table.column_names == ["indices"] or not len(table):
            return None
        columns, ids = self._erasures.read(table), self._erasures.ids
        erased = self._erasures.among(columns) if columns else np.zeros(len(table), bool)
        # The text counts as well, since a later map may have given the rows other ids.
        if not (erased.any() or self._has_erased_text(table)):
            if ids in columns:
                return None
            return f"it has no column {ids!r}, so it is unknown whose rows it holds"
        if is_cache_file(path) or (ids in columns and self._is_copied(table, erased)):
            return _DELETABLE
        return "it may be the only copy of rows or columns that the new one lacks"

    def _has_erased_text(self, table: Table) -> bool:
        """Whether it has a text that, in the data set, only erased rows have."""
        types = library("pyarrow").types
        for field in table.schema:
            if types.is_string(field.type) or types.is_large_string(field.type):
                theirs = _values(self._gone, field.name) - _values(self._kept, field.name)
                if theirs and not theirs.isdisjoint(table[field.name].to_pylist()):
                    return True
        return False

    def _is_copied(self, table: Table, erased: np.ndarray) -> bool:
        """Whether the copy has each of its other rows, value for value."""
        wanted = (
            row for batch in table.filter(~erased).to_batches(1000) for row in batch.to_pylist()
        )
        missing = set(map(digest_of, wanted))
        for split in self._kept:
            if set(table.column_names) <= set(split.column_names):
                copied = split.select_columns(table.column_names).with_format("arrow")
                for batch in copied.iter(1000):
                    missing -= set(map(digest_of, batch.to_pylist()))
        return not missing


def _values(splits: list[Dataset], column: str) -> set[str]:
    own = [split[column][:] for split in splits if column in split.column_names]
    return {value for values in own for value in values if isinstance(value, str)}


def _flat(cells: list[Any]) -> tuple[list[str], np.ndarray]:
    """Every name in a column, and the row of each."""
    names = [canonical_ids(cell) for cell in cells]
    rows = np.repeat(np.arange(len(names)), np.fromiter(map(len, names), np.int64, len(names)))
    return [name for own in names for name in own], rows


def _searched(folder: Folder) -> Path:
    if not (path := Path(folder).expanduser().resolve()).is_dir():
        raise UnlearnError(f"search= names {path}, which is no folder. Check the path.")
    return path


def _save(dataset: Dataset | DatasetDict, folder: Path) -> None:
    """All or nothing, since the old files may be deleted next."""
    with explain_write_errors(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as draft:
            dataset.save_to_disk(str(Path(draft) / "copy"))
            (Path(draft) / "copy").replace(folder)
