"""Keyed digests of rows, kept in a model's files so that they can be deleted with their rows.

Many rows are split over several files, so that a request for a few of them rewrites little. The
first has the plain role and says how many there are, and the others have ``<role>/1`` and so on.
"""

from dataclasses import dataclass

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.store.records import Model
from lightning_unlearn.store.roles import CONTENTS, ROWS
from lightning_unlearn.store.store import Store

_FEWEST_IN_A_PART, _MOST_PARTS = 4096, 64
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class RowDigests:
    """``values[i]`` is the digest of ``samples[i]``, and the samples are sorted."""

    samples: Numbers
    values: NDArray[np.uint64]

    @classmethod
    def of(cls, store: Store, model: Model, *roles: str) -> "RowDigests | None":
        """From the first of ``roles`` that the model has."""
        for role in (role for role in roles if role in model.files):
            first = _read(store, model, role)
            others = _part_roles(role, int(first.get("parts", [1])[0]))[1:]
            parts = [first, *(_read(store, model, other) for other in others)]
            samples, values = (np.concatenate([p[n] for p in parts]) for n in ("samples", "values"))
            return cls(samples.astype(np.int64), values)
        return None

    def save(self, store: Store, model: Model, role: str) -> None:
        count = min(max(len(self.samples) // _FEWEST_IN_A_PART, 1), _MOST_PARTS)
        samples = np.array_split(self.samples.astype(np.uint32), count)
        values = np.array_split(self.values, count)
        with store.journal.transaction():
            if old := [own for own in model.files if own.startswith(f"{role}/")]:
                store.recording.set_files(model, dict.fromkeys(old))
            for number, own in enumerate(_part_roles(role, count)):
                arrays: Arrays = {"samples": samples[number], "values": values[number]}
                arrays |= {"parts": np.array([count])} if count > 1 and not number else {}
                store.recording.add_file(model, safetensors.numpy.save(arrays), own)

    def within(self, samples: Numbers) -> "RowDigests":
        return self._chosen(contains(samples, self.samples))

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


def delete_digests(store: Store, model: Model, samples: Numbers) -> None:
    """Write the files that hold any of the sorted ``samples`` again, without them."""
    for role in [role for role in model.files if role.partition("/")[0] in (ROWS, CONTENTS)]:
        if role.partition("/")[0] not in model.files:
            # Giving up the first part gives up all.
            store.recording.set_files(model, {role: None})
            continue
        arrays = _read(store, model, role)
        kept = ~contains(samples, arrays["samples"].astype(np.int64))
        if not kept.all():
            arrays |= {name: arrays[name][kept] for name in ("samples", "values")}
            store.recording.add_file(model, safetensors.numpy.save(arrays), role)


def _part_roles(role: str, count: int) -> list[str]:
    return [role, *(f"{role}/{number}" for number in range(1, count))]


def _read(store: Store, model: Model, role: str) -> Arrays:
    return safetensors.numpy.load(store.journal.objects.get(model.files[role]))
