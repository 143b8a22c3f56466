"""Resized, re-encoded, turned and augmented copies, found by perceptual hash and by name."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from tqdm import tqdm

from lightning_unlearn.integrations.yolo._datasets.appearances import (
    LOOKALIKE_BITS,
    appearances,
    turned_appearances,
)
from lightning_unlearn.integrations.yolo._datasets.names import is_exported, upload_of
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.integrations.yolo._datasets.queries import Found
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog


@dataclass(frozen=True)
class Lookalike:
    """An image that may be a copy of one that was asked for.

    Attributes:
        hash: Its content hash.
        path: Where it was found.
        like: The content hash of the image that it resembles.
        distance: How many of the 64 bits of their perceptual hashes differ.
    """

    hash: str
    path: str
    like: str
    distance: int


def lookalikes(catalog: Catalog, pool: Pool, found: Found, *, keep: bool) -> list[Lookalike]:
    """Each image is decoded once, on the first search. ``keep`` stores what that found."""
    index = _index(catalog, pool, keep)
    named, wanted = found.hashes, _turned(pool, found)
    others = [image for image, bits in index.items() if bits is not None and image not in named]
    table = np.array([index[image] for image in others], np.uint64)
    nearest: dict[str, tuple[int, str]] = {}

    def offer(other: str, distance: int, image: str) -> None:
        nearest[other] = min(nearest.get(other, (distance, image)), (distance, image))

    for image, turns in wanted.items():
        for bits in turns:
            distances = np.bitwise_count(table ^ np.uint64(bits))
            for at in np.flatnonzero(distances <= LOOKALIKE_BITS):
                offer(others[at], int(distances[at]), image)
    for other, image in _roboflow_siblings(pool, found):
        own, turns = index.get(other), wanted.get(image, [])
        apart = ((own ^ bits).bit_count() for bits in turns if own is not None)
        offer(other, min(apart, default=64), image)
    matches = {}
    for part, row in pool.holding(nearest):
        distance, like = nearest[image := part.images[row]]
        place = part.path(part.names[row] or image)
        matches[image] = Lookalike(image, place, like, distance)
    return sorted(matches.values(), key=lambda match: (match.distance, match.path))


def _turned(pool: Pool, found: Found) -> dict[str, list[int]]:
    contents = {image: path.read_bytes() for image, path in found.files.items()}
    contents |= pool.contents(found.hashes - contents.keys())
    return {image: turned_appearances(content) for image, content in contents.items()}


def _roboflow_siblings(pool: Pool, found: Found) -> Iterator[tuple[str, str]]:
    """Those that have an image's upload's name, and were not found to be its copies."""
    named = found.hashes
    uploads = {upload_of(name): image for name, image in found.names(pool)}
    for part in pool.parts.values():
        for name, other in zip(part.names, part.images, strict=True):
            if name and is_exported(name) and other not in named and upload_of(name) in uploads:
                yield other, uploads[upload_of(name)]


def forget_appearances(catalog: Catalog, images: Collection[str]) -> None:
    journal = catalog.store.journal
    with journal.transaction():
        for blob, batch in _batches(catalog):
            if not batch.keys().isdisjoint(images):
                journal.shred(blob)
                _store(
                    catalog, {image: bits for image, bits in batch.items() if image not in images}
                )


def _index(catalog: Catalog, pool: Pool, keep: bool) -> dict[str, int | None]:
    index: dict[str, int | None] = {}
    for _, batch in _batches(catalog):
        index |= batch
    lacking = [part for part in pool.parts.values() if not index.keys() >= set(part.images)]
    new: dict[str, int | None] = {}
    quiet = not (catalog.progress and lacking)
    for part in tqdm(lacking, "Perceptual hashes", unit=" parts", disable=quiet):
        hashes = appearances(pool.images(part, {i for i in part.images if i not in index}))
        index |= hashes
        new |= hashes
    if keep:
        _store(catalog, new)
    return index


def _batches(catalog: Catalog) -> list[tuple[str, dict[str, int | None]]]:
    blobs = [entry["blob"] for entry in catalog.entries("appearances")]
    return [(blob, batch) for blob in blobs if (batch := catalog.store.journal.private(blob))]


def _store(catalog: Catalog, batch: dict[str, int | None]) -> None:
    journal = catalog.store.journal
    if batch:
        with journal.transaction():
            journal.append("yolo.appearances", blob=journal.put_private(batch))
