"""``compare``: methods beside retraining, on the user's own recipe."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_unlearn.cli.id_options import IdOptions
from lightning_unlearn.cli.option_groups import with_option_groups
from lightning_unlearn.cli.output import (
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
    print_note,
)
from lightning_unlearn.cli.recipe_options import NameOption, RecipeArgument, users_recipe
from lightning_unlearn.store.pages import page_destination

app = typer.Typer()


@app.command()
@with_option_groups
def compare(
    recipe: RecipeArgument,
    *,
    ids: Annotated[
        list[str] | None,
        typer.Option("--id", metavar="ID", help="A row to erase in the trials. May be repeated."),
    ] = None,
    listed: IdOptions,
    methods: Annotated[
        list[str] | None,
        typer.Option("--method", metavar="NAME", help="A method to try. May be repeated."),
    ] = None,
    test: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="A function that returns test data. By default the validation data is used.",
        ),
    ] = None,
    references: Annotated[
        int, typer.Option(min=1, help="How many models to retrain with other seeds.")
    ] = 2,
    out: Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page.")] = Path(
        "comparison.html"
    ),
    store: StoreOption = DEFAULT_STORE,
    name: NameOption = None,
    as_json: JsonOption = False,
) -> None:
    """Try methods beside a retrain, and show their time, utility, attack and relearning.

    The recipe is imported from the working directory and fitted in a scratch store. Nothing is
    erased from --store, and only the page is written.

    \b
    Example: lightning-unlearn compare train:churn --ids-file some.csv --method orthograd
    """
    from lightning_unlearn.recipe import compare
    from lightning_unlearn.recipe.builder import imported

    page, chosen = page_destination(out), listed.read(ids)
    with users_recipe(recipe, store, name) as own:
        comparison = compare(
            own,
            chosen.ids,
            subjects=chosen.subjects,
            methods=methods or None,
            test=imported(test)() if test else None,
            references=references,
        )
    print_answer(comparison.to_dict(), comparison, as_json=as_json)
    print_note(f"Page: {comparison.to_html(page)}")
