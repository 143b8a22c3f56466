"""``cancel``, ``readmit`` and ``retire``: the commands that change a store."""

from typing import Annotated

import typer

from lightning_unlearn.cli import id_options
from lightning_unlearn.cli.output import (
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_json,
    print_note,
    print_text,
)
from lightning_unlearn.errors import UnlearnError, counted

app = typer.Typer()


@app.command()
def cancel(
    request: Annotated[int, typer.Argument(help="The request's number, as status shows it.")],
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Withdraw a request that has published no weights.

    Its samples may be trained on again, unless another request covers them.
    """
    from lightning_unlearn.store import Store

    Store(store).cancel(request)
    if as_json:
        print_json({"cancelled": request})
    else:
        print_text(f"Request {request} is cancelled.")


@app.command()
def readmit(
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why, for the journal: renewed consent, say.")
    ],
    ids: id_options.IdsArgument = None,
    subjects: id_options.SubjectOption = None,
    ids_file: id_options.IdsFileOption = None,
    subjects_file: id_options.SubjectsFileOption = None,
    column: id_options.ColumnOption = None,
    sheet: id_options.SheetOption = None,
    header: id_options.HeaderOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Let later fits use erased rows again.

    Weights that saw them before the erasure stay tainted. All are readmitted, or none.
    """
    from lightning_unlearn.store import Store
    from lightning_unlearn.store.id_files import did_you_mean, select

    opened = Store(store)
    chosen = select(
        opened, ids, subjects, ids_file, subjects_file, column=column, sheet=sheet, header=header
    )
    for note in chosen.notes:
        print_note(note)
    try:
        opened.readmit(chosen.ids, subjects=chosen.subjects, reason=reason)
    except UnlearnError as error:
        question = did_you_mean(opened, chosen.ids, chosen.subjects)
        raise UnlearnError(f"{error} {question}".strip()) from error
    if as_json:
        print_json({"readmitted": {"ids": chosen.ids, "subjects": chosen.subjects}})
    else:
        counts = counted(len(chosen.ids), "id"), counted(len(chosen.subjects), "subject")
        print_text(f"Readmitted {' and '.join(counts)}.")


@app.command()
def retire(
    name: Annotated[
        str, typer.Argument(help="A model's name for all of its fits, or NAME@2 for one.")
    ],
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Record that a model is deleted, and delete the store's copies of it.

    This cannot be undone. Your own checkpoints and exports are left as they are.
    """
    from lightning_unlearn.store import Store

    opened = Store(store)
    labels = {model.id: model.label for model in opened.models()}
    opened.retire(name)
    retired = [label for number, label in labels.items() if not opened.lineage.model(number).live]
    if as_json:
        print_json({"retired": retired})
    else:
        print_text(f"Retired {', '.join(retired)}. Delete your own copies of those weights too.")
