"""Verifying a receipt, as far as the evidence at hand allows."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

from lightning_unlearn.audit import batch_checks, store_checks
from lightning_unlearn.audit.checks import Check, Finding, Verification, run_check
from lightning_unlearn.audit.evidence import Evidence, open_evidence
from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.keys import PublicKeySource, read_public_key, signer_of
from lightning_unlearn.requests.receipts import FORMAT, VERSION, read_receipt
from lightning_unlearn.requests.signing import changed_fields, is_signed
from lightning_unlearn.store import Store
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.store.store import store_path

_STORE_CHECKS: dict[str, Callable[[Evidence], str]] = {
    "record": store_checks.check_record,
    "files": store_checks.check_files,
    "purge": store_checks.check_purge,
    "commitment": batch_checks.check_commitment,
    "batches": batch_checks.check_batches,
    "retrained": batch_checks.check_retrained,
}


def verify(
    receipt: str | os.PathLike[str] | UnlearnResult,
    *,
    store: str | os.PathLike[str] | Store | Literal[False] | None = None,
    public_key: PublicKeySource | None = None,
) -> Verification:
    """Check a receipt's signature, and the store's records if there is a store."""
    path = _receipt_path(receipt)
    fields = read_receipt(path)
    pinned = None if public_key is None else signer_of(read_public_key(public_key))
    folder = _find_store(path, store)
    checks = [
        run_check("signature", "receipt", partial(_check_signature, fields)),
        run_check("signer", "receipt", partial(_check_signer, fields, pinned)),
    ]
    if checks[0].status == "passed":
        _require_known_format(fields, path)
    evidence, store_level = _check_store(fields, folder)
    verification = Verification([*checks, *store_level])
    if checks[0].status == "passed":
        verification.guarantee, verification.signer = fields.get("guarantee"), fields["signer"]
        verification.notes = _limits(fields, evidence)
    verification.checks.append(
        Check("replay", "replay", "not run", "It needs the Trainer, the module and the data.")
    )
    return verification


def _receipt_path(receipt: Any) -> Path:
    if isinstance(receipt, UnlearnResult):
        receipt = receipt.receipt
    if not isinstance(receipt, str | os.PathLike):
        raise UnlearnError(
            f"verify needs the path of a receipt, not {type(receipt).__name__}. Pass "
            "result.receipt; a dry run has none."
        )
    return Path(receipt).expanduser()


def _find_store(receipt: Path, given: Any) -> Path | None:
    if given is False:
        return None
    folder = receipt.absolute().parent.parent if given is None else store_path(given)
    # A store whose ledger was deleted is still a store, and fails its check.
    found = os.path.lexists(folder / LEDGER_NAME) or (folder / "objects").is_dir()
    if given is None:
        return folder if found and receipt.absolute().parent.name == "receipts" else None
    if not found:
        raise UnlearnError(
            f"There is no store at {folder}: it holds no {LEDGER_NAME}. Give the folder that the "
            "receipt came from, or leave the store out to check the signature alone."
        )
    return folder


def _check_signature(fields: dict[str, Any]) -> str:
    if is_signed(fields):
        return "The receipt is unchanged since it was signed."
    changed = changed_fields(fields)
    where = f"These fields were changed: {some(changed)}" if changed else "It is not the signer's"
    raise Finding(f"The signature does not match. {where}.")


def _check_signer(fields: dict[str, Any], pinned: str | None) -> str:
    signer = fields.get("signer")
    if pinned is None:
        raise Finding(
            f"The signer is unchecked: anyone can sign a receipt. This one names {signer}; pin "
            "the key that you expect with --public-key.",
            "not run",
        )
    if signer != pinned:
        raise Finding(f"The receipt's signer is {signer}, not the expected {pinned}.")
    if not is_signed(fields):
        raise Finding(f"The receipt names {pinned}, but that key did not sign it.")
    return f"Signed by the expected key, {pinned}."


def _require_known_format(fields: dict[str, Any], path: Path) -> None:
    if (fields.get("format"), fields.get("version")) != (FORMAT, VERSION):
        raise UnlearnError(
            f"{path} has the format {fields.get('format')!r}, version {fields.get('version')!r}. "
            f"This lightning-unlearn reads {FORMAT!r}, version {VERSION}: upgrade it."
        )


def _check_store(
    fields: dict[str, Any], folder: Path | None
) -> tuple[Evidence | None, list[Check]]:
    evidence: Evidence | None = None

    def check_journal() -> str:
        nonlocal evidence
        if folder is None:
            raise Finding("It needs the store.", "not run")
        evidence = open_evidence(fields, folder)
        return (
            f"The {len(evidence.entries):,} entries in {folder} form one chain, and entry "
            f"{evidence.head} is the receipt's head."
        )

    checks = [run_check("journal", "store", check_journal)]
    for name, check in _STORE_CHECKS.items():
        if evidence is None:
            needs = "It needs a sound journal." if folder else "It needs the store."
            checks.append(Check(name, "store", "not run", needs))
        else:
            checks.append(run_check(name, "store", partial(check, evidence)))
    return evidence, checks


def _limits(fields: dict[str, Any], evidence: Evidence | None) -> list[str]:
    """What a reader should know beside the checks."""
    notes = []
    if fields.get("guarantee") == "approximate":
        notes.append(
            "The method is approximate: only the procedure is attested. Nothing here shows that "
            "the samples' influence is gone."
        )
    elif fields.get("guarantee") != "exact":
        notes.append("The receipt claims no erasure: it attests only that an attempt was made.")
    if isinstance(outstanding := fields.get("outstanding"), list) and outstanding:
        notes.append(f"When it was signed, these models still held the data: {some(outstanding)}.")
    if isinstance(leftovers := fields.get("leftovers"), list) and leftovers:
        notes.append(f"It lists {counted(len(leftovers), 'file')} that still held the data.")
    if evidence is not None:
        later = evidence.entries[evidence.head :]
        cancelled = ("request.cancelled", {"request": fields.get("request")})
        if any((entry.kind, entry.payload) == cancelled for entry in later):
            notes.append("The request was cancelled since, so its samples may be used again.")
        elif _was_readmitted(evidence):
            notes.append("Some of its samples were readmitted since, and may be used again.")
    return notes


def _was_readmitted(evidence: Evidence) -> bool:
    try:
        then = evidence.then.erasures.of(evidence.request)
        now = evidence.now.erasures.of(evidence.now.records.requests[evidence.request.id])
    except (UnlearnError, LookupError, TypeError, ValueError):
        return False  # The checks have reported the damage.
    return not set(then.barred.tolist()) <= set(now.barred.tolist())
