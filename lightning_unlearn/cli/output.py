"""What every subcommand shares: ``--json``, exit statuses, and printing text as text."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

CHECK_FAILED = 1
BAD_INPUT = 2

# Ids and names come from outside, and an escape sequence in one could repaint the terminal.
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def _remember_json(ctx: typer.Context, as_json: bool) -> bool:
    ctx.meta["json"] = as_json
    return as_json


JsonOption = Annotated[
    bool,
    typer.Option("--json", callback=_remember_json, help="Print one JSON object, for programs."),
]
StoreOption = Annotated[
    Path,
    typer.Option(
        "--store",
        metavar="DIR",
        envvar="LIGHTNING_UNLEARN_STORE",
        help="The store: a folder, or s3://bucket/prefix.",
    ),
]
DEFAULT_STORE = Path("unlearn")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def print_text(text: object = "") -> None:
    typer.echo(printable(str(text)))


def print_note(text: str) -> None:
    """Print to standard error, so that standard output stays the answer alone."""
    typer.echo(printable(text), err=True)


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, default=str))


def print_answer(value: Any, text: object, *, as_json: bool) -> None:
    """Print ``value`` for a program, or ``text`` for a person."""
    if as_json:
        print_json(value)
    else:
        print_text(text)


def print_error(message: str, *, as_json: bool) -> None:
    print_note(f"Error: {message}")
    if as_json:
        print_json({"error": message})


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns. No cell is cut short, so that ids can be copied."""
    lines = [[_cell(value) for value in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    typer.echo("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value)).replace("\n", "\\n")
