"""The receipt of a request. docs/receipt-format.md describes each field."""

import os
import platform
import sys
from collections import defaultdict
from typing import Any

from lightning_unlearn._version import __version__
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests.isolation import isolation_of
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.erasures import Claims
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.store.locations import receipt_file
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.signatures import parse
from lightning_unlearn.store.text import decode

FORMAT = "lightning-unlearn-receipt"
VERSION = 1
_LARGEST = 2**30
_LIBRARIES = ("torch", "lightning", "pytorch_lightning", "numpy", "transformers", "ultralytics")


def objects_on_disk(store: Store) -> set[str]:
    return store.journal.objects.digests()


def journalled_fields(store: Store, request: RequestRecord) -> dict[str, Any]:
    """The fields that follow from the journal, which a verifier works out again."""
    return JournalledFields(store, store.erasures.claims([request])).of(request)


class JournalledFields:
    """Those of several requests' receipts, with all that they share worked out once."""

    def __init__(self, store: Store, claims: Claims) -> None:
        self._store, self._holders = store, store.queue.holders(claims)
        self._head = {"sequence": store.records.sequence, "hash": store.records.hash}
        self._models: dict[tuple[int, ...], list[dict[str, Any]]] = {}
        registry = store.registry
        subjects, askers = store.erasures.named("subject", claims.records)
        owned, owners = registry.samples_of(registry.lookup("subject", subjects))
        self._owned: defaultdict[int, set[str]] = defaultdict(set)
        tokens = hex_tokens(registry.tokens_at("sample", owned))
        for number, token in zip(askers[owners].tolist(), tokens, strict=True):
            self._owned[number].add(token)

    def of(self, request: RequestRecord) -> dict[str, Any]:
        store, services = self._store, request.unreceipted
        guarantees = {"none" if s["target_missed"] else s["guarantee"] for s in services}
        weakest = next((g for g in ("none", "approximate", "exact") if g in guarantees), "none")
        # The first release's receipts have no such field, and must still come out the same.
        states_isolation = guarantees == {"exact"} and any("isolation" in s for s in services)
        # Requests that were served together have the very same objects.
        if (same := tuple(map(id, services))) not in self._models:
            self._models[same] = [_describe_service(store, service) for service in services]
        return {
            "format": FORMAT,
            "version": VERSION,
            "store": store.records.identity["id"],
            "request": request.id,
            "number": len(request.receipts) + 1,
            "received": request.received,
            "samples": hex_tokens(store.registry.tokens_in(request.samples)),
            "subjects": hex_tokens(store.registry.tokens_in(request.subjects)),
            "subject_samples": sorted(self._owned[request.id]),
            "guarantee": weakest,
            **({"isolation": isolation_of(services)} if states_isolation else {}),
            "models": self._models[same],
            "outstanding": [model.label for model in self._holders[request.id]],
            "journal": self._head,
        }


def _describe_service(store: Store, service: dict[str, Any]) -> dict[str, Any]:
    if service["model"] is None:
        return {**service, "stages": [], "lineage": None}
    model = store.lineage.model(service["model"])
    runs = store.lineage.runs(model) if service["published"] else []
    stages = [_describe_run(run) for run in runs if run.model == model.id]
    return {**service, "stages": stages, "lineage": _describe_model(store, model)}


def _describe_run(run: RunRecord) -> dict[str, Any]:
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


def environment() -> dict[str, str]:
    loaded = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {
        "lightning_unlearn": __version__,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
        **{name: str(version) for name, version in loaded.items() if version},
    }


def read_receipt(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read a receipt without checking it. Use ``verify`` before you rely on it.

    Args:
        path: The receipt's JSON file, or its URL in a remote store.

    Returns:
        The receipt's fields.

    Raises:
        UnlearnError: If the file cannot be read, or is not a receipt.
    """
    file_path = receipt_file(path)
    try:
        with open(file_path, "rb") as file:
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
