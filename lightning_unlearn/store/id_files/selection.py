"""The ids and subjects that a command was given, directly and in files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.id_files.id_list import read_id_file
from lightning_unlearn.store.id_files.suggestions import known_in
from lightning_unlearn.store.ids import Kind, distinct_ids
from lightning_unlearn.store.store import Store

Paths = Iterable[str | os.PathLike[str]] | None


@dataclass
class NamedIds:
    """Canonical ids and subjects, and the notes on the files that they came from."""

    ids: list[str] = field(default_factory=list)
    subjects: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def select(
    store: Store | None,
    ids: Any,
    subjects: Any,
    id_files: Paths,
    subject_files: Paths,
    **reading: Any,
) -> NamedIds:
    """Gather canonical ids and subjects. ``reading`` goes to ``read_id_file``.

    With a store, a row that looks like a header but is one of its ids is refused. A file with
    a header and no rows adds nothing, so the result may be empty.
    """
    selection = NamedIds()

    def gather(kind: Kind, what: str, given: Any, paths: Paths) -> list[str]:
        values = distinct_ids(given, what)
        known = known_in(store, kind) if store else None
        for path in paths or ():
            listed = read_id_file(path, known=known, allow_empty=True, **reading)
            values += listed.values
            selection.notes += listed.notes
        return distinct_ids(values, what)

    selection.ids = gather("sample", "ids", ids, id_files)
    selection.subjects = gather("subject", "subjects", subjects, subject_files)
    if not (selection.ids or selection.subjects or id_files or subject_files):
        raise UnlearnError(
            "No id or subject was given. Name some, or pass --ids-file or --subjects-file."
        )
    return selection
