"""The recorded models behind some tensors, since a ``.pt`` file does not name its parent."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.records import Sighting

if TYPE_CHECKING:
    from torch import nn

Tensors = Mapping[str, np.ndarray]

_MARK_BYTES = 16
_LEAST_DISTINCT_VALUES = 8


def tensors_of(module: "nn.Module") -> dict[str, np.ndarray]:
    """A module's floating-point tensors at half precision, as a checkpoint holds them."""
    state = module.state_dict().items()
    return {name: t.detach().half().cpu().numpy() for name, t in state if t.is_floating_point()}


def fingerprints(tensors: Tensors) -> dict[str, str]:
    """Hashes by name, less the tensors so plain that unrelated models may share them."""
    marks = {}
    for name, tensor in tensors.items():
        values = np.ascontiguousarray(tensor, np.float16).reshape(-1)
        # The first few values nearly always settle it.
        if any(len(set(values[:n].tolist())) >= _LEAST_DISTINCT_VALUES for n in (12, 256)):
            marks[name] = hashlib.sha256(values.data).hexdigest()
    return marks


def marks_of(tensors: Tensors) -> list[str]:
    return list(fingerprints(tensors).values())


def weights_digest(tensors: Tensors) -> str:
    """Names a checkpoint's tensors, which stay the same when its file is saved again."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(f"{name}{tensors[name].shape}".encode())
        digest.update(np.ascontiguousarray(tensors[name], np.float16).reshape(-1).data)
    return digest.hexdigest()


def checkpoint_digest(path: Path) -> str | None:
    """The digest of a file's weights, or None if it is not a readable checkpoint."""
    try:
        return weights_digest(read_checkpoint(path).tensors)
    except UnlearnError:
        return None


def has_had(store: Store, model: Model, digest: str | None) -> bool:
    """Whether the model's training saved these weights."""
    return any(s.model == model.id and s.weights == digest for s in store.records.sightings)


def record_weights(
    store: Store, model: Model, tensors: Tensors, recipe: YOLORecipe, *, final: bool
) -> str:
    """Only what training changed is this model's: a frozen layer stays its parent's."""
    before, digest = set(recipe.began_with), weights_digest(tensors)
    own = {name: mark for name, mark in fingerprints(tensors).items() if mark not in before}
    if recipe.imported:
        # Its random start is unknown, and only BatchNorm's statistics are sure to have left it.
        own = {name: mark for name, mark in own.items() if ".running_" in name} or own
    store.sightings.add(model, digest, own, final=final)
    return digest


def sighting_of(store: Store, digest: str) -> Sighting | None:
    """Bits that a later model also has owe nothing to the images that were erased in between."""
    models = store.records.models
    same = (seen for seen in store.records.sightings if seen.weights == digest)
    return max(
        same, key=lambda s: (models[s.model].weights is not None, s.model, s.final), default=None
    )


def origins(store: Store, marks: Iterable[str]) -> list[Model]:
    """The fewest recorded models that explain these tensors, less those behind another.

    Runs with one seed can share a tensor that no gradient reached, so each tensor goes to the
    model that explains most, and of equals to the latest finished one.
    """
    records = store.records
    wanted = {bytes.fromhex(mark)[:_MARK_BYTES] for mark in marks}
    overlaps = []
    for sighting in records.sightings:
        packed = store.journal.ledger.get(sighting.fingerprints)
        starts = range(0, len(packed), _MARK_BYTES)
        if shared := wanted.intersection(packed[at : at + _MARK_BYTES] for at in starts):
            overlaps.append((shared, records.models[sighting.model]))
    found: dict[int, Model] = {}
    while overlaps:
        best, model = max(overlaps, key=lambda o: (len(o[0]), o[1].weights is not None, o[1].id))
        found[model.id] = model
        family = {model.id, *ancestors(store, model)}
        explained = best.union(*(shared for shared, other in overlaps if other.id in family))
        overlaps = [(rest, other) for shared, other in overlaps if (rest := shared - explained)]
    behind = {number for model in found.values() for number in ancestors(store, model)}
    return [model for number, model in found.items() if number not in behind]


def ancestors(store: Store, model: Model) -> set[int]:
    numbers = set(model.parents)
    for parent in store.lineage.parents(model):
        numbers |= ancestors(store, parent)
    return numbers
