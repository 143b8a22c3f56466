"""The options by which commands take ids and subjects."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from lightning_unlearn.cli.output import print_note
from lightning_unlearn.store import Store
from lightning_unlearn.store.id_files import NamedIds, select

NOTHING_TO_DO = "The list has no ids, so there is nothing to do."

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


@dataclass
class IdOptions:
    """The ways to name samples, other than by typing their ids."""

    subjects: SubjectOption = None
    ids_file: IdsFileOption = None
    subjects_file: SubjectsFileOption = None
    column: ColumnOption = None
    sheet: SheetOption = None
    header: HeaderOption = None

    @property
    def given(self) -> bool:
        return bool(self.subjects or self.ids_file or self.subjects_file)

    def read(self, ids: list[str] | None, store: Store | None = None) -> NamedIds:
        """These and ``ids``, with the notes on their files printed."""
        layout = {"column": self.column, "sheet": self.sheet, "header": self.header}
        named = select(store, ids, self.subjects, self.ids_file, self.subjects_file, **layout)
        for note in named.notes:
            print_note(note)
        return named
