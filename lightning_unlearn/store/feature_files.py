"""The files in which a model keeps features by row, and deleting rows from them.

Each is a safetensors file whose arrays have one entry a row, with the sample numbers in
``samples``. Its role ends with its chunk, so a sample is found without reading the other files.
"""

import numpy as np
import safetensors.numpy

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.store.records import Model
from lightning_unlearn.store.remote.bucket import BucketError
from lightning_unlearn.store.roles import FEATURES
from lightning_unlearn.store.store import Store

CHUNK = 2048
"""Chunk ``k`` holds the samples whose number, divided by this, is ``k``."""


def feature_role(table: str, chunk: int) -> str:
    return f"{FEATURES}/{table}/{chunk}"


def feature_roles(model: Model) -> list[str]:
    return [role for role in model.files if role.startswith(f"{FEATURES}/")]


def chunk_of(role: str) -> int:
    return int(role.rpartition("/")[2])


def delete_features(store: Store, model: Model, samples: Numbers, *, strict: bool) -> None:
    """Write the files that hold any of the sorted ``samples`` again, without them.

    Args:
        strict: Raise for a damaged file. Otherwise it is given up whole.
    """
    chunks = set(np.unique(samples // CHUNK).tolist())
    for role in [role for role in feature_roles(model) if chunk_of(role) in chunks]:
        try:
            columns = safetensors.numpy.load(store.journal.objects.get(model.files[role]))
        except UnlearnError as error:
            if strict or isinstance(error, BucketError):
                raise
            store.recording.set_files(model, {role: None})
            continue
        kept = ~contains(samples, columns["samples"])
        if not kept.any():
            store.recording.set_files(model, {role: None})
        elif not kept.all():
            rest = {name: column[kept] for name, column in columns.items()}
            store.recording.add_file(model, safetensors.numpy.save(rest), role)
