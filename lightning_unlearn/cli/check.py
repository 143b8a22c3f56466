"""``check``: the twin test of a recipe."""

import contextlib
import sys
import traceback
from dataclasses import asdict
from typing import Annotated

import typer

from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
    print_note,
)
from lightning_unlearn.errors import UnlearnError

app = typer.Typer()


@app.command()
def check(
    recipe: Annotated[str, typer.Argument(metavar="MODULE:FUNCTION", help="The recipe.")],
    store: StoreOption = DEFAULT_STORE,
    name: Annotated[
        str | None, typer.Option(help="The model's name. By default 'model', or a Recipe's own.")
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="A row to erase in the test. May be repeated."),
    ] = None,
    max_epochs: Annotated[int | None, typer.Option(min=1, help="Shorten the fits.")] = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Use about this many rows.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Test that a cheap request gives the weights of a run that never had the rows.

    The recipe is imported from the working directory and fitted in a scratch store. If --store
    exists, the rows that it has erased are left out; it is not changed. The exit status is 1 if the
    two runs differ, and the findings say where they first part.
    """
    from lightning_unlearn.recipe import Recipe
    from lightning_unlearn.recipe.builder import imported

    try:
        # Standard output is for the answer alone, whatever the recipe prints.
        with contextlib.redirect_stdout(sys.stderr):
            found = imported(recipe)
            own = found if isinstance(found, Recipe) else Recipe(found, store)
            own = Recipe(
                own.function, own.store if store == DEFAULT_STORE else store, name or own.name
            )
            test = own.check(ids or (), max_epochs=max_epochs, rows=rows)
    except UnlearnError as error:
        if error.__cause__ is not None:
            print_note("".join(traceback.format_exception(error.__cause__)))
        raise
    print_answer({"ok": test.ok, **asdict(test)}, test, as_json=as_json)
    if not test.ok:
        raise typer.Exit(CHECK_FAILED)
