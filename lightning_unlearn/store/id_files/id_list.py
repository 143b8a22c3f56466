"""From a file to its ids, with every row accounted for."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.store.id_files.delimited import read_delimited
from lightning_unlearn.store.id_files.rows import ids_in
from lightning_unlearn.store.id_files.structured import read_json
from lightning_unlearn.store.id_files.table import (
    HEAD_ROWS,
    MAX_BYTES,
    MAX_ROWS,
    Known,
    Row,
    Table,
    cell_at,
    column_number,
    find_header,
    fold,
    is_title,
    too_many_rows,
    trim,
)
from lightning_unlearn.store.id_files.workbook import read_workbook
from lightning_unlearn.store.text import decode

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*["{\[]|\[[\s0-9.-]*(,|\]\s*\Z))')
_FOREIGN = {
    b"\xd0\xcf\x11\xe0": "an old Excel workbook (xls), or one with a password",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "a Parquet file",
    b"%PDF-": "a PDF",
    b"{\\rtf": "rich text (RTF)",
    b"\x93NUMPY": "a NumPy array",
}
_MOST_NOTES = 10


@dataclass(frozen=True)
class IdList:
    """What :func:`read_id_file` found in a file."""

    values: list[str]
    """The ids in the file's order, each once."""
    notes: list[str]
    """For the user: every row that is not blank and was not taken as an id, and why."""


def read_id_file(
    path: str | os.PathLike[str],
    column: str | int | None = None,
    *,
    sheet: str | None = None,
    header: bool | None = None,
    known: Known | None = None,
    allow_empty: bool = False,
) -> IdList:
    """Read a list of ids or subjects.

    Args:
        path: A text, CSV, TSV, JSON, JSON Lines or xlsx file.
        column: The column's name, or its number from 1. Needed where there are several.
        sheet: The sheet's name, in a workbook with several.
        header: Whether the first row is a header. By default one is recognised by its words.
        known: A function that returns those of some ids that exist. Given this, a row that looks
            like a header, a title or a comment but holds a known id is refused as ambiguous.
        allow_empty: Accept a file that plainly lists nobody, such as a header with no rows. A
            blank file is refused all the same, since that is what a failed export leaves.

    Returns:
        The ids, and a note on each row that was not taken as one.

    Raises:
        UnlearnError: If the file cannot be read or holds no ids, or if a row is ambiguous, as
            a total or a row without an id is. The message names the row.
    """
    column = None if column is None else trim(str(column))
    try:
        table = _open(Path(path), column, sheet)
        values = _read_column(table, column, header, known or (lambda _: ()), allow_empty)
    except UnlearnError as error:
        raise UnlearnError(f"Cannot read the list {os.fspath(path)!r}: {error}") from error
    if not values:
        table.notes.insert(0, "it lists no ids.")
    notes = table.notes[:_MOST_NOTES]
    if more := len(table.notes) - len(notes):
        notes.append(f"and {counted(more, 'more note')} like these.")
    return IdList(values, [f"{Path(path).name}: {note}" for note in notes])


def _open(path: Path, column: str | None, sheet: str | None) -> Table:
    try:
        with path.open("rb") as file:
            # The size of a pipe is not known until it is read.
            too_big = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_big else file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UnlearnError(f"{error.strerror}. Check the path.") from error
    if too_big or len(data) > MAX_BYTES:
        raise UnlearnError(
            f"it is larger than {MAX_BYTES // 2**20} MiB, the most that one list may be. "
            "Keep only the column of ids, or split it into several files."
        )
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, column, sheet)
    for start, kind in _FOREIGN.items():
        if data.startswith(start):
            raise UnlearnError(f"it is {kind}. Save the list as CSV (UTF-8) or xlsx.")
    text, guessed = decode(data)
    if not trim(text):
        raise _empty("no ids")
    is_json = path.suffix.lower() in _JSON_SUFFIXES or _JSON_START.match(text)
    table = read_json(text, column) if is_json else read_delimited(text, column)
    table.ascii_only = guessed
    return table


def _read_column(
    table: Table, column: str | None, header: bool | None, known: Known, allow_empty: bool
) -> list[str]:
    rows = iter(table.rows)
    head = list(islice(rows, HEAD_ROWS))
    names = table.header
    above: list[Row] = []
    if names is None:
        position = None if header is False else find_header(head, column)
        if header and position is None and head:
            position = 0
        if position is not None:
            above, head = head[: position + 1], head[position + 1 :]
        names = above[-1][1] if above else ()
    if not head:
        _require_plainly_empty(table, above, None if header else known, allow_empty)
        return []
    index = _choose_column(table, names, head, column)
    _account_for(above, index, table, None if header else known)
    # With a column named, whatever else a row holds is beside the point, unless it has more
    # cells than the header: then a stray delimiter may have shifted the id.
    width = len(names) or (None if column else index + 1)
    values = ids_in(table, chain(head, rows), index, width, names, known)
    if len(values) > MAX_ROWS:
        raise too_many_rows()
    if not (values or allow_empty):
        raise _empty("no ids")
    distinct = list(dict.fromkeys(values))
    if repeats := len(values) - len(distinct):
        table.notes.append(f"{counted(repeats, 'repeated id')} counted once.")
    return distinct


def _require_plainly_empty(
    table: Table, above: list[Row], known: Known | None, allow_empty: bool
) -> None:
    if not above:
        # Only JSON can say that a list is empty without giving it a header.
        if not (allow_empty and table.unit == "entry"):
            raise _empty("no ids")
        return
    *titles, (_, names) = above
    # Sorting a sheet can put its header last, and then the rows above it are no titles.
    are_titles = all(" " in cells[0] and not any(cells[1:]) for _, cells in titles)
    if not (allow_empty and are_titles):
        raise _empty(f"only the header {some(names)}, with no rows below it")
    _account_for(above, 0, table, known)


def _empty(found: str) -> UnlearnError:
    return UnlearnError(f"it holds {found}. Check that it is the right file, and was saved.")


def _choose_column(table: Table, names: Sequence[str], head: list[Row], column: str | None) -> int:
    filled = sorted({i for _, cells in head for i, cell in enumerate(cells) if cell})
    listed = some([name for name in names if name], 20)
    if column is None:
        columns = [i for i, name in enumerate(names) if name] or filled
        if len(columns) == 1:
            return columns[0]
        if names:
            raise UnlearnError(f"it has several columns ({listed}). Name one with --column.")
        number, cells = next((row for row in head if sum(map(bool, row[1])) > 1), head[0])
        raise UnlearnError(
            f"it has several columns ({table.unit} {number} holds {some(cells)}). Choose one with "
            "--column, by name or by number from 1. In a plain list, give each id a line of its "
            "own, in quotes if it contains a comma or a semicolon."
        )
    matches = [i for i, name in enumerate(names) if name == column] or [
        i for i, name in enumerate(names) if fold(name) == fold(column)
    ]
    if len(matches) > 1:
        raise UnlearnError(
            f"it has {len(matches)} columns named {column!r}. Give --column a number from 1."
        )
    if matches:
        return matches[0]
    if (place := column_number(column)) and place - 1 in filled:
        return place - 1
    if names:
        raise UnlearnError(f"it has no column {column!r} that holds ids. It has {listed}.")
    widest = max(head[:5], key=lambda row: len(row[1]))
    raise UnlearnError(
        f"it has no column {column!r} ({table.unit} {widest[0]} holds {some(widest[1], 20)}). "
        "Give --column a name from the header or a number from 1, or leave it out."
    )


def _account_for(above: list[Row], index: int, table: Table, known: Known | None) -> None:
    """Note the header and the rows above it, and refuse any that may be an id after all."""
    for row in above:
        number, cells = row
        cell = cell_at(cells, index)
        role = "the header" if row is above[-1] else "a title"
        if cell and known is not None and known([cell]):
            raise UnlearnError(
                f"{table.unit} {number} looks like {role}, but {cell!r} is also in the store. "
                "Pass --no-header if it is an id, or --header if it is not."
            )
        if cell and role == "a title" and not is_title(cells):
            raise UnlearnError(
                f"{table.unit} {number} holds {cell!r} above the header in {table.unit} "
                f"{above[-1][0]}. Move it below the header, or remove it."
            )
        text = ", ".join(filter(None, cells))
        table.notes.append(f"{table.unit} {number} ({text[:80]!r}) was read as {role}.")
