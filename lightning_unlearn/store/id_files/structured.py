"""JSON and JSON Lines."""

import json
import re
from collections.abc import Iterator
from typing import Any

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.id_files.table import (
    MAX_ROWS,
    Row,
    Table,
    Unusable,
    fold,
    too_many_rows,
    trim,
)

_SPACE = re.compile(r"[\s\ufeff]*")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        keys = [key for key, _ in pairs]
        twice = next(
            key for key, first in zip(keys, [*members, None], strict=False) if key != first
        )
        raise UnlearnError(f"one object has the key {twice!r} twice, which hides a value. Mend it.")
    return members


# Numbers keep their spelling: 7.0 is not the id 7, and a float would round a long id.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, object_pairs_hook=_object)


def read_json(text: str, column: str | None) -> Table:
    records = text.count("{")
    if (records if records > 1 else max(text.count(","), text.count("\n") - 4)) > MAX_ROWS + 1:
        raise too_many_rows()
    values = list(_documents(text))
    notes: list[str] = []
    items = _items(values[0], column, notes) if len(values) == 1 else values
    if isinstance(items, Table):
        return items
    if items and all(isinstance(item, dict) for item in items):
        header = list(dict.fromkeys(key for item in items for key in item))
        wanted = [key for key in header if column and fold(key) == fold(column)] or header
        rows = ([item.get(key, "") for key in wanted] for item in items)
        return Table(_rows(rows), "entry", wanted, notes)
    if items and all(isinstance(item, list) for item in items):
        return Table(_rows(iter(items)), "entry", None, notes)
    return Table(_rows([item] for item in items), "entry", (), notes)


def _documents(text: str) -> Iterator[Any]:
    position = 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, position = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            raise UnlearnError(
                f"line {error.lineno}, character {error.colno} is not valid JSON ({error.msg}). "
                "Mend it, or save the list as text with one id a line."
            ) from error
        except RecursionError as error:
            raise UnlearnError("its JSON is nested too deeply to be a list of ids.") from error
        # Without this, the mistyped number 007 would be read as the three ids 0, 0 and 7.
        if text[position : position + 1].isalnum():
            raise UnlearnError(
                f"line {text.count(chr(10), 0, position) + 1} is not valid JSON. "
                'Put an id with letters or leading zeros in quotes: "007".'
            )
        yield value


def _items(document: Any, column: str | None, notes: list[str]) -> list[Any] | Table:
    """The list in a document: the document itself, or the member of it that holds the ids."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    lists = {key: value for key, value in document.items() if isinstance(value, list | dict)}
    named = [key for key in document if column and fold(key) == fold(column)]
    if not lists or any(key not in lists for key in named):
        return [document]
    if len(named or lists) > 1 or (column is None and len(document) > 1):
        raise UnlearnError(f"it has several members ({some(document)}). Name one with --column.")
    key = (named or list(lists))[0]
    if len(document) > 1:
        notes.append(f"read the list {key!r}, and nothing else in the file.")
    member = lists[key]
    if isinstance(member, dict):
        # pandas writes a column as an object whose keys are row numbers.
        if not all(name.isdigit() for name in member):
            return _items(member, column, notes)
        member = list(member.values())
    if any(isinstance(item, list | dict) for item in member):
        return member
    return Table(_rows([item] for item in member), "entry", [key], notes)


def _rows(rows: Iterator[list[Any]]) -> Iterator[Row]:
    for number, values in enumerate(rows, 1):
        yield number, [_cell(value) for value in values] or [_cell(None)]


def _cell(value: Any) -> str:
    if isinstance(value, str) and (text := trim(value)):
        return text
    if isinstance(value, list | dict):
        return Unusable("a list or an object. Give each id an entry of its own")
    if isinstance(value, str):
        return Unusable("nothing. Fill it in, or remove the entry")
    return Unusable(f"{json.dumps(value)}. Fill it in, or remove the entry")
