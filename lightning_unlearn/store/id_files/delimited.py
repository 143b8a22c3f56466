"""Text, CSV and TSV."""

import codecs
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

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_SAMPLE_CHARACTERS = 65_536


def decode(data: bytes) -> tuple[str, bool]:
    """The text, and whether its encoding had to be guessed."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    start = data[:4096]
    if encoding is None and start.count(0) > len(start) / 8:
        encoding = "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    try:
        text, guessed = data.decode(encoding or "utf-8"), False
    except UnicodeDecodeError as error:
        if encoding not in (None, "utf-8-sig"):
            raise _not_text() from error
        text, guessed = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace"), True
    if "\0" in text:
        raise _not_text()
    # Old Windows programs end a file with Ctrl-Z.
    text = text.removesuffix("\x1a")
    if fenced := re.fullmatch(r"\s*```\w*(\s.*\n)```\s*", text, re.S):
        text = fenced[1]
    return text, guessed


def _not_text() -> UnlearnError:
    return UnlearnError(
        "it is not text, holds a NUL byte or is cut short. Save it as CSV (UTF-8) or xlsx."
    )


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
