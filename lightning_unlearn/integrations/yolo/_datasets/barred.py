"""Which images the requests have barred. The store knows them only by tokens."""

from collections.abc import Sequence

import numpy as np

from lightning_unlearn.integrations.yolo._datasets.parts import Pool
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.ids import Tokens
from lightning_unlearn.store.numbers import contains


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


def barred_among(store: Store, images: Sequence[str]) -> set[str]:
    """Those of these hashes that any request bars."""
    return {images[at] for at in among(store, images, barred_tokens(store, store.erasures.all()))}
