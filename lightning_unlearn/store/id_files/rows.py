"""The rows below a header: each gives an id, is noted as something else, or is refused."""

import re
from collections.abc import Iterable, Sequence

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.id_files.table import Known, Row, Table, Unusable, cell_at

_TOTAL = (
    r"((grand|sub)[ -]?)?(totals?|totaa?le?|totalt|sum|summe|somme|summa|suma|soma)"
    r"|gesamt(summe|ergebnis)?|ergebnis|zwischensumme|razem|итого|всего|合计|合計|总计|総計|합계"
    r"|(row |record )?count|average|anzahl"
)
# "Total", "Total: 3", "Total (3 customers)", "North Total", and a database's "(3 rows)".
_SUMMARY = re.compile(
    rf"({_TOTAL})(\s*[:=(].*|\s+\d.*)?|(sub)?total\s.*|.*\s(sub)?total"
    r"|\(?\d+ (rows?|records?)\b.*",
    re.I,
)
_NUMBER = re.compile(r"[\d.,' ]+")
_RULED_LINE = re.compile(r"[-=_+|: ]{3,}")
# One word with a digit or an @ in it, other than a date.
_ID_AFTER_HASH = re.compile(r"#\s+(?!\d{1,4}[-./]\d\d?[-./]\d{1,4}$)[^\s\d@]*[\d@]\S*")
# Three words or more, or a label and its value. A file name or an address is neither.
_SENTENCE = re.compile(r"(?!.*(\.\w{2,4}|>)$)\S+(: | \S+ )")


def ids_in(
    table: Table,
    rows: Iterable[Row],
    index: int,
    width: int | None,
    names: Sequence[str],
    known: Known,
) -> list[str]:
    """The cell at ``index`` of each row. ``width`` is the most cells that a row may fill."""
    values: list[str] = []
    # JSON has neither comments nor totals, so any id can be given in it.
    is_free_form = table.header is None
    footer: tuple[int, int] | None = None
    for number, cells in rows:
        value = cell_at(cells, index)
        problem = None
        if is_free_form and cells == names:
            table.notes.append(f"{table.unit} {number} repeats the header.")
        elif is_free_form and _is_ruled_line(cells):
            table.notes.append(f"{table.unit} {number} was read as a ruled line.")
        elif cells[0].startswith("# ") and table.unit == "line":
            problem = _doubt_about_comment(value, cells, index, width, known)
            table.notes.append(f"line {number} ({cells[0][:80]!r}) was read as a comment.")
        elif is_free_form and _is_summary(value, cells, known):
            problem = (
                f"looks like a total, not a request ({some(cells)}). Remove the row, or give the "
                "list as JSON if it is a request"
            )
        else:
            problem = _fault(value, cells, width, table)
            is_sentence = is_free_form and " " in value and _SENTENCE.match(value)
            footer = (footer or (number, len(values))) if is_sentence else None
            values.append(value)
        if problem:
            raise UnlearnError(f"{table.unit} {number} {problem}.")
    if footer:
        _refuse_footer(table, values, *footer, known)
    return values


def _is_ruled_line(cells: Sequence[str]) -> bool:
    return all(_RULED_LINE.fullmatch(cell) for cell in cells if cell)


def _doubt_about_comment(
    value: str, cells: Sequence[str], index: int, width: int | None, known: Known
) -> str | None:
    """A ticket may be typed as "# 101", so a comment must be unable to pass for a request."""
    fills_columns = width != 1 and any(cells[1:])
    if value and (
        index > 0 or fills_columns or _ID_AFTER_HASH.fullmatch(value) or known([value, value[2:]])
    ):
        return (
            f"may be a comment or a request ({some(cells)}). Remove the line if it is a comment. "
            "Otherwise remove its '# ', or give the list as JSON or xlsx"
        )
    return None


def _is_summary(value: str, cells: Sequence[str], known: Known) -> bool:
    label = next(filter(None, cells))
    if _SUMMARY.fullmatch(value):
        return not known([value])
    # Beside such a label a number is a count or a sum, and may well be someone else's id.
    return bool(label != value and _NUMBER.fullmatch(value) and _SUMMARY.fullmatch(label))


def _refuse_footer(table: Table, values: list[str], number: int, start: int, known: Known) -> None:
    """Sentences at the end of a list whose ids have no spaces."""
    stands_out = start > 1 and not any(" " in value for value in values[:start])
    if stands_out and not known(values[start:]):
        raise UnlearnError(
            f"{table.unit} {number} looks like a footer, not a request ({values[start]!r}). "
            "Remove the row, or give the list as JSON if it is a request."
        )


def _fault(value: str, cells: Sequence[str], width: int | None, table: Table) -> str | None:
    if width is not None and len(cells) > width and any(cells[width:]):
        return (
            f"has more cells than the other rows ({some(cells)}). Give each id a row of its own, "
            "and put quotes around a cell that contains the delimiter"
        )
    if isinstance(value, Unusable):
        return f"has no usable id: it holds {value}"
    if not value:
        rest = some([cell for cell in cells if cell])
        return f"has no id in the column, only {rest}. Add the id, or remove the row"
    if "\n" in value or "\t" in value:
        return f"holds several values in one cell ({value[:80]!r}). Give each id a row of its own"
    if not value.isascii() and (table.ascii_only or re.search("[\ufffd\ud800-\udfff]", value)):
        return f"holds {value!r}, whose letters are in an unknown encoding. Save the file as UTF-8"
    return None
