"""``serve``: retrain for all the requests that wait."""

import contextlib
import sys
import traceback
from functools import partial
from typing import Annotated, Any

import typer

from lightning_unlearn.cli import yolo
from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
    print_error,
    print_note,
)
from lightning_unlearn.cli.purge_options import PurgeRemoteOption
from lightning_unlearn.errors import UnlearnError

app = typer.Typer()


@app.command()
def serve(
    recipes: Annotated[
        list[str] | None,
        typer.Option(
            "--recipe",
            metavar="[NAME=]MODULE:FUNCTION",
            help="A model's recipe, imported from the working directory. May be repeated. NAME "
            "saves building it once to learn which model it is for. YOLO models need no recipe.",
        ),
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show what would be done, and change nothing.")
    ] = False,
    purge: Annotated[
        bool, typer.Option("--purge", help="Delete your own tainted checkpoints too.")
    ] = False,
    purge_remote: PurgeRemoteOption = False,
    retire_earlier: Annotated[
        bool,
        typer.Option(
            "--retire-earlier",
            help="Record earlier fits that hold the rows as deleted, instead of retraining each.",
        ),
    ] = False,
    max_missing: Annotated[
        float,
        typer.Option(
            min=0,
            max=1,
            metavar="SHARE",
            help="Leave a model alone if more of its rows than this have vanished from the data.",
        ),
    ] = 0.1,
    unrelated: yolo.Unrelated = None,
    retrain_unknown: yolo.RetrainUnknown = False,
    device: yolo.Device = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Show no progress.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Serve every waiting request: retrain each model once, parents first, and write receipts.

    It is safe under cron: killed or started twice, it loses and repeats nothing. The exit status is
    1 if a recipe failed or a request still waits; for a dry run, if one would.
    """
    from lightning_unlearn.recipe import QueueResult, Recipe
    from lightning_unlearn.recipe.builder import imported
    from lightning_unlearn.recipe.launched import is_follower
    from lightning_unlearn.recipe.queue import serve_queue

    shared: dict[str, Any] = {"dry_run": dry_run, "retire_earlier": retire_earlier}
    shared |= {"purge": purge, "purge_remote": purge_remote}
    try:
        # Standard output is for the answer alone, whatever the recipes print.
        with contextlib.redirect_stdout(sys.stderr):
            parts = (recipe.rpartition("=") for recipe in recipes or ())
            named = [(name, imported(path)) for name, _, path in parts]
            if store == DEFAULT_STORE:
                store = next((r.store for _, r in named if isinstance(r, Recipe)), store)
            by_recipes = partial(
                serve_queue,
                store,
                [Recipe(recipe, store, name) if name else recipe for name, recipe in named],
                max_missing=max_missing,
                progress=(lambda _: None) if quiet else print_note,
                **shared,
            )
            result: QueueResult
            if project := yolo.project_in(store):
                result = served = project.serve(
                    unrelated=unrelated or (),
                    retrain_unknown=retrain_unknown,
                    device=device,
                    **shared,
                )
                # They would close a request whose images are not all known yet.
                if named and not served.is_unsettled:
                    result = served.followed_by(by_recipes())
            elif unrelated or retrain_unknown or device:
                raise UnlearnError(
                    "--unrelated, --retrain-unknown and --device are for YOLO models, and the "
                    "store has none. Leave them out."
                )
            else:
                result = by_recipes()
    except SystemExit as error:
        # Lightning answers SIGTERM with an exit whose status is 0.
        print_error("The run was stopped. Repeat it to finish.", as_json=as_json)
        raise typer.Exit(CHECK_FAILED) from error
    if is_follower():
        return
    for failure in result.failures:
        cause = (
            failure.error.__cause__ if isinstance(failure.error, UnlearnError) else failure.error
        )
        if cause is not None:
            print_note("".join(traceback.format_exception(cause)))
    print_answer(result.to_dict(), result, as_json=as_json)
    if not result.ok:
        raise typer.Exit(CHECK_FAILED)
