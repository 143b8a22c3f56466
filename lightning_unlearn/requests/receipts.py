"""The receipt of a request. docs/receipt-format.md describes each field."""

import os
import platform
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from lightning_unlearn._version import __version__
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests.result import UnlearnResult
from lightning_unlearn.requests.signing import parse, seal
from lightning_unlearn.store import Model, Run, Store
from lightning_unlearn.store.id_files.delimited import decode
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.ledger import now
from lightning_unlearn.store.records import RequestRecord

FORMAT = "lightning-unlearn-receipt"
VERSION = 1
_LARGEST = 2**30
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "numpy", "transformers", "ultralytics")


def make_receipt(
    store: Store,
    request: RequestRecord,
    result: UnlearnResult,
    *,
    deleted_objects: Collection[str],
    key: Ed25519PrivateKey,
) -> bytes:
    """The signed receipt for the services that ``request`` has had since its last one."""

    def hashed(paths: list[Path | str]) -> list[str]:
        return sorted(hex_tokens(store.registry.tokens("path", map(str, paths))))

    fields = {
        **journalled_fields(store, request),
        "ended": now(),
        "environment": _environment(),
        "purged": {"user_files": hashed(result.purged), "store_files": sorted(deleted_objects)},
        "leftovers": hashed(result.leftovers),
    }
    return seal(fields, key)


def objects_on_disk(store: Store) -> set[str]:
    return {path.stem for path in store.journal.objects.folder.glob("*.safetensors")}


def journalled_fields(store: Store, request: RequestRecord) -> dict[str, Any]:
    """The fields that follow from the journal, which a verifier works out again."""
    registry, records = store.registry, store.records
    services = request.services[request.receipted :]
    subjects = registry.tokens_in(request.subjects)
    owned, _ = registry.samples_of(registry.lookup("subject", subjects))
    guarantees = {"none" if s["target_missed"] else s["guarantee"] for s in services}
    holders = store.holders(store.erasures.of(request), request)
    return {
        "format": FORMAT,
        "version": VERSION,
        "store": records.identity["id"],
        "request": request.id,
        "number": len(request.receipts) + 1,
        "received": request.received,
        "samples": hex_tokens(registry.tokens_in(request.samples)),
        "subjects": hex_tokens(subjects),
        "subject_samples": sorted(set(hex_tokens(registry.tokens_at("sample", owned)))),
        "guarantee": next((g for g in ("none", "approximate", "exact") if g in guarantees), "none"),
        "models": [_describe_service(store, service) for service in services],
        "outstanding": [model.label for model in holders],
        "journal": {"sequence": records.sequence, "hash": records.hash},
    }


def _describe_service(store: Store, service: dict[str, Any]) -> dict[str, Any]:
    if service["model"] is None:
        return {**service, "stages": [], "lineage": None}
    model = store.lineage.model(service["model"])
    runs = store.lineage.runs(model) if service["published"] else []
    stages = [_describe_run(run) for run in runs if run.model == model.id]
    return {**service, "stages": stages, "lineage": _describe_model(store, model)}


def _describe_run(run: Run) -> dict[str, Any]:
    return {
        "run": run.id,
        "shard": run.shard,
        "slice": run.slice,
        "members": run.members,
        "plan": run.plan,
        "visits": run.samples_trained,
        "weights": run.weights,
        "checkpoint": run.checkpoint,
    }


def _describe_model(store: Store, model: Model) -> dict[str, Any]:
    return {
        "kind": model.kind,
        "runs": model.runs,
        "start": model.recipe.get("start"),
        "parents": [parent.weights for parent in store.lineage.parents(model)],
        "gap": store.lineage.gap(model),
        "environment": model.recipe.get("environment"),
    }


def _environment() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "lightning_unlearn": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        **{name: str(version) for name, version in loaded.items() if version},
    }


def read_receipt(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A receipt's fields, unchecked. Use ``verify`` before you rely on them."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > _LARGEST:
                raise ValueError("it is larger than 1 GiB")
            text, _ = decode(file.read(_LARGEST))
        receipt = parse(text)
        if not isinstance(receipt, dict) or not {"format", "signature"} & receipt.keys():
            raise ValueError("it has none of a receipt's fields")
    except OSError as error:
        raise UnlearnError(
            f"Cannot read the receipt {os.fspath(path)!r}: {error.strerror}. Check the path; a "
            "store keeps its receipts in its receipts/ folder."
        ) from error
    except (ValueError, UnlearnError) as error:
        cause = "it is not text" if isinstance(error, UnlearnError) else error
        raise UnlearnError(
            f"{os.fspath(path)!r} is not a readable receipt: {cause}. Give a JSON file from a "
            "store's receipts/ folder, as it was written."
        ) from error
    return receipt
