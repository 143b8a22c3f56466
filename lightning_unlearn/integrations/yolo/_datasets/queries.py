"""From what a user calls an image to its content hash."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.yolo._datasets.barred import barred_images
from lightning_unlearn.integrations.yolo._datasets.images import CorruptImageError, image_id, sha256
from lightning_unlearn.integrations.yolo._datasets.names import is_exported
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.integrations.yolo._datasets.photographs import Copies, Photographs
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog
from lightning_unlearn.store import Store
from lightning_unlearn.store.ids import distinct_ids

PathLike = str | os.PathLike[str]
Images = PathLike | Iterable[PathLike]

_HASH = re.compile(r"(?:sha256:)?([0-9a-f]{64})", re.IGNORECASE)


@dataclass
class Found:
    named: dict[str, str] = field(default_factory=dict)
    """The hash that each query stands for."""
    files: dict[str, Path] = field(default_factory=dict)
    """A file that the user gave, by its hash."""
    unmatched: list[str] = field(default_factory=list)
    """Names and paths that lead to no image."""
    subjects: list[str] = field(default_factory=list)
    owned: list[str] = field(default_factory=list)
    """The hashes of the subjects' images."""
    copies: Copies = field(default_factory=Copies)
    """The other exported copies of all those photographs."""

    @property
    def ids(self) -> list[str]:
        return list(dict.fromkeys([*self.named.values(), *self.copies.same]))

    @property
    def hashes(self) -> set[str]:
        return {*self.named.values(), *self.owned, *self.copies.same}

    def names(self, pool: Pool) -> list[tuple[str, str]]:
        """Each file name that one of the images has, with its hash."""
        given = [(path.name, image) for image, path in self.files.items()]
        held = ((part.names[row], part.images[row]) for part, row in pool.holding(self.hashes))
        return [*given, *((name, image) for name, image in held if name)]


def find_photographs(
    catalog: Catalog, pool: Pool, images: Images, subjects: Any, unrelated: Collection[str] = ()
) -> Found:
    """The images with all of their copies. ``unrelated`` holds the hashes of some that are none."""
    found = find(catalog, pool, images, subjects, unrelated)
    found.copies = find_copies(catalog.store, pool, found, unrelated)
    return found


def find_copies(store: Store, pool: Pool, found: Found, unrelated: Collection[str]) -> Copies:
    photographs = Photographs(store, pool, found.files)
    copies = photographs.copies_of(found.names(pool), unrelated)
    copies.same |= photographs.settled_copies(found.hashes)
    return copies


def hashes_of(catalog: Catalog, pool: Pool, unrelated: Images) -> set[str]:
    if not (queries := _queries(unrelated)):
        return set()
    found = find(catalog, pool, queries, ())
    if found.unmatched:
        raise UnlearnError(
            f"unrelated= names {some(found.unmatched)}, which no version holds. Give the path of "
            "each file."
        )
    return found.hashes


def find(
    catalog: Catalog, pool: Pool, images: Images, subjects: Any, unrelated: Collection[str] = ()
) -> Found:
    found = Found(subjects=distinct_ids(subjects, "subjects"))
    queries = _queries(images)
    if not queries and not found.subjects:
        raise UnlearnError("No image and no subject was named. Give at least one.")
    originals = {old: new for p in pool.parts.values() for old, (new, _) in p.originals.items()}
    by_name = _paths_by_name(pool, {os.path.basename(query) for query in queries})
    purged: dict[str, list[str]] = {}
    for entry in catalog.entries("purged"):
        for key, hashes in entry["names"].items():
            purged.setdefault(key, []).extend(hashes)
    photographs = Photographs(catalog.store, pool)
    for query in queries:
        recorded = by_name[os.path.basename(query)]
        # A purged image keeps its claim, or a repeated request would erase a later namesake.
        candidates = dict.fromkeys(purged.get(pool.keyed(_key(query)), []), "(purged)")
        candidates |= {image: path for path, image in _matching(query, recorded)}
        if os.path.exists(query):
            if image := _hash_of_file(query, originals, excused=bool(candidates)):
                candidates.setdefault(image, os.path.abspath(query))
                found.files[image] = Path(query)
        elif match := _HASH.fullmatch(query):
            candidates = {originals.get(match[1].lower(), match[1].lower()): query}
        elif os.path.basename(query) == query and not (
            recorded or (candidates and is_exported(query))
        ):
            candidates = _uploads(photographs, query, candidates, unrelated)
        if len(candidates) > 1:
            choices = "".join(f"\n  {image}  {path}" for image, path in candidates.items())
            raise UnlearnError(
                f"{query!r} matches {len(candidates)} different images. Name each one that you "
                f"mean by its full path or its hash:{choices}"
            )
        if candidates:
            [found.named[query]] = candidates
        else:
            found.unmatched.append(query)
    if found.subjects:
        store = catalog.store
        owners = store.registry.tokens("subject", found.subjects)
        theirs = store.erasures.of_tokens(store.registry.tokens("sample", []), owners)
        found.owned = barred_images(store, pool, theirs)
    return found


def _uploads(
    photographs: Photographs, name: str, claims: dict[str, str], unrelated: Collection[str]
) -> dict[str, str]:
    """One image for each photograph that was uploaded under this name, with its path."""
    erased = photographs.erased_exports_of(name)
    firsts = {min(group) for group in erased if group.isdisjoint(claims)} | claims.keys()
    placed = {*unrelated, *claims}.union(*erased)
    for image in photographs.exports_of(name):
        if image not in placed:
            firsts.add(image)
            own = Path(photographs.path(image)).name
            placed |= photographs.copies_of([(own, image)], unrelated).same.keys()
    return {image: photographs.path(image) for image in sorted(firsts)}


def forget_names(catalog: Catalog, found: Found) -> None:
    """Keyed hashes take the names' place, so that a repeated request still finds its images."""
    pool = catalog.pool()
    names: dict[str, set[str]] = {}
    for part, row in pool.holding(found.hashes):
        if name := part.names[row]:
            for text in (name, *(os.path.join(place["images"], name) for place in part.places)):
                names.setdefault(pool.keyed(_key(text)), set()).add(part.images[row])
    if names:
        for query, image in found.named.items():
            if image not in found.files and not _HASH.fullmatch(query):
                names.setdefault(pool.keyed(_key(query)), set()).add(image)
        hashes = {key: sorted(value) for key, value in names.items()}
        catalog.store.journal.append("yolo.purged", names=hashes)
        with pool.locked():
            pool.forget_names(found.hashes)


def _queries(images: Images) -> list[str]:
    several = (
        images if isinstance(images, Iterable) and not isinstance(images, str | bytes) else [images]
    )
    queries = []
    for image in several:
        if not isinstance(image, str | os.PathLike) or not os.fspath(image).strip():
            raise UnlearnError(
                f"{image!r} does not name an image. Give a path, a file name or a content hash."
            )
        queries.append(os.fsdecode(image))
    return list(dict.fromkeys(queries))


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _key(query: str) -> str:
    return _nfc(query if os.path.basename(query) == query else os.path.realpath(query))


def _paths_by_name(pool: Pool, names: set[str]) -> dict[str, set[tuple[str, str]]]:
    """The path and the hash of each recorded image that has one of these names."""
    spellings: dict[str | None, list[str]] = {}
    for name in names:
        for spelling in {name, _nfc(name), unicodedata.normalize("NFD", name)}:
            spellings.setdefault(spelling, []).append(name)
    paths: dict[str, set[tuple[str, str]]] = {name: set() for name in names}
    for part in pool.parts.values():
        if not spellings.keys().isdisjoint(part.names):
            for recorded, image in zip(part.names, part.images, strict=True):
                for name in spellings.get(recorded, ()):
                    paths[name] |= {(os.path.join(p["images"], name), image) for p in part.places}
    return paths


def _matching(query: str, recorded: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """A bare name matches in any folder. So does the tail of a path, unless it leads to a file."""
    folder, name = os.path.split(query)
    whole = _nfc(os.path.join(os.path.realpath(folder), name))
    tail = _nfc(os.sep + os.path.normpath(query))
    anywhere = not folder or not os.path.exists(query)
    return [
        (path, image)
        for path, image in sorted(recorded)
        if _nfc(path) == whole or (anywhere and _nfc(path).endswith(tail))
    ]


def _hash_of_file(query: str, originals: dict[str, str], *, excused: bool) -> str | None:
    try:
        content = Path(query).read_bytes()
        return originals.get(sha256(content)) or image_id(content)
    except (OSError, CorruptImageError) as error:
        if excused:
            return None
        cause = error.strerror if isinstance(error, OSError) else error
        raise UnlearnError(
            f"{query!r} cannot be read as an image: {cause}. Give an image file, or the name or "
            "hash that it had in the dataset."
        ) from error
