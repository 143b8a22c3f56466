"""``check``: the twin test of a recipe."""

from dataclasses import asdict
from typing import Annotated

import typer

from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
)
from lightning_unlearn.cli.recipe_options import NameOption, RecipeArgument, users_recipe

app = typer.Typer()


@app.command()
def check(
    recipe: RecipeArgument,
    store: StoreOption = DEFAULT_STORE,
    name: NameOption = None,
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
    with users_recipe(recipe, store, name) as own:
        test = own.check(ids or (), max_epochs=max_epochs, rows=rows)
    print_answer({"ok": test.ok, **asdict(test)}, test, as_json=as_json)
    if not test.ok:
        raise typer.Exit(CHECK_FAILED)
