"""The screen that finds erased images in a dataset, and records whose each image is."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.ids import Tokens, canonical_id, canonical_ids
from lightning_unlearn.store.numbers import contains

Subjects = Mapping[Any, Any] | Callable[[Path], Any]
"""The subject or subjects of an image: by its file name or path, or as a function of its path."""

# Owns the images that subjects= gave to no one, which sets them apart from those never asked about.
_NOBODY = "\x1fnobody"


def barred_tokens(store: Store, erased: Erased) -> Tokens:
    """The tokens of the barred images, whether they were named or belong to a subject."""
    return np.union1d(erased.sample_tokens, store.registry.tokens_at("sample", erased.barred))


def among(store: Store, images: Sequence[str], tokens: Tokens) -> list[int]:
    """The places in ``images`` of those that have one of the sorted ``tokens``."""
    if not len(tokens):
        return []
    return np.flatnonzero(contains(tokens, store.registry.tokens("sample", images))).tolist()


def barred_images(store: Store, pool: Pool, erased: Erased) -> list[str]:
    """The hashes of the pool's images that are among the ``erased``."""
    held = list({image for part in pool.parts.values() for image in part.images})
    return [held[at] for at in among(store, held, barred_tokens(store, erased))]


class Screen:
    """Looks at each image of a dataset on its way in."""

    def __init__(self, store: Store, subjects: Subjects | None = None) -> None:
        if not (subjects is None or isinstance(subjects, Mapping) or callable(subjects)):
            raise UnlearnError(
                f"subjects= is a {type(subjects).__name__}. Give a mapping from file names to "
                "subjects, or a function of an image's path."
            )
        self._store = store
        erased = store.erasures.all()
        self._images, self._owners = barred_tokens(store, erased), erased.subject_tokens
        self._has_subjects = subjects is not None
        self._function = subjects if callable(subjects) else None
        named = subjects.items() if isinstance(subjects, Mapping) else ()
        self._named = {_key(os.fspath(name)): owners for name, owners in named}
        self._unused = set(self._named)
        self._links: set[tuple[str, str]] = set()
        self.erased: dict[str, str] = {}
        """The hash of each erased image that was met, by path."""

    def barred(self, directory: str, names: Sequence[str], images: Sequence[str]) -> set[int]:
        rows = set(among(self._store, images, self._images))
        if self._has_subjects:
            links = [
                (row, owner)
                for row, name in enumerate(names)
                for owner in self._subjects(directory, name) or [_NOBODY]
            ]
            self._links.update((owner, images[row]) for row, owner in links)
            tokens = self._store.registry.tokens("subject", (owner for _, owner in links))
            rows.update(links[place][0] for place in np.flatnonzero(contains(self._owners, tokens)))
        self.erased |= {os.path.join(directory, names[row]): images[row] for row in rows}
        return rows

    def refuse_erased(self, data: object) -> None:
        if self.erased:
            raise UnlearnError(
                f"{str(data)!r} holds {counted(len(self.erased), 'erased image')}: "
                f"{some(sorted(self.erased))}. Train on the version that the request made, or on "
                "project.version(data, drop_erased=True).data_yaml."
            )

    def record_subjects(self) -> None:
        if self._unused:
            warn(f"subjects= names images that the dataset lacks: {some(sorted(self._unused))}.")
        if self._links:
            owners, images = zip(*self._links, strict=True)
            registry = self._store.registry
            registry.link(registry.register("subject", owners), registry.register("sample", images))

    def _subjects(self, directory: str, name: str) -> list[str]:
        if self._function:
            return canonical_ids(self._function(Path(directory, name)), "subjects")
        keys = [key for key in (_key(name), _key(f"{directory}/{name}")) if key in self._named]
        self._unused.difference_update(keys)
        return [owner for key in keys for owner in canonical_ids(self._named[key], "subjects")]


def _key(name: str) -> str:
    is_path = os.path.basename(name) != name
    return canonical_id(os.path.realpath(name) if is_path else name, "subjects")
