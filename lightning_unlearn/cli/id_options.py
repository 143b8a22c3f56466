"""The options by which commands take ids and subjects."""

from pathlib import Path
from typing import Annotated

import typer

IdsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="[ID]...", help="Sample ids.", show_default=False)
]
SubjectOption = Annotated[
    list[str] | None,
    typer.Option("--subject", metavar="TEXT", help="A person or source. May be repeated."),
]
IdsFileOption = Annotated[
    list[Path] | None,
    typer.Option(
        "--ids-file",
        metavar="FILE",
        help="Sample ids as text, CSV, TSV, JSON, JSON Lines or xlsx; at most 2,000,000 rows "
        "and 256 MiB. May be repeated.",
    ),
]
SubjectsFileOption = Annotated[
    list[Path] | None,
    typer.Option("--subjects-file", metavar="FILE", help="Subjects, in the same formats."),
]
ColumnOption = Annotated[
    str | None,
    typer.Option("--column", metavar="NAME", help="The files' column, by name or number from 1."),
]
SheetOption = Annotated[
    str | None, typer.Option("--sheet", metavar="NAME", help="The sheet of a workbook.")
]
HeaderOption = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="Whether the files have a header. By default one is recognised by its words.",
        show_default=False,
    ),
]
