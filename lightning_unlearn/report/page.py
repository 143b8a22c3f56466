"""Gathering the facts of a report, and filling in the page."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.report import formats as wording
from lightning_unlearn.report.lineage import describe_request
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.isolation import explain, stated_isolation
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store import Request, Store
from lightning_unlearn.store.locations import receipt_file
from lightning_unlearn.store.pages import render, write_page
from lightning_unlearn.store.signatures import is_signed


def write_report(
    path: str | os.PathLike[str],
    evaluation: Mapping[str, Any] | None = None,
    *,
    result: UnlearnResult | str | os.PathLike[str] | None = None,
    store: str | os.PathLike[str] | Store | None = None,
    verification: Any = None,
    request: Request | int | None = None,
) -> Path:
    """Write the report of a request, of an evaluation, or of both.

    Args:
        path: Where to write it.
        evaluation: What ``Evaluation.to_dict`` returns.
        result: The request's result, or its receipt's path.
        store: The request's store. By default, the one that the receipt lies in.
        verification: What ``verify`` returned for that receipt.
        request: In place of ``result``, a request in ``store``. It need not have a receipt yet.

    Returns:
        The path of the page.

    Raises:
        UnlearnError: If there is nothing to report, the evidence is about different models, or
            ``path`` is another kind of file or cannot be written.
    """
    from jinja2 import TemplateError

    waiting = None
    if request is not None:
        if result is not None or store is None:
            raise UnlearnError("request= goes with store=, and without result=.")
        opened = Store(store)
        record = opened.queue.find(request)
        result = next(reversed(opened.receipts(record)), None)
        waiting = None if result else describe_request(opened, record)
    if evaluation is None and result is None and waiting is None:
        raise UnlearnError("There is nothing to report. Pass an evaluation, result=, or both.")
    if verification is not None and not hasattr(verification, "checks"):
        raise UnlearnError(
            f"verification= is a {type(verification).__name__}. Pass verify(result.receipt)."
        )
    checks = None if verification is None else verification.to_dict()
    result = result or (checks or {}).get("receipt")
    try:
        facts = {"receipt": None, "request": waiting} if result is None else _facts(result, store)
        if result is not None:
            _require_one_subject(facts, evaluation, checks)
        stated, compared = stated_isolation(facts["receipt"] or {})
        isolation = explain(stated, compared) if stated else []
        facts["number"] = (facts["request"] or facts["receipt"] or {}).get("request")
        page = _render(
            {**facts, "evaluation": evaluation, "verification": checks, "isolation": isolation}
        )
    except (LookupError, TypeError, ValueError, AttributeError, TemplateError) as error:
        raise UnlearnError(
            f"The evaluation or the receipt lacks something that the report needs ({error!r}). "
            "Use the files as they were written."
        ) from error
    return write_page(path, page)


def _facts(result: Any, store: Any) -> dict[str, Any]:
    path = result.receipt if isinstance(result, UnlearnResult) else result
    if not isinstance(path, str | os.PathLike):
        raise UnlearnError(
            f"result= is a {type(result).__name__} without a receipt. Pass what unlearn "
            "returned, or the path of a receipt; a dry run has none."
        )
    path = receipt_file(path).resolve()
    receipt = read_receipt(path)
    facts: dict[str, Any] = {"receipt_path": path, "receipt": None, "request": None}
    if not is_signed(receipt):
        return facts | {"forged": True}
    try:
        opened = Store(path.parent.parent if store is None else store)
        if opened.records.identity["id"] != receipt["store"]:
            raise UnlearnError(f"The store at {opened.location} is not the receipt's.")
        facts["request"] = describe_request(opened, opened.records.requests[receipt["request"]])
    except (UnlearnError, LookupError):
        facts["store_unread"] = True
    # Only the result knows the files that an integration found outside the store's records.
    known = [*getattr(result, "leftovers", ()), *(facts["request"] or {}).get("leftovers", ())]
    # A remote file is a URL, and cannot be looked for from here.
    leftovers = [left for left in dict.fromkeys(known) if isinstance(left, str) or left.exists()]
    unfound = max(len(receipt["leftovers"]) - len(leftovers), 0)
    return facts | {"receipt": receipt, "leftovers": leftovers, "unfound": unfound}


def _require_one_subject(
    facts: Mapping[str, Any], evaluation: Mapping[str, Any] | None, checks: Mapping[str, Any] | None
) -> None:
    """A page must not vouch for one model with the evidence about another."""
    verified = (checks or {}).get("receipt")
    if verified and Path(verified).resolve() != facts["receipt_path"]:
        raise UnlearnError(
            f"verification= is about the receipt {verified}, not {facts['receipt_path']}. "
            "Pass verify(result.receipt) for the same result."
        )
    if evaluation is None or facts["receipt"] is None:
        return
    [measured] = evaluation["weights"]["unlearned"]
    published = [service["weights_after"] for service in facts["receipt"]["models"]]
    if measured not in published:
        raise UnlearnError(
            f"The evaluation measured the weights {measured[:12]}, but request "
            f"{facts['receipt']['request']} left {', '.join(str(w)[:12] for w in published)}. "
            "Evaluate that request's result.model, or report on the two separately."
        )


def _render(facts: Mapping[str, Any]) -> str:
    images, measured = {}, {}
    if evaluation := facts["evaluation"]:
        from lightning_unlearn.report.plots import draw

        images = draw(evaluation)
        measured = {each["name"]: each for each in evaluation["measurements"]}
    shown = {"wording": wording, "images": images, "measured": measured}
    return render("lightning_unlearn.report", "report.html", **facts, **shown)
