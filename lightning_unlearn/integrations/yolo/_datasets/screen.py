"""The screen that finds erased images in a dataset, and records whose each image is."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.integrations.yolo._datasets.barred import among, barred_tokens
from lightning_unlearn.integrations.yolo._datasets.names import Owners, Subjects, upload_of
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.integrations.yolo._datasets.photographs import Photographs
from lightning_unlearn.store import Store
from lightning_unlearn.store.numbers import contains

# Owns the images that subjects= gave to no one, which sets them apart from those never asked about.
_NOBODY = "\x1fnobody"


class Screen:
    """Looks at each image of a dataset on its way in."""

    def __init__(
        self, store: Store, pool: Pool, subjects: Subjects | None, unrelated: Collection[str]
    ) -> None:
        self._photographs, self._unrelated = Photographs(store, pool), unrelated
        self._subjects = None if subjects is None else Owners(subjects)
        self._store = store
        erased = store.erasures.all()
        self._images, self._owners = barred_tokens(store, erased), erased.subject_tokens
        self._links: set[tuple[str, str]] = set()
        self.erased: dict[str, str] = {}
        """The hash of each erased image that was met, by path."""
        self._doubtful: set[str] = set()
        self._likenesses: dict[tuple[str, str, bool], str] = {}

    def barred(self, directory: str, names: Sequence[str], images: Sequence[str]) -> set[int]:
        rows = set(among(self._store, images, self._images))
        if self._subjects:
            links = [
                (row, owner)
                for row, name in enumerate(names)
                for owner in self._subjects.of(directory, name) or [_NOBODY]
            ]
            self._links.update((owner, images[row]) for row, owner in links)
            tokens = self._store.registry.tokens("subject", (owner for _, owner in links))
            rows.update(links[place][0] for place in np.flatnonzero(contains(self._owners, tokens)))
        rows.update(self._copies(directory, names, images, rows))
        self.erased |= {os.path.join(directory, names[row]): images[row] for row in rows}
        return rows

    def refuse_erased(self, data: object) -> None:
        if self.erased:
            raise UnlearnError(
                f"{str(data)!r} holds {counted(len(self.erased), 'erased image')}: "
                f"{some(sorted(self.erased))}. Train on the version that the request made, or on "
                f"project.version(data, drop_erased=True).data_yaml. {self._doubt()}".rstrip()
            )

    def warn_of_doubt(self) -> None:
        if self._doubtful:
            warn(f"Some images were left out in doubt. {self._doubt()}")

    def _doubt(self) -> str:
        if not self._doubtful:
            return ""
        return (
            f"{some(sorted(self._doubtful))} may be of another upload with an erased one's name: "
            "the pictures cannot settle that. If so, say it with project.version(data, "
            "unrelated=[...]) or --unrelated."
        )

    def _copies(
        self, directory: str, names: Sequence[str], images: Sequence[str], known: set[int]
    ) -> set[int]:
        """The rows that are, or may be, new copies of an erased photograph."""
        photographs = self._photographs

        def likeness(row: int, beside_a_copy: bool = False) -> str:
            if (key := (names[row], images[row], beside_a_copy)) not in self._likenesses:
                read = Path(directory, names[row]).read_bytes
                self._likenesses[key] = photographs.likeness(
                    names[row], images[row], read, beside_a_copy=beside_a_copy
                )
            return self._likenesses[key]

        verdicts = {
            row: likeness(row)
            for row, name in enumerate(names)
            if photographs.may_be_erased(name)
            and not (row in known or images[row] in self._unrelated)
        }
        back = {upload_of(names[row]) for row, verdict in verdicts.items() if verdict == "same"}
        for row in verdicts if back else ():
            if verdicts[row] == "different" and upload_of(names[row]) in back:
                verdicts[row] = likeness(row, beside_a_copy=True)
        doubtful = (row for row, verdict in verdicts.items() if verdict == "doubtful")
        self._doubtful.update(os.path.join(directory, names[row]) for row in doubtful)
        return {row for row, verdict in verdicts.items() if verdict != "different"}

    def record_subjects(self) -> None:
        if self._subjects and (unused := sorted(self._subjects.unused)):
            warn(f"subjects= names images that the dataset lacks: {some(unused)}.")
        if self._links:
            owners, images = zip(*self._links, strict=True)
            registry = self._store.registry
            registry.link(registry.register("subject", owners), registry.register("sample", images))
