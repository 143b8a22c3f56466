"""``cancel``, ``readmit``, ``retire`` and ``copy``: the commands that look after a store."""

from typing import Annotated

import typer

from lightning_unlearn.cli.id_options import NOTHING_TO_DO, IdOptions, IdsArgument
from lightning_unlearn.cli.option_groups import with_option_groups
from lightning_unlearn.cli.output import (
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_answer,
)
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import Store
from lightning_unlearn.store.id_files import did_you_mean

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
    Store(store).cancel(request)
    print_answer({"cancelled": request}, f"Request {request} is cancelled.", as_json=as_json)


@app.command()
@with_option_groups
def readmit(
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why, for the journal: renewed consent, say.")
    ],
    ids: IdsArgument = None,
    *,
    listed: IdOptions,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Let later fits use erased rows again.

    Weights that saw them before the erasure stay tainted. All are readmitted, or none.
    """
    opened = Store(store)
    chosen = listed.read(ids, opened)
    answer = {"readmitted": {"ids": chosen.ids, "subjects": chosen.subjects}}
    if not (chosen.ids or chosen.subjects):
        print_answer(answer, NOTHING_TO_DO, as_json=as_json)
        return
    try:
        opened.readmit(chosen.ids, subjects=chosen.subjects, reason=reason)
    except UnlearnError as error:
        question = did_you_mean(opened, chosen.ids, chosen.subjects)
        raise UnlearnError(f"{error} {question}".strip()) from error
    counts = counted(len(chosen.ids), "id"), counted(len(chosen.subjects), "subject")
    print_answer(answer, f"Readmitted {' and '.join(counts)}.", as_json=as_json)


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
    opened = Store(store)
    labels = {model.id: model.label for model in opened.models()}
    opened.retire(name)
    retired = [label for number, label in labels.items() if not opened.lineage.model(number).live]
    text = f"Retired {', '.join(retired)}. Delete your own copies of those weights too."
    print_answer({"retired": retired}, text, as_json=as_json)


@app.command()
def copy(
    source: Annotated[str, typer.Argument(help="The store: a folder, or s3://bucket/prefix.")],
    destination: Annotated[
        str, typer.Argument(help="A new folder or prefix, or an older copy of this store.")
    ],
    as_json: JsonOption = False,
) -> None:
    """Copy a store to a bucket, from one, or to another folder.

    The private signing key stays behind. After a failure, the same command finishes the copy.
    """
    opened = Store(source)
    there = opened.copy_to(destination)
    lines = [
        f"Copied {counted(len(there.lineage.live()), 'model')} and "
        f"{counted(len(there.records.requests), 'request')} to {there.location}.",
        "Go on with one of the two, and delete the other: later requests will not reach it.",
    ]
    if (key := opened.path / "signing-key.pem").exists():
        lines.append(f"Keep {key}, which was not copied. Name it in LIGHTNING_UNLEARN_SIGNING_KEY.")
    answer = {"source": opened.location, "destination": there.location}
    print_answer(answer, "\n".join(lines), as_json=as_json)
