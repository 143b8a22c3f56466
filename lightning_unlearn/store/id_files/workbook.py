"""Excel workbooks (xlsx)."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.id_files.table import (
    HEAD_ROWS,
    MAX_BYTES,
    MAX_ROWS,
    Row,
    Table,
    Unusable,
    column_number,
    find_header,
    too_many_rows,
    trim,
)

_AS_TEXT = "Format the column as text, then enter the ids again"
_AGGREGATE = re.compile(r"=\+?(SUM|SUBTOTAL|COUNTA?|COUNTIFS?|SUMIFS?|AVERAGE|ROWS)\(", re.I)


def read_workbook(data: bytes, column: str | None, sheet: str | None) -> Table:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which do not matter here
            return _read(data, column, sheet)
    except UnlearnError:
        raise
    except Exception as error:  # zip, XML and openpyxl each have their own ways to refuse
        raise UnlearnError(
            f"it is not a readable xlsx workbook ({error}). Save it as xlsx or CSV (UTF-8)."
        ) from error


def _read(data: bytes, column: str | None, sheet: str | None) -> Table:
    import openpyxl

    hidden_rows, formulas = _survey(data)
    notes = ["rows that a filter hides are read like all others."] if hidden_rows else []
    book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    name = _choose_sheet(book, column, sheet, notes)
    # A formula that was never calculated looks like an empty cell, unless read both ways.
    sources = openpyxl.load_workbook(io.BytesIO(data), read_only=True)[name] if formulas else None
    return Table(list(_rows(book[name], sources)), "row", notes=notes)


def _survey(data: bytes) -> tuple[bool, bool]:
    """Whether any sheet has hidden rows, and whether any has formulas."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > 4 * MAX_BYTES:
            raise UnlearnError(
                f"it unpacks to more than {4 * MAX_BYTES // 2**20:,} MiB. "
                "Save the column of ids alone, as CSV (UTF-8)."
            )
        hidden_rows = formulas = False
        for name in archive.namelist():
            if "worksheets/" in name:
                xml = archive.read(name)
                hidden_rows |= bool(re.search(rb'row [^>]*hidden="(1|true)"', xml))
                formulas |= bool(re.search(rb"[<:]f[ >/]", xml))
    return hidden_rows, formulas


def _choose_sheet(book: Any, column: str | None, sheet: str | None, notes: list[str]) -> str:
    for page in book.worksheets:
        # Some programs write a wrong size, and openpyxl would stop reading there.
        page.reset_dimensions()
    names = [page.title for page in book.worksheets]
    if sheet is not None:
        if sheet not in names:
            raise UnlearnError(f"it has no sheet {sheet!r}. Its sheets are {some(names, 20)}.")
        return sheet
    heads = {name: list(islice(_rows(book[name], None), HEAD_ROWS)) for name in names}
    filled = [name for name in names if heads[name]]
    if len(filled) <= 1:
        return (filled or names)[0]
    headed = [name for name in filled if find_header(heads[name], column) is not None]
    if column is None or column_number(column) or len(headed) != 1:
        raise UnlearnError(f"it has several sheets ({some(filled, 20)}). Name one with --sheet.")
    notes.append(f"read the sheet {headed[0]!r}, the only one with the column {column!r}.")
    return headed[0]


def _rows(page: Any, sources: Any) -> Iterator[Row]:
    if sources is not None:
        sources.reset_dimensions()
        sources = sources.iter_rows(values_only=True)
    for number, row in enumerate(page.iter_rows(), 1):
        if number > MAX_ROWS + HEAD_ROWS:
            raise too_many_rows()
        written = [None] * len(row) if sources is None else next(sources)
        cells = [_cell(cell, source) for cell, source in zip(row, written, strict=True)]
        if any(cells):
            yield number, cells


def _cell(cell: Any, source: Any) -> str:
    value = cell.value
    if value is None:
        if source is None or cell.data_type == "str":
            return ""
        return Unusable("a formula with no result. Open the file in a spreadsheet and save it")
    if isinstance(source, str) and _AGGREGATE.match(source):
        return Unusable(f"the total {source}. Remove the row")
    if cell.data_type == "e":
        return Unusable(f"the error {value}. Mend the cell")
    if isinstance(value, str):
        return trim(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return Unusable(f"{value}, which the spreadsheet did not keep as typed. {_AS_TEXT}")
    if abs(value) >= 1e15:
        return Unusable(f"{value}, and a spreadsheet keeps only 15 digits of a number. {_AS_TEXT}")
    if value != int(value):
        return repr(value)
    # The format 000 shows 7 as 007, and what the user saw is what they meant.
    padded = re.fullmatch(r"0+", cell.number_format or "")
    return str(int(value)).zfill(len(padded[0]) if padded else 0)
