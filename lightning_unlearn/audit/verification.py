"""Verifying a receipt, as far as the evidence at hand allows."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_unlearn.audit import batch_checks, commitments, history, store_checks, weights_check
from lightning_unlearn.audit.certificate_checks import (
    check_issued_from,
    check_person,
    statements_of,
)
from lightning_unlearn.audit.checks import (
    MALFORMED,
    REPLAY_CHECKS,
    Check,
    Finding,
    Verification,
    run_check,
)
from lightning_unlearn.audit.coverage import check_coverage
from lightning_unlearn.audit.evidence import Evidence, open_evidence
from lightning_unlearn.audit.limits import limits_of, why_no_replay
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.isolation import stated_isolation
from lightning_unlearn.requests.receipts import FORMAT, VERSION, read_receipt
from lightning_unlearn.store import Store, certificates
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.journal import LEDGER_NAME
from lightning_unlearn.store.keys import PublicKeySource, read_public_key, signer_of
from lightning_unlearn.store.locations import receipt_file
from lightning_unlearn.store.remote.urls import url_of
from lightning_unlearn.store.signatures import changed_fields, is_signed
from lightning_unlearn.store.store import store_path

if TYPE_CHECKING:
    from lightning_unlearn.audit.replay import Replay

_Checks = dict[str, Callable[[Evidence], str]]
_STORE_CHECKS: _Checks = {
    "history": history.check_history,
    "record": store_checks.check_record,
    "files": store_checks.check_files,
    "weights": weights_check.check_weights,
    "purge": store_checks.check_purge,
    "commitment": commitments.check_commitment,
    "batches": batch_checks.check_batches,
    "retrained": batch_checks.check_retrained,
}
_NAMES = ("signature", "signer", "journal", *_STORE_CHECKS, "coverage", *REPLAY_CHECKS)


def verify(
    receipt: str | os.PathLike[str] | UnlearnResult,
    *,
    store: str | os.PathLike[str] | Store | Literal[False] | None = None,
    public_key: PublicKeySource | None = None,
    ids: Any = (),
    subjects: Any = (),
    trainer: Any = None,
    model: Any = None,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    stages: int | None = None,
    seed: int | None = None,
    waive: Collection[str] = (),
    require: Collection[str] = (),
) -> Verification:
    """Check a receipt's signature; with its store, the records; with a Trainer, the training.

    Nothing is written to the store, and ``model`` keeps its weights. A certificate is checked too:
    it needs only ``public_key``, and the id or subject that it should be for.

    Args:
        receipt: The path of a receipt or a certificate, or the result that has a receipt.
        store: By default the store that holds the receipt, else the Trainer's. ``False`` checks
            the receipt alone.
        public_key: The signer that you expect, as a key or its file. Without it the signer is
            unchecked.
        ids: Samples that the receipt should cover. It holds only their keyed hashes, so this needs
            the store with its key.
        subjects: People or sources that it should cover, likewise.
        trainer: A Trainer for the replay, set up as for the fit, with our callback if rows have
            ids. A ``transformers.Trainer`` brings its own model and data.
        model: The module for the replay. Build it with the fit's seed or pretrained weights, so
            that the starting weights can be checked too.
        train_dataloaders: The training data for the replay, with or without the erased rows.
        val_dataloaders: The validation data, likewise.
        datamodule: The data as a ``LightningDataModule``, in place of loaders.
        stages: Replay this many stages, drawn at random, instead of all.
        seed: The seed of that draw. Choose it yourself, after the receipt was signed. By default
            it is random.
        waive: Checks of the inputs to overrule, as for ``trainer.unlearn``. The replay itself
            cannot be waived.
        require: Checks that have to pass, such as ``"signer"`` and ``"replay"``. One of these
            that cannot be run is inconclusive, so the result is not ``ok``.

    Returns:
        The outcome of each check. A false receipt gives failed checks, and not an exception.

    Raises:
        UnlearnError: If the receipt or the key cannot be read, the receipt's format is unknown,
            the named store does not exist, or the arguments do not fit together.
    """
    path = _receipt_path(receipt)
    fields = read_receipt(path)
    pinned = None if public_key is None else signer_of(read_public_key(public_key))
    sources = (train_dataloaders, val_dataloaders, datamodule)
    _check_replay_arguments(trainer, [model, *sources, stages, seed], stages, seed)
    folder = _find_store(path, store)
    ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
    required = _required_checks(require, has_names=bool(ids or subjects))
    signature = run_check("signature", "receipt", partial(_check_signature, fields))
    signer = run_check("signer", "receipt", partial(_check_signer, fields, pinned))
    verification = Verification([signature, signer], str(path.resolve()))
    if certificates.is_certificate(fields):
        if trainer is not None:
            raise UnlearnError(f"{path} is a certificate. To replay, give the request's receipt.")
        _add_certificate_checks(verification, fields, path, folder, ids, subjects)
        return _with_required(verification, required)
    replay = None if trainer is None else _replay_by(trainer, model, sources, stages, seed, waive)
    if replay and folder is None:
        folder = _store_for_replay(path, store, replay.trainer, replay.module)
    asked: _Checks = {"coverage": partial(check_coverage, ids, subjects)} if ids or subjects else {}
    if asked and folder is None:
        raise UnlearnError(
            "Ids and subjects can be compared with a receipt only through its store's key. Give "
            "the store, or leave them out."
        )
    if is_genuine := signature.status == "passed":
        _require_format(fields, path, FORMAT, VERSION)
    evidence, with_store = _check_store(fields, folder, _STORE_CHECKS | asked)
    verification.checks += with_store
    if is_genuine:
        verification.guarantee, verification.signer = fields.get("guarantee"), fields["signer"]
        verification.notes = limits_of(fields, evidence)
        verification.isolation, verification.compared = stated_isolation(fields)
    is_sound = all(verification[name].status == "passed" for name in ("history", "record"))
    if replay and evidence is not None and is_sound:
        verification.checks += replay.run_on_every_rank(evidence)
        verification.catch_probability = replay.catch_probability
        verification.notes += replay.notes
    else:
        needs = "the Trainer, the module and the data" if trainer is None else "a sound record"
        cause = why_no_replay(fields) or f"It needs {needs}."
        verification.checks += [Check(name, "replay", "not run", cause) for name in REPLAY_CHECKS]
    return _with_required(verification, required)


def _add_certificate_checks(
    verification: Verification,
    fields: dict[str, Any],
    path: Path,
    folder: Path | None,
    ids: list[str],
    subjects: list[str],
) -> None:
    checks = verification.checks
    if ids or subjects:
        checks.append(
            run_check("coverage", "receipt", partial(check_person, fields, ids, subjects))
        )
    checks.append(run_check("journal", "store", partial(check_issued_from, fields, folder)))
    if verification["signature"].status == "passed":
        _require_format(fields, path, certificates.FORMAT, certificates.VERSION)
        verification.signer = fields["signer"]
    # What it says must not be read as being about someone whom it is not for.
    if verification.ok:
        with suppress(*MALFORMED):
            verification.notes, verification.outcome = statements_of(fields), fields["outcome"]
            guarantees = {"erased": "exact", "not_used": "exact", "reduced": "approximate"}
            verification.guarantee = guarantees.get(fields["outcome"], "none")


def _with_required(verification: Verification, required: list[str]) -> Verification:
    present = {check.name for check in verification.checks}
    verification.checks += [
        Check(name, "store", "not run", "It needs the request's receipt.")
        for name in required
        if name not in present
    ]
    verification.checks = [
        replace(check, status="inconclusive", detail=f"Required, and not run. {check.detail}")
        if check.name in required and check.status == "not run"
        else check
        for check in verification.checks
    ]
    return verification


def _required_checks(given: Collection[str], *, has_names: bool) -> list[str]:
    names = [given] if isinstance(given, str) else list(given)
    if strange := [name for name in names if name not in _NAMES]:
        raise UnlearnError(f"There is no check {some(strange)} to require: {', '.join(_NAMES)}.")
    if "coverage" in names and not has_names:
        raise UnlearnError(
            "'coverage' is required, and has nothing to check. Give ids or subjects."
        )
    return names


def _check_replay_arguments(trainer: Any, others: list[Any], stages: Any, seed: Any) -> None:
    if trainer is None and any(value is not None for value in others):
        raise UnlearnError("A replay needs trainer=, a Trainer that is set up as for the fit.")
    if stages is not None and (type(stages) is not int or stages < 1):
        raise UnlearnError(f"stages={stages!r} would replay nothing. Give an integer from 1 up.")
    if seed is not None and type(seed) is not int:
        raise UnlearnError(f"seed={seed!r} cannot draw stages. Give an integer.")


def _replay_by(trainer: Any, module: Any, sources: tuple[Any, ...], *options: Any) -> "Replay":
    from lightning_unlearn._lightning.sources import Sources
    from lightning_unlearn.audit.replay import Replay

    if hasattr(trainer, "fit_loop"):
        return Replay(trainer, module, Sources(*sources), *options)
    if not hasattr(trainer, "unlearning_replay"):
        raise UnlearnError(
            f"trainer= is a {type(trainer).__name__}. Pass a Lightning Trainer, or one of "
            "transformers that was built with HFLineageCallback."
        )
    if any(given is not None for given in (module, *sources)):
        raise UnlearnError(
            "This Trainer replays with its own model and datasets. Build it with them, and give "
            "verify neither model= nor data."
        )
    replay: Replay = trainer.unlearning_replay(*options)
    return replay


def _store_for_replay(receipt: Path, given: Any, trainer: Any, module: Any) -> Path | None:
    from lightning_unlearn._learners.tracker import tracker_of

    tracker = None if given is False else tracker_of(trainer, module)
    if tracker is None:
        raise UnlearnError("A replay needs the store that the receipt came from. Pass store=.")
    return _find_store(receipt, tracker.path(trainer))


def _receipt_path(receipt: Any) -> Path:
    if isinstance(receipt, UnlearnResult):
        receipt = receipt.receipt
    if not isinstance(receipt, str | os.PathLike):
        raise UnlearnError(
            f"verify needs the path of a receipt, not {type(receipt).__name__}. Pass "
            "result.receipt; a dry run has none."
        )
    return receipt_file(receipt)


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
            f"There is no store at {url_of(folder) or folder}: it holds no {LEDGER_NAME}. Give "
            "the one that the receipt came from, or leave it out to check the signature alone."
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


def _require_format(fields: dict[str, Any], path: Path, name: str, version: int) -> None:
    if (fields.get("format"), fields.get("version")) != (name, version):
        raise UnlearnError(
            f"{path} has the format {fields.get('format')!r}, version {fields.get('version')!r}. "
            f"This lightning-unlearn reads {name!r}, version {version}: upgrade it."
        )


def _check_store(
    fields: dict[str, Any], folder: Path | None, wanted: _Checks
) -> tuple[Evidence | None, list[Check]]:
    evidence: Evidence | None = None

    def check_journal() -> str:
        nonlocal evidence
        if folder is None:
            raise Finding("It needs the store.", "not run")
        evidence = open_evidence(fields, folder)
        return (
            f"The {len(evidence.entries):,} entries in {evidence.now.location} form one chain, "
            f"and entry {evidence.head} is the receipt's head."
        )

    checks = [run_check("journal", "store", check_journal)]
    for name, check in wanted.items():
        if evidence is None:
            needs = "It needs a sound journal." if folder else "It needs the store."
            checks.append(Check(name, "store", "not run", needs))
        else:
            checks.append(run_check(name, "store", partial(check, evidence)))
    return evidence, checks
