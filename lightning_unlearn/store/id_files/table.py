"""What every format is read into, and how a table's header is told from its ids."""

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field

from lightning_unlearn.errors import UnlearnError

MAX_ROWS = 2_000_000
MAX_BYTES = 256 * 2**20
HEAD_ROWS = 30
"""A header is looked for among this many rows."""

# Spaces of every width, and the invisible marks that come along with pasted text.
_PADDING = (
    " \t\r\n\v\f\x85\xa0\u1680\u202f\u205f\u2060\u3000\ufeff\u202a\u202b\u202c\u202d\u202e"
    + "".join(map(chr, range(0x2000, 0x2010)))
)
_NOUN = (
    r"(id|uuid|guid|identifier|key|index|sample|subject|user|username|customer|account|patient"
    r"|client|owner|person|author|e-?mail|e-?mail[ _]address|name|file|filename|path|image)s?"
)
_HEADING = re.compile(rf"(#\s?)?({_NOUN}|{_NOUN}[ _-]?({_NOUN}|no\.?|number)|[a-z]+[ _]ids?)", re.I)
# Several words, a label, a comment, one plain word, a ruled line, or a date.
_TITLE = re.compile(
    r"[^\W\d]\S*\s|:$|^#\s|^[^\W\d_]+$|^[-=*_]{3,}$|^\d{1,4}[-./]\d\d?[-./]\d{1,4}\b"
)


class Unusable(str):
    """A cell that cannot be an id. Its text says what it holds and how to mend it."""


Known = Callable[[Sequence[str]], Collection[str]]
"""Returns those of some ids that a store holds."""

Row = tuple[int, Sequence[str]]
"""A row's number in its file, and its cells."""


@dataclass
class Table:
    rows: Iterable[Row]
    """The rows that are not blank, their cells trimmed."""
    unit: str = "line"
    header: Sequence[str] | None = None
    """The column names, where the format states them. Empty if it states that there are none."""
    notes: list[str] = field(default_factory=list)
    ascii_only: bool = False
    """The encoding is a guess, so only ASCII can be trusted."""


def cell_at(cells: Sequence[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""


def trim(text: str) -> str:
    return text.strip(_PADDING)


def fold(name: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_#-]+", "", name).casefold()


def column_number(column: str | None) -> int | None:
    return int(column) if column and re.fullmatch(r"[1-9][0-9]{0,5}", column) else None


def find_header(head: Sequence[Row], column: str | None) -> int | None:
    """Which of a file's first rows is its header: the one that names the column, or some id."""
    named = fold(column) if column and column_number(column) is None else None
    for position, (_, cells) in enumerate(head):
        if named in map(fold, cells) if named else _reads_as_header(cells):
            return position
        if not named and not is_title(cells):
            break
    return None


def _reads_as_header(cells: Sequence[str]) -> bool:
    data = any(cell.isdigit() or "@" in cell for cell in cells)
    return not data and any(_HEADING.fullmatch(cell) for cell in cells)


def is_title(cells: Sequence[str]) -> bool:
    """Whether a row above a header reads as words rather than as data."""
    first = next(cell for cell in cells if cell)
    return bool(_TITLE.search(first[:200]))


def too_many_rows() -> UnlearnError:
    return UnlearnError(
        f"it has more than {MAX_ROWS:,} rows, the most that one list may have. "
        "Split it into several files."
    )
