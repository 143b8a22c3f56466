"""Rows from a local file or a data set on the hub."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.integrations.huggingface.models import library
from lightning_unlearn.store.text import decode

Rows = list[dict[str, Any]]
RowSource = str | os.PathLike[str] | Iterable[Mapping[str, Any]]

_SUFFIXES = (".jsonl", ".json", ".parquet")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_rows(source: str | os.PathLike[str], name: str | None = None) -> Rows:
    """Read a JSON, JSON Lines or Parquet file, or a data set with one split.

    Files are read directly, so that no copy of their rows is left in a cache.

    Args:
        source: A file, a folder, or a name on the hub such as ``"locuslab/TOFU"``.
        name: The file in that folder, without its suffix; or the data set's configuration.

    Returns:
        A dict of columns for each row.

    Raises:
        UnlearnError: If the source is missing, unreadable or empty, or has several splits.
    """
    path = Path(source).expanduser()
    candidates = [path] if name is None else [path / f"{name}{suffix}" for suffix in _SUFFIXES]
    if file := next((candidate for candidate in candidates if candidate.is_file()), None):
        rows = _read_file(file)
    elif path.is_dir() or _is_hub_name(source):
        rows = _read_dataset(str(source), name)
    else:
        raise UnlearnError(f"{path} does not exist. Pass a file, a folder or a name on the hub.")
    if not rows:
        raise UnlearnError(f"{file or source} holds no rows. Check that it was saved in full.")
    return rows


def rows_of(source: RowSource, name: str | None = None) -> Rows:
    """From whatever ``read_rows`` takes, or from the rows themselves."""
    if isinstance(source, str | os.PathLike):
        return read_rows(source, name)
    rows = list(source)
    if not rows or not all(isinstance(row, Mapping) for row in rows):
        raise UnlearnError(
            f"The {type(source).__name__} is empty, or does not hold rows. Pass a list of dicts, "
            "one split of a data set, or a file."
        )
    return [dict(row) for row in rows]


def _is_hub_name(source: str | os.PathLike[str]) -> bool:
    # A mistyped path must not be sent to the hub.
    if not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
        return False
    return not (source.lower().endswith((*_SUFFIXES, ".csv")) or Path(source).parent.is_dir())


def _read_dataset(source: str, name: str | None) -> Rows:
    datasets = library("datasets")
    try:
        splits = datasets.load_dataset(source, name)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise UnlearnError(
            f"Could not load {f'{name!r} from ' if name else ''}{source!r}: {error}. Check the "
            "name, or download the files and pass their folder."
        ) from error
    if len(splits) != 1:
        raise UnlearnError(
            f"{source!r} has the splits {', '.join(splits)}. Load one with datasets.load_dataset, "
            "and pass that."
        )
    return list(next(iter(splits.values())))


def _read_file(path: Path) -> Rows:
    try:
        data = path.read_bytes()
        if data.startswith(b"PAR1"):
            rows: Rows = library("pyarrow.parquet").read_table(path).to_pylist()
            return rows
        text, guessed = decode(data)
        rows = [row for value in _values(text) for row in _as_rows(value)]
    except (OSError, ValueError, RecursionError, UnlearnError) as error:
        cause = str(error).partition(". ")[0]
        raise UnlearnError(
            f"{path} cannot be read: {cause}. Save it as JSON Lines in UTF-8, an object a row, or "
            "as Parquet."
        ) from error
    if guessed:
        warn(f"{path} is not UTF-8, and was read as Windows-1252. Check its accented letters.")
    return rows


def _values(text: str) -> Iterator[object]:
    """One JSON value after another: TOFU's files are JSON Lines, whatever their suffix says."""
    decoder, place, blank = json.JSONDecoder(), 0, re.compile(r"[\s\ufeff]*")
    while (place := blank.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        value, place = decoder.raw_decode(text, place)
        yield value


def _as_rows(value: Any) -> Rows:
    rows = value if isinstance(value, list) else [value]
    if strange := [row for row in rows if not isinstance(row, dict)]:
        raise ValueError(f"it holds a {type(strange[0]).__name__} where a row should be")
    return rows
