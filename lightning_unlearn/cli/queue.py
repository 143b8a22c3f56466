"""``request``, ``certificate``, ``deadline`` and ``extend``: from a ticket to its answer."""

from pathlib import Path
from typing import Annotated

import typer

from lightning_unlearn.cli import yolo
from lightning_unlearn.cli.id_options import NOTHING_TO_DO, IdOptions, IdsArgument
from lightning_unlearn.cli.option_groups import with_option_groups
from lightning_unlearn.cli.output import DEFAULT_STORE, JsonOption, StoreOption, print_answer
from lightning_unlearn.errors import counted, some
from lightning_unlearn.store import Store
from lightning_unlearn.store.dates import in_words
from lightning_unlearn.store.id_files import did_you_mean, unknown_to

app = typer.Typer()

NumberArgument = Annotated[
    int, typer.Argument(metavar="REQUEST", help="The request's number, as status shows it.")
]
MonthsOption = Annotated[int | None, typer.Option(metavar="N", help="In calendar months.")]
DaysOption = Annotated[int | None, typer.Option(metavar="N", help="In days.")]


@app.command()
@with_option_groups
def request(
    ids: IdsArgument = None,
    more_ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="A sample. May be repeated.")
    ] = None,
    *,
    listed: IdOptions,
    received: Annotated[
        str | None,
        typer.Option(metavar="DATE", help="When it arrived, such as 2026-03-02. By default, now."),
    ] = None,
    ticket: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Your own reference. Put no name in it.")
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Put a request in the queue. Every later fit leaves its rows out.

    No model changes until 'serve' runs. The same ticket and names again are the same request.
    """
    opened = Store(store)
    chosen = listed.read([*(ids or ()), *(more_ids or ())], opened)
    if not (chosen.ids or chosen.subjects):
        print_answer({"id": None}, NOTHING_TO_DO, as_json=as_json)
        return
    known = len(opened.records.requests)
    recorder = yolo.project_in(opened) or opened
    recorded = recorder.record(chosen.ids, chosen.subjects, received, ticket)
    opened.journal.refresh()
    assert recorded.due is not None
    is_new, models = recorded.id > known, ", ".join(recorded.outstanding) or "no model"
    lines = [
        f"Request {recorded.id} is recorded{'' if is_new else f' already, and {recorded.status}'}: "
        f"{counted(recorded.samples, 'sample')}, held by {models}.",
        f"Received on {in_words(recorded.received)}; due on {in_words(recorded.due)}.",
    ]
    unknown = unknown_to(opened, "sample", chosen.ids)
    unknown += unknown_to(opened, "subject", chosen.subjects)
    if unknown:
        lines.append(
            f"Unknown: there is no record under the spelling {some(unknown)}. It is barred from "
            f"later fits. {did_you_mean(opened, chosen.ids, chosen.subjects)}".rstrip()
        )
    facts = recorded.to_dict() | {"new": is_new, "unknown_names": unknown}
    print_answer(facts, "\n".join(lines), as_json=as_json)


@app.command()
def certificate(
    number: NumberArgument,
    out: Annotated[
        Path,
        typer.Option(
            "--out",
            "--output",
            "-o",
            metavar="FILE",
            help="Where to write it: signed JSON, or the page if the name ends in .html.",
        ),
    ] = Path("certificate.json"),
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="The person's id.")] = None,
    subject: Annotated[str | None, typer.Option(metavar="TEXT", help="Or their subject.")] = None,
    page: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as a printable page.")
    ] = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Write a signed answer for one person, which shows nothing of anyone else.

    It tells how things stand now, so one for a request that still waits says so. Anyone can check
    it with 'verify' and your public key.
    """
    signed = Store(store).certify(number, out, id, subject, page)
    written = [str(path) for path in (out, page) if path]
    print_answer(
        {"certificate": out, "page": page} | {k: signed[k] for k in ("outcome", "statement")},
        f"{signed['statement']}\nWrote {' and '.join(written)}.",
        as_json=as_json,
    )


@app.command()
def deadline(
    months: MonthsOption = None,
    days: DaysOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Show or set the time allowed for a request: one month at first, or --days 45 for the CCPA.

    A new setting holds for later requests, and for those with neither a receipt nor an extension.
    """
    opened = Store(store)
    if (months, days) != (None, None):
        opened.set_deadline(months=months, days=days)
    text = f"A request is due {opened.queue.period} after it is received."
    print_answer(opened.records.period, text, as_json=as_json)


@app.command()
def extend(
    number: NumberArgument,
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why. The store keeps it.")],
    until: Annotated[str | None, typer.Option(metavar="DATE", help="The new deadline.")] = None,
    months: MonthsOption = None,
    days: DaysOption = None,
    store: StoreOption = DEFAULT_STORE,
    as_json: JsonOption = False,
) -> None:
    """Move a waiting request's deadline, to a day or by some months or days."""
    moved = Store(store).extend(number, reason=reason, until=until, months=months, days=days)
    assert moved.due is not None
    text = f"Request {moved.id} is now due on {in_words(moved.due)}."
    print_answer(moved.to_dict(), text, as_json=as_json)
