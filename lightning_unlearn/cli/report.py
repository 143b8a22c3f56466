"""``lightning-unlearn report``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    print_answer,
)
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store import Store

app = typer.Typer()


@app.command()
def report(
    receipt: Annotated[
        Path | None,
        typer.Argument(metavar="[RECEIPT]", help="By default, the store's latest receipt."),
    ] = None,
    store: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            envvar="LIGHTNING_UNLEARN_STORE",
            help="The store. By default the receipt's, or ./unlearn.",
        ),
    ] = None,
    request: Annotated[
        int | None, typer.Option(metavar="N", help="Report on this request.")
    ] = None,
    whole: Annotated[
        bool, typer.Option("--all", help="Write the page on all requests, deadlines and models.")
    ] = False,
    evaluation: Annotated[
        Path | None, typer.Option(metavar="FILE", help="What Evaluation.to_json saved.")
    ] = None,
    public_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="The signer to expect, as for verify.")
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "--out", "-o", metavar="FILE", help="Where to write the page."),
    ] = Path("report.html"),
    as_json: JsonOption = False,
) -> None:
    """Write one HTML page on a request, an evaluation or both, or on the whole store.

    It verifies the receipt as far as the store allows. With --evaluation alone, the page holds only
    the measurements. Exit status 1: a check failed, or the model is under- or over-forgotten.
    """
    from lightning_unlearn.audit.verification import verify
    from lightning_unlearn.report import write_overview, write_report
    from lightning_unlearn.report.files import read_evaluation

    if receipt and request is not None:
        raise UnlearnError("Give a receipt or --request, not both.")
    if whole:
        if receipt or evaluation or request is not None:
            raise UnlearnError("--all covers the whole store. Give it no receipt or other option.")
        path = write_overview(output, store or DEFAULT_STORE)
        print_answer({"report": path, "ok": True}, f"Report: {path}", as_json=as_json)
        return
    measured = read_evaluation(evaluation) if evaluation else None
    if not receipt and (store or request is not None or not measured):
        receipt = _latest_receipt(store or DEFAULT_STORE, request)
    verification = verify(receipt, store=store, public_key=public_key) if receipt else None
    about: dict[str, Any] = {"result": receipt, "store": store}
    if request is not None and not receipt:
        about = {"request": request, "store": store or DEFAULT_STORE}
    path = write_report(output, measured, verification=verification, **about)
    verdict = measured["verdict"] if measured else {}
    checks = None if verification is None else verification.summary()
    failed = verdict.get("outcome") in ("under_forgotten", "over_forgotten")
    failed |= verification is not None and not verification.ok
    lines = {"Verdict": verdict.get("headline"), "Checks": checks, "Report": path}
    print_answer(
        {"report": path, "ok": not failed, "verdict": verdict.get("outcome"), "checks": checks},
        "\n".join(f"{title}: {text}" for title, text in lines.items() if text),
        as_json=as_json,
    )
    if failed:
        raise typer.Exit(CHECK_FAILED)


def _latest_receipt(folder: Path, number: int | None) -> Path | None:
    """None for a request that has no receipt yet."""
    store = Store(folder)
    served = {each.id: each for each in store.records.requests.values() if each.receipts}
    if number in store.records.requests and number not in served:
        return None
    if not served or number not in (None, *served):
        raise UnlearnError(
            f"The store at {store.location} has no receipt"
            f"{'' if number is None else f' for request {number}'}. Requests that have one: "
            f"{some(list(served)) or 'none'}. See 'status', or 'report --all'."
        )
    return store.receipts(served[max(served) if number is None else number])[-1]
