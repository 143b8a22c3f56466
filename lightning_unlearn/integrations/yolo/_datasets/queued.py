"""Requests from the queue, which name images by file and know nothing of their copies.

The store erases whatever is linked to an erased id, so a name is linked to its image, and an image
to its copies.
"""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.barred import barred_images
from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.integrations.yolo._datasets.photographs import Copies
from lightning_unlearn.integrations.yolo._datasets.queries import Found, find, find_copies
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog
from lightning_unlearn.store import Store
from lightning_unlearn.store.numbers import contains
from lightning_unlearn.store.records import RequestRecord

_UPLOAD = re.compile(r"(.+)_(\w+)\.rf\.")


@dataclass
class Queued:
    """What the waiting requests stand for, beyond what the store has linked to them already."""

    named: dict[str, str] = field(default_factory=dict)
    """The image that each of their file names leads to."""
    unclear: dict[int, str] = field(default_factory=dict)
    """Why a request's name leads to no one image, by the request's number."""
    copies: Copies = field(default_factory=Copies)

    @property
    def links(self) -> list[tuple[str, str]]:
        """The store follows only one link, so a name is linked to its image's copies too."""
        copies = defaultdict(list)
        for copy, first in self.copies.same.items():
            copies[first].append(copy)
        links = [(first, copy) for first, own in copies.items() for copy in own]
        for name, image in self.named.items():
            links += [(name, target) for target in (image, *copies.get(image, ()))]
        return links

    def record(self, store: Store) -> None:
        if not (self.links or self.copies.settled):
            return
        with store.journal.transaction():
            if self.links:
                sources, targets = zip(*self.links, strict=True)
                register = store.registry.register
                store.registry.pack(register("sample", sources), register("sample", targets))
            self.copies.record(store)


def pending_requests(store: Store) -> list[RequestRecord]:
    store.journal.refresh()
    records = (r for r in store.records.requests.values() if r.pending and not r.cancelled)
    return [record for record in records if not store.queue.was_readmitted(record)]


def queued_names(catalog: Catalog, pool: Pool, unrelated: Collection[str] = ()) -> Queued:
    """The store has only the names' tokens, so each known spelling is tried against those."""
    store, queued = catalog.store, Queued()
    registry = store.registry
    tokens, askers = store.erasures.named("sample", pending_requests(store))
    if not len(tokens):
        return queued
    hashes = [image for part in pool.parts.values() for image in part.images]
    is_name = ~contains(np.sort(registry.tokens("sample", hashes)), tokens)
    if not is_name.any():
        return queued
    texts = list(set(_spellings(pool)))
    own = registry.tokens("sample", texts)
    for place in np.flatnonzero(contains(np.sort(tokens[is_name]), own)):
        try:
            queued.named |= find(catalog, pool, texts[place], (), unrelated).named
        except UnlearnError as error:
            queued.unclear |= dict.fromkeys(askers[tokens == own[place]].tolist(), str(error))
    return queued


def queued_photographs(catalog: Catalog, pool: Pool, unrelated: Collection[str]) -> Queued:
    """With the copies of their images. ``unrelated`` holds the hashes of images that are none."""
    store, queued = catalog.store, queued_names(catalog, pool, unrelated)
    if records := pending_requests(store):
        barred = barred_images(store, pool, store.erasures.claims(records).erased)
        found = Found(dict(queued.named), owned=barred)
        queued.copies = find_copies(store, pool, found, unrelated)
    return queued


def _spellings(pool: Pool) -> Iterator[str]:
    """Each image's name, its upload's, every tail of its path, and its hash with a prefix."""
    for part in pool.parts.values():
        folders = (place["images"].split(os.sep) for place in part.places)
        tails = {os.sep.join([*each[n:], ""]) for each in folders for n in range(len(each) + 1)}
        tails |= {os.path.join(os.curdir, tail) for tail in tails}
        yield from (f"sha256:{image}" for image in part.images)
        for name in filter(None, part.names):
            yield from (tail + name for tail in tails)
            if upload := _UPLOAD.match(name):
                yield f"{upload[1]}.{upload[2]}"
