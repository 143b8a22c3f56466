"""``status``: a store's models and requests."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_json,
    print_note,
    print_table,
    print_text,
)
from lightning_unlearn.errors import counted, some
from lightning_unlearn.store import Erased, Model, Request, Store
from lightning_unlearn.store.backlog import Backlog, ModelLoad, duration
from lightning_unlearn.store.dates import in_words

app = typer.Typer()
_DAY = 86_400


@app.command()
def status(
    store: StoreOption = DEFAULT_STORE,
    max_wait: Annotated[
        float | None,
        typer.Option(min=0, metavar="DAYS", help="Exit with 1 if a request has waited longer."),
    ] = None,
    fail_overdue: Annotated[
        bool, typer.Option("--fail-overdue", help="Exit with 1 if a request is past its deadline.")
    ] = False,
    only_waiting: Annotated[
        bool, typer.Option("--waiting", help="List only what waits, the most urgent first.")
    ] = False,
    sheet: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Also write the requests as .xlsx or .csv."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List models and requests: what waits, what is overdue, and what serving it would cost.

    A request is pending (it waits to be served, or was interrupted), open (it has a receipt, and
    some model still holds the data), done or cancelled.
    """
    opened = Store(store)
    backlog, erased = Backlog(opened), opened.erasures.all()
    models = [_describe_model(opened, model, erased) for model in opened.lineage.live()]
    listed = backlog.waiting if only_waiting else backlog.requests
    requests = list(map(_describe_request, listed))
    if sheet:
        from lightning_unlearn.report import write_sheet

        write_sheet(sheet, listed)
    if as_json:
        cost = list(map(_describe_load, backlog.loads))
        print_json({"store": opened.location, "models": models, "requests": requests, "cost": cost})
    else:
        print_text(f"Store {opened.location}\n")
        _print_models(models)
        print_text()
        _print_requests(requests)
        _print_backlog(backlog)
    late = {"Overdue": [r["id"] for r in requests if r["overdue"] and fail_overdue]}
    if max_wait is not None:
        slow = [r["id"] for r in requests if (r["waiting_seconds"] or 0) > max_wait * _DAY]
        late[f"Waiting for over {max_wait:g} days"] = slow
    for cause, numbers in late.items():
        if numbers:
            print_note(f"{cause}: request {', '.join(map(str, numbers))}.")
    if any(late.values()):
        raise typer.Exit(CHECK_FAILED)


def _describe_model(store: Store, model: Model, erased: Erased) -> dict[str, Any]:
    lineage = store.lineage
    held = len(lineage.held(model, erased))
    return {
        "name": model.label,
        "kind": model.kind,
        "state": model.state,
        "began": model.began,
        "weights": model.weights,
        "parents": [parent.label for parent in lineage.parents(model)],
        "erased_samples_held": held,
        "erased_approximately": len(lineage.held(model, erased, "exact")) - held,
        "lineage_gap": lineage.gap(model),
    }


def _describe_request(request: Request) -> dict[str, Any]:
    waited = (datetime.now(UTC) - request.received).total_seconds()
    return request.to_dict() | {"waiting_seconds": max(waited, 0.0) if request.waits else None}


def _describe_load(load: ModelLoad) -> dict[str, Any]:
    return {
        "model": load.model.label,
        "requests": load.requests,
        "samples_retrained": load.visits,
        "samples_full": load.full,
        "seconds": load.seconds,
    }


def _print_models(models: list[dict[str, Any]]) -> None:
    if not models:
        print_text("No models.")
        return
    print_table(
        ["MODEL", "KIND", "STATE", "WEIGHTS", "ERASED SAMPLES IN IT"],
        [
            [m["name"], m["kind"], m["state"], m["weights"] and m["weights"][:12], _holdings(m)]
            for m in models
        ],
    )


def _holdings(model: dict[str, Any]) -> str:
    held, treated = model["erased_samples_held"], model["erased_approximately"]
    parts = [
        held and f"{held:,}",
        treated and f"{treated:,} treated approximately",
        model["lineage_gap"] and f"unknown: {model['lineage_gap']}",
    ]
    return "; ".join(filter(None, parts)) or "none"


def _print_requests(requests: list[dict[str, Any]]) -> None:
    if not requests:
        print_text("No requests.")
        return
    print_table(
        [
            *("REQUEST", "STATUS", "TICKET", "RECEIVED", "DUE"),
            *("WAITING", "SAMPLES", "HELD BY", "LAST RECEIPT"),
        ],
        [
            [
                request["id"],
                request["status"],
                request["ticket"],
                request["received"][:10],
                request["due"][:10] + (" OVERDUE" if request["overdue"] else ""),
                None if (waited := request["waiting_seconds"]) is None else duration(waited),
                f"{request['samples']:,}"
                + (f" ({n:,} unknown)" if (n := request["unknown"]) else ""),
                ", ".join(request["outstanding"]) or None,
                f"receipts/{Path(request['receipts'][-1]).name}" if request["receipts"] else None,
            ]
            for request in requests
        ],
    )


def _print_backlog(backlog: Backlog) -> None:
    if not backlog.waiting:
        return
    overdue, first = [r.id for r in backlog.waiting if r.overdue], backlog.waiting[0]
    assert first.due is not None
    late = f"{len(overdue):,} overdue (request {some(overdue, 10)})" if overdue else "none late"
    print_text(
        f"\nWaiting: {counted(len(backlog.waiting), 'request')}, {late}. The earliest deadline is "
        f"{in_words(first.due)}.\n"
    )
    if backlog.loads:
        print_table(
            ["TO RETRAIN", "REQUESTS", "ESTIMATED COST"],
            [[load.model.label, len(load.requests), load.cost or None] for load in backlog.loads],
        )
