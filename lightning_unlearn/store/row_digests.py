"""Keyed digests of rows, kept in a model's files so that they can be deleted with their rows."""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.store.records import Model
from lightning_unlearn.store.store import Store


@dataclass(frozen=True)
class RowDigests:
    """``values[i]`` is the digest of ``samples[i]``, and the samples are sorted."""

    samples: Numbers
    values: NDArray[np.uint64]

    @classmethod
    def of(cls, store: Store, model: Model, *roles: str) -> "RowDigests | None":
        """From the first of ``roles`` that the model has."""
        for role in (role for role in roles if role in model.files):
            arrays = safetensors.numpy.load(store.journal.objects.get(model.files[role]))
            return cls(arrays["samples"].astype(np.int64), arrays["values"])
        return None

    def save(self, store: Store, model: Model, role: str) -> None:
        arrays: dict[str, np.ndarray] = {
            "samples": self.samples.astype(np.uint32),
            "values": self.values,
        }
        store.recording.add_file(model, safetensors.numpy.save(arrays), role)

    def within(self, samples: Numbers) -> "RowDigests":
        return self._chosen(contains(samples, self.samples))

    def without(self, samples: Numbers) -> "RowDigests":
        return self._chosen(~contains(samples, self.samples))

    def joined(self, other: "RowDigests") -> "RowDigests":
        """Both, with these where the two have the same sample."""
        samples, firsts = np.unique(np.concatenate([self.samples, other.samples]), True)
        return RowDigests(samples, np.concatenate([self.values, other.values])[firsts])

    def differing(self, other: "RowDigests") -> Numbers:
        """The samples that both have, with other digests."""
        mine, theirs = self.within(other.samples), other.within(self.samples)
        return mine.samples[mine.values != theirs.values]

    def _chosen(self, mask: NDArray[np.bool_]) -> "RowDigests":
        return RowDigests(self.samples[mask], self.values[mask])
