"""Whether the store's weights files hold the weights that a receipt names. Needs no torch."""

import hashlib
import json
from typing import Any

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import LIGHTNING_KINDS, Evidence, name_of, sha256
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.roles import START, WEIGHTS, is_solved, member_role, stage_role

Digests = dict[str, str | None]

_DTYPES = {
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    "BF16": "bfloat16",
    "BOOL": "bool",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


def check_weights(evidence: Evidence) -> str:
    store = evidence.now
    versions = [
        (service, store.lineage.model(service["model"]))
        for service in evidence.receipt["models"]
        if service["model"] and service["weights_after"]
    ]
    held = [(service, model) for service, model in versions if weight_roles(model)]
    for _, model in versions:
        _require_same_files(model, evidence.then.lineage.model(model.id))
    for model in evidence.successors() if evidence.receipt["guarantee"] == "exact" else ():
        if model.weights and weight_roles(model):
            _require_later_weights(store, model)
    if not held:
        cause = "" if all(model.live for _, model in versions) else " any more"
        raise Finding(f"The store does not hold the receipt's weights{cause}.", "not run")
    for service, model in held:
        _require_own_checkpoints(store, model)
        _require_weights(store, model, service)
    names = ", ".join(repr(model.label) for _, model in held)
    return f"The stored files of {names} hold the weights that the receipt names."


def weight_roles(model: Model) -> list[str]:
    roles = [role for role in model.files if role.partition("/")[0] == WEIGHTS]
    return sorted(roles, key=lambda role: int(role.partition("/")[2] or 0))


def last_runs(store: Store, model: Model) -> dict[str, RunRecord]:
    """The run that should have written each weights file, by role. A solved model has none."""
    if is_solved(model):
        return {}
    runs = sorted(store.lineage.runs(model), key=lambda run: (run.slice or 0, run.id))
    return {WEIGHTS if run.shard is None else member_role(run.shard): run for run in runs}


def _require_same_files(model: Model, signed: Model) -> None:
    """A version may give its weights files up once it is out of service, and never swap them."""
    for role in (START, *weight_roles(model)) if weight_roles(model) else ():
        if model.files.get(role) != signed.files.get(role):
            raise Finding(f"The file {role!r} of {model.label!r} was swapped after the signing.")
    had_files = model.kind in LIGHTNING_KINDS or weight_roles(signed)
    if model.state == "current" and had_files and not weight_roles(model):
        raise Finding(f"The store names no weights file for {model.label!r}.")


def _require_later_weights(store: Store, model: Model) -> None:
    """The other checks go by its recorded hash, and ``load`` goes by its files."""
    try:
        start = _digests(store, model, START) if "start" in model.recipe else {}
        whole = _whole(_parts(store, model, start))
    except Finding as finding:
        if finding.status == "not run":
            return
        raise
    if _combined(whole) != model.weights:
        raise Finding(f"The files of the later {model.label!r} do not hold its recorded weights.")


def _parts(store: Store, model: Model, start: Digests) -> dict[str, Digests]:
    if WEIGHTS in model.files and len(weight_roles(model)) > 1:
        raise Finding(f"{model.label!r} has the files of both a single model and an ensemble.")
    return {role: start | _digests(store, model, role) for role in weight_roles(model)}


def _whole(parts: dict[str, Digests]) -> Digests:
    return parts.get(WEIGHTS) or {
        f"members.{place}.{name}": digest
        for place, part in enumerate(parts.values())
        for name, digest in part.items()
    }


def _require_own_checkpoints(store: Store, model: Model) -> None:
    for run in store.lineage.runs(model):
        if model.files.get(stage_role(run.id), run.checkpoint) != run.checkpoint:
            raise Finding(f"The checkpoint of {name_of(run)} is not the file that it wrote.")


def _require_weights(store: Store, model: Model, service: dict[str, Any]) -> None:
    signed_start = service["lineage"]["start"]
    start = _digests(store, model, START) if signed_start else {}
    is_own = model.recipe.get("start") == signed_start
    if not is_own or (signed_start and _combined(start) != signed_start):
        raise Finding(f"The starting file of {model.label!r} does not hold its starting weights.")
    parts = _parts(store, model, start)
    if service["guarantee"] == "exact" and not model.forgotten:
        last = last_runs(store, model)
        for role, part in parts.items() if last else ():
            if role not in last:
                raise Finding(f"No run is recorded for the file {role!r} of {model.label!r}.")
            if last[role].weights != _combined(part) and (last[role].weights or last[role].plan):
                raise Finding(
                    f"The file {role!r} of {model.label!r} does not hold the weights that "
                    f"{name_of(last[role])} ended with."
                )
    if _combined(_whole(parts)) != service["weights_after"]:
        raise Finding(f"The files of {model.label!r} do not hold the receipt's weights_after.")


def _digests(store: Store, model: Model, role: str) -> Digests:
    """What ``weights_hash`` works out from tensors, from a safetensors file's bytes."""
    data = memoryview(store.journal.objects.get(model.files[role]))
    body = 8 + int.from_bytes(data[:8], "little")
    try:
        header = json.loads(bytes(data[8:body]))
        [pairs] = json.loads(header["__metadata__"]["tree"]).values()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Finding(f"The file {role!r} of {model.label!r} is not a stored state_dict.") from None
    digests: Digests = {}
    for name, node in pairs:
        if node is None:
            digests[name] = None
            continue
        tensor = header[node["tensor"]] if isinstance(node, dict) and "tensor" in node else {}
        if tensor.get("dtype") not in _DTYPES:
            raise Finding(f"Only a replay can hash the state {name!r}.", "not run")
        first, end = tensor["data_offsets"]
        title = f"torch.{_DTYPES[tensor['dtype']]}{tuple(tensor['shape'])}\0"
        digest = hashlib.sha256(title.encode())
        digest.update(data[body + first : body + end])
        digests[name] = digest.hexdigest()
    return digests


def _combined(digests: Digests) -> str:
    return sha256(json.dumps(sorted(item for item in digests.items() if item[1])).encode())
