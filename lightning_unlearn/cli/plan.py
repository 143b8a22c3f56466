"""``plan``: what a request would cost under each way of training."""

from dataclasses import asdict
from typing import Annotated

import typer

from lightning_unlearn import planner
from lightning_unlearn.cli.output import DEFAULT_STORE, JsonOption, StoreOption, print_answer

app = typer.Typer()


@app.command()
def plan(
    store: StoreOption = DEFAULT_STORE,
    ids: Annotated[
        int, typer.Option(metavar="COUNT", help="How many unrelated ids a request will have.")
    ] = 1,
    name: Annotated[str, typer.Option(help="The recorded model.")] = "model",
    shards: Annotated[
        list[int] | None, typer.Option(help="A number of shards to price. May be repeated.")
    ] = None,
    slices: Annotated[int, typer.Option(help="The slices in each shard.")] = 1,
    seconds: Annotated[
        float | None, typer.Option(help="A retraining's time, in place of the recorded fit's.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate what a request would cost by retraining, by SISA and by a probe.

    It says whether sharding would pay, and changes nothing.
    """
    sizes = shards or planner.SHARDS
    answer = planner.plan(store, ids, name=name, shards=sizes, slices=slices, seconds=seconds)
    print_answer(asdict(answer), answer, as_json=as_json)
