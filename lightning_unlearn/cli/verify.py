"""``verify``: check a receipt."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_unlearn.cli import id_options
from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    JsonOption,
    print_json,
    print_note,
    print_text,
)

app = typer.Typer()


@app.command()
def verify(
    receipt: Annotated[Path, typer.Argument(help="A receipt's JSON file.")],
    store: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="The store. By default the one that holds the receipt."),
    ] = None,
    public_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY",
            help="The signer that you expect: a PEM or OpenSSH file, or ed25519:HEX. "
            "Without it the signer is unchecked.",
        ),
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="A sample that it should cover. May be repeated."),
    ] = None,
    subjects: id_options.SubjectOption = None,
    ids_file: id_options.IdsFileOption = None,
    subjects_file: id_options.SubjectsFileOption = None,
    column: id_options.ColumnOption = None,
    sheet: id_options.SheetOption = None,
    header: id_options.HeaderOption = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CHECK",
            help="Exit with 1 if this check was not run, such as signer, or batches for an exact "
            "result. May be repeated.",
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Check a receipt's signature and, with its store, the records behind it.

    Each check is reported as passed, failed, inconclusive or not run. The exit status is 1 if one
    failed or was inconclusive. Replaying the training needs your module and data: use verify() in
    Python, or the verify subcommand of UnlearnCLI.

    A receipt names nobody. To check whom it covers, give their ids or subjects.
    """
    from lightning_unlearn import audit
    from lightning_unlearn.store.id_files.selection import Selection, select

    chosen = Selection()
    if ids or subjects or ids_file or subjects_file:
        reading = {"column": column, "sheet": sheet, "header": header}
        chosen = select(None, ids, subjects, ids_file, subjects_file, **reading)
    for note in chosen.notes:
        print_note(note)
    verification = audit.verify(
        receipt,
        store=store,
        public_key=public_key,
        ids=chosen.ids,
        subjects=chosen.subjects,
        require=require or (),
    )
    if as_json:
        print_json(verification.to_dict())
    else:
        print_text(verification)
    if not verification.ok:
        raise typer.Exit(CHECK_FAILED)
