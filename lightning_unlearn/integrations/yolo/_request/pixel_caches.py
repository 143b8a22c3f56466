"""The ``.npy`` files that hold an erased picture, whatever they are called."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

# Ultralytics decodes with OpenCV, which may round otherwise than Pillow.
_ROUNDING = 4


def caches_of(images: Iterable[bytes], directories: Iterable[Path]) -> Iterator[Path]:
    """The images are decoded only if one of the directories has a cache at all."""
    caches = [path for directory in directories for path in directory.glob("*.npy")]
    pictures = [pixels for image in images for pixels in _as_cached(image)] if caches else []
    for path in caches if pictures else ():
        try:
            cached = np.atleast_3d(np.load(path, mmap_mode="r", allow_pickle=False))
        except (OSError, ValueError, EOFError):
            continue
        if cached.dtype == np.uint8 and any(_is_same(cached, pixels) for pixels in pictures):
            yield path


def _as_cached(content: bytes) -> list[np.ndarray]:
    """In blue, green and red, and for a dataset of one channel."""
    try:
        with Image.open(io.BytesIO(content)) as image:
            upright = ImageOps.exif_transpose(image)
            colour, grey = (np.asarray(upright.convert(mode)) for mode in ("RGB", "L"))
    except Exception:  # Pillow's decoders raise many kinds.
        return []
    return [colour[..., ::-1], grey[..., None]]


def _is_same(cached: np.ndarray, pixels: np.ndarray) -> bool:
    # One row settles nearly every file, without reading the rest of it.
    return cached.shape == pixels.shape and all(
        np.abs(cached[rows].astype(np.int16) - pixels[rows]).max() <= _ROUNDING
        for rows in (len(pixels) // 2, slice(None))
    )
