"""``status``: a store's models and requests."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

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

if TYPE_CHECKING:
    from lightning_unlearn.store import Erased, Model, Request, Store

app = typer.Typer()
_DAY = 86_400


@app.command()
def status(
    store: StoreOption = DEFAULT_STORE,
    max_wait: Annotated[
        float | None,
        typer.Option(min=0, metavar="DAYS", help="Exit with 1 if a request has waited longer."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List models and requests, and how long each open request has waited.

    A request is pending (it was interrupted: repeat the call), open (some model still holds the
    data), done or cancelled.
    """
    from lightning_unlearn.store import Store

    opened = Store(store)
    erased = opened.erasures.all()
    models = [_describe_model(opened, model, erased) for model in opened.models()]
    requests = [_describe_request(request) for request in opened.requests()]
    if as_json:
        print_json({"store": opened.path, "models": models, "requests": requests})
    else:
        print_text(f"Store {opened.path}\n")
        _print_models(models)
        print_text()
        _print_requests(requests)
    if max_wait is not None:
        late = [r["id"] for r in requests if (r["waiting_seconds"] or 0) > max_wait * _DAY]
        if late:
            print_note(f"Waiting for over {max_wait:g} days: request {', '.join(map(str, late))}.")
            raise typer.Exit(CHECK_FAILED)


def _describe_model(store: "Store", model: "Model", erased: "Erased") -> dict[str, Any]:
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


def _describe_request(request: "Request") -> dict[str, Any]:
    waiting = request.status in ("pending", "open")
    waited = (datetime.now(UTC) - request.received).total_seconds()
    return {
        "id": request.id,
        "status": request.status,
        "received": request.received.isoformat(),
        "waiting_seconds": max(waited, 0.0) if waiting else None,
        "samples": request.samples,
        "outstanding": request.outstanding,
        "receipts": request.receipts,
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
        ["REQUEST", "STATUS", "RECEIVED (UTC)", "WAITING", "SAMPLES", "HELD BY", "LAST RECEIPT"],
        [
            [
                request["id"],
                request["status"],
                request["received"][:16].replace("T", " "),
                _duration(request["waiting_seconds"]),
                f"{request['samples']:,}",
                ", ".join(request["outstanding"]) or None,
                f"receipts/{request['receipts'][-1].name}" if request["receipts"] else None,
            ]
            for request in requests
        ],
    )


def _duration(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    minutes, seconds = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days} d {hours} h" if days else f"{hours} h {minutes} min"
    return f"{minutes} min" if minutes else f"{seconds} s"
