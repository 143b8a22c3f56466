"""Text, CSV and TSV."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.id_files.table import (
    HEAD_ROWS,
    MAX_ROWS,
    Row,
    Table,
    find_header,
    too_many_rows,
    trim,
)

_SAMPLE_CHARACTERS = 65_536


def read_delimited(text: str, column: str | None) -> Table:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text.count("\n") > MAX_ROWS + HEAD_ROWS:
        raise too_many_rows()
    if declared := re.match(r'"?sep=(.)"?[ \t,;]*$', text, re.I | re.M):
        delimiter, text = declared[1], text[declared.end() :]
    else:
        delimiter = max("\t;,|", key=lambda candidate: _fit(text, candidate, column))
    notes: list[str] = []
    return Table(_rows(text, delimiter, notes), notes=notes)


def _fit(text: str, delimiter: str, column: str | None) -> tuple[bool, bool, int, bool]:
    """How well a delimiter explains the first rows; the greatest wins."""
    head: list[Row] = []
    parses = False
    with suppress(UnlearnError):
        head.extend(islice(_rows(text[:_SAMPLE_CHARACTERS], delimiter, []), HEAD_ROWS))
        parses = True
    header = find_header(head, column)
    body = head[header or 0 :]
    # A bar is common inside ids ("auth0|123"), so it splits only where it splits a header.
    if delimiter == "|" and (header is None or len(body[0][1]) == 1 or column is None):
        return False, False, -1, False
    split = sum(len(cells) > 1 for _, cells in body)
    return header is not None, parses, split, delimiter == ","


def _rows(text: str, delimiter: str, notes: list[str]) -> Iterator[Row]:
    if '"' in text:
        text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.M)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for raw in reader:
            cells = [trim(cell) for cell in raw]
            if reader.line_num > line:
                notes.append(f"lines {line} to {reader.line_num} are one row, joined by quotes.")
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UnlearnError(
            f"line {line} has a quote that is not closed where its cell ends, or a cell that is "
            f"too long ({error}). Mend that line; a quote inside a quoted cell is written twice."
        ) from error
