"""Verifying a receipt, as far as the evidence at hand allows."""

import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from lightning_unlearn.audit import batch_checks, commitments, history, store_checks, weights_check
from lightning_unlearn.audit.checks import REPLAY_CHECKS, Check, Finding, Verification, run_check
from lightning_unlearn.audit.coverage import check_coverage
from lightning_unlearn.audit.evidence import Evidence, open_evidence
from lightning_unlearn.audit.limits import limits_of, why_no_replay
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.keys import PublicKeySource, read_public_key, signer_of
from lightning_unlearn.requests.receipts import FORMAT, VERSION, read_receipt
from lightning_unlearn.requests.signing import changed_fields, is_signed
from lightning_unlearn.store import Store
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.journal import LEDGER_NAME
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

    Nothing is written to the store, and ``model`` keeps its weights.

    Args:
        receipt: A receipt's path, or the result that has it.
        store: By default the store that holds the receipt, else the Trainer's. ``False`` checks
            the receipt alone.
        public_key: The signer that you expect, as a key or its file. Without it the signer is
            unchecked.
        ids, subjects: Those that the receipt should cover. It holds only their keyed hashes, so
            this needs the store with its key.
        trainer: Set up as for the fit, with our callback if rows have ids. The module and the
            data are given as for ``trainer.unlearn``; a ``transformers.Trainer`` brings its own.
        stages: Replay this many stages, drawn by lot, instead of all.
        seed: For that draw. Choose it yourself, after the receipt was signed; by default it is
            random.
        waive: Checks of the inputs to overrule, as for ``trainer.unlearn``. The replay itself
            cannot be waived.
        require: Checks that have to pass, such as ``"signer"`` and ``"replay"``. One of these
            that cannot be run is inconclusive, so the result is not ``ok``.
    """
    path = _receipt_path(receipt)
    fields = read_receipt(path)
    pinned = None if public_key is None else signer_of(read_public_key(public_key))
    sources = (train_dataloaders, val_dataloaders, datamodule)
    _check_replay_arguments(trainer, [model, *sources, stages, seed], stages, seed)
    folder = _find_store(path, store)
    replay = None if trainer is None else _replay_by(trainer, model, sources, stages, seed, waive)
    if replay and folder is None:
        folder = _store_for_replay(path, store, replay.trainer, replay.module)
    ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
    asked: _Checks = {"coverage": partial(check_coverage, ids, subjects)} if ids or subjects else {}
    required = _required_checks(require, has_names=bool(asked))
    if asked and folder is None:
        raise UnlearnError(
            "Ids and subjects can be compared with a receipt only through its store's key. Give "
            "the store, or leave them out."
        )
    signature = run_check("signature", "receipt", partial(_check_signature, fields))
    signer = run_check("signer", "receipt", partial(_check_signer, fields, pinned))
    if is_genuine := signature.status == "passed":
        _require_known_format(fields, path)
    evidence, with_store = _check_store(fields, folder, _STORE_CHECKS | asked)
    verification = Verification([signature, signer, *with_store], str(path.resolve()))
    if is_genuine:
        verification.guarantee, verification.signer = fields.get("guarantee"), fields["signer"]
        verification.notes = limits_of(fields, evidence)
    is_sound = all(verification[name].status == "passed" for name in ("history", "record"))
    if replay and evidence is not None and is_sound:
        verification.checks += replay.run_on_every_rank(evidence)
        verification.catch_probability = replay.catch_probability
        verification.notes += replay.notes
    else:
        needs = "the Trainer, the module and the data" if trainer is None else "a sound record"
        cause = why_no_replay(fields) or f"It needs {needs}."
        verification.checks += [Check(name, "replay", "not run", cause) for name in REPLAY_CHECKS]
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
    from lightning_unlearn.audit.replay import Replay
    from lightning_unlearn.training.children import Sources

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
    from lightning_unlearn.training.tracking import tracking_of

    tracking = None if given is False else tracking_of(trainer, module)
    if tracking is None:
        raise UnlearnError("A replay needs the store that the receipt came from. Pass store=.")
    return _find_store(receipt, tracking.path(trainer))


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
    fields: dict[str, Any], folder: Path | None, wanted: _Checks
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
    for name, check in wanted.items():
        if evidence is None:
            needs = "It needs a sound journal." if folder else "It needs the store."
            checks.append(Check(name, "store", "not run", needs))
        else:
            checks.append(run_check(name, "store", partial(check, evidence)))
    return evidence, checks
