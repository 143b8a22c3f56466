"""How a command takes one recipe."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from lightning_unlearn.cli.output import DEFAULT_STORE, print_note
from lightning_unlearn.errors import UnlearnError

if TYPE_CHECKING:
    from lightning_unlearn.recipe import Recipe

RecipeArgument = Annotated[str, typer.Argument(metavar="MODULE:FUNCTION", help="The recipe.")]
NameOption = Annotated[
    str | None, typer.Option(help="The model's name. By default 'model', or a Recipe's own.")
]


@contextlib.contextmanager
def users_recipe(recipe: str, store: Path, name: str | None) -> Iterator["Recipe"]:
    """Inside, an error in the user's code is shown with its traceback."""
    from lightning_unlearn.recipe import Recipe
    from lightning_unlearn.recipe.builder import imported

    try:
        # Standard output is for the answer alone, whatever the recipe prints.
        with contextlib.redirect_stdout(sys.stderr):
            found = imported(recipe)
            own = found if isinstance(found, Recipe) else Recipe(found, store)
            yield Recipe(
                own.function, own.store if store == DEFAULT_STORE else store, name or own.name
            )
    except UnlearnError as error:
        if error.__cause__ is not None:
            print_note("".join(traceback.format_exception(error.__cause__)))
        raise
