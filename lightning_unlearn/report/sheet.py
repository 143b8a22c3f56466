"""The register of requests as a spreadsheet, in which a ticket is text and never a formula."""

import csv
import io
import os
import re
from collections.abc import Sequence
from datetime import date
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Request
from lightning_unlearn.store.files import write_atomically
from lightning_unlearn.store.pages import destination, has_content

_HEADER = (
    *("request", "ticket", "received", "due", "status", "overdue"),
    *("samples", "unknown names", "held by", "extended because"),
)
_TITLE = "Erasure requests"
# What a workbook's XML cannot hold.
_ILLEGAL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")
_FORMULA = re.compile(r"\s*[=+\-@]")
Cell = str | int | date | None


def write_sheet(path: str | os.PathLike[str], requests: Sequence[Request]) -> Path:
    """Write a row for each request, over nothing but an earlier such sheet.

    Args:
        path: A file that ends in ``.xlsx`` or ``.csv``.
        requests: What ``Store.requests`` returns.

    Returns:
        The path of the sheet.

    Raises:
        UnlearnError: If the name has another ending, or is that of some other file.
    """
    path = destination(path)
    if (suffix := path.suffix.lower()) not in (".xlsx", ".csv"):
        raise UnlearnError(f"{path} is no kind of sheet. Give a name that ends in .xlsx or .csv.")
    if has_content(path) and not _is_register(path):
        raise UnlearnError(
            f"{path} exists and is not a list of requests as this command writes them, so it was "
            "not written over. Give another name."
        )
    rows = [_HEADER, *map(_row, requests)]
    write_atomically(path, _workbook(rows) if suffix == ".xlsx" else _delimited(rows))
    return path


def _row(request: Request) -> list[Cell]:
    cells: list[Cell] = [
        request.id,
        request.ticket,
        request.received.date(),
        request.due and request.due.date(),
        request.status,
        "yes" if request.overdue else "no",
        request.samples,
        request.unknown,
        ", ".join(request.outstanding),
        "; ".join(request.extensions),
    ]
    return [_ILLEGAL.sub("\ufffd", cell) if isinstance(cell, str) else cell for cell in cells]


def _delimited(rows: Sequence[Sequence[Cell]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode("utf-8-sig")


def _workbook(rows: Sequence[Sequence[Cell]]) -> bytes:
    from openpyxl import Workbook

    book, content = Workbook(), io.BytesIO()
    sheet = book.worksheets[0]
    sheet.title, sheet.freeze_panes = _TITLE, "A2"
    for row in rows:
        sheet.append(list(row))
    for column in sheet.columns:
        sheet.column_dimensions[column[0].column_letter].width = 16
        for cell in (cell for cell in column if isinstance(cell.value, str)):
            cell.data_type, cell.number_format = "s", "@"
    book.save(content)
    return content.getvalue()


def _is_register(path: Path) -> bool:
    """Whether it has our header alone. A column or a sheet that the user added is their work."""
    if path.suffix.lower() == ".csv":
        with path.open("rb") as file:
            return file.readline(1024) == _delimited([_HEADER])
    from openpyxl import load_workbook

    try:
        book = load_workbook(io.BytesIO(path.read_bytes()), read_only=True)
        return book.sheetnames == [_TITLE] and next(book[_TITLE].values) == _HEADER
    except Exception:
        # openpyxl has no error class of its own for a file that it cannot read.
        return False
