"""A 64-bit perceptual hash: the signs of a picture's lowest frequencies about their median."""

import io
import struct
from collections.abc import Iterable
from functools import lru_cache

import numpy as np
from PIL import Image

from lightning_unlearn.integrations.yolo import internals

LOOKALIKE_BITS = 10
"""Appearances that differ in at most this many of their 64 bits are shown as possible copies."""

_SIDE = 32
_COSINES = np.cos(np.pi * np.outer(np.arange(8), np.arange(_SIDE) + 0.5) / _SIDE)
_MIRRORED = (-1.0) ** np.arange(8)
_SHRINKS = (1, 1, 2, 2, 4, 4, 4, 4, 8)
_JPEG_SEGMENT, _JPEG_FRAME = struct.Struct(">HH"), struct.Struct(">BHHB")
_FRAME_MARKERS = frozenset((0xFFC0, 0xFFC1, 0xFFC2))
_HEADER_MARKERS = frozenset((0xFFC4, 0xFFDB, 0xFFDD, 0xFFFE, *range(0xFFE0, 0xFFF0)))


def appearances(files: Iterable[tuple[str, bytes]]) -> dict[str, int | None]:
    """The hash of each named file, or None for one that Pillow cannot decode."""
    jpegs = internals.GreyJPEGs()
    spectra = {name: _frequencies(content, jpegs) for name, content in files}
    decoded = {name: spectrum for name, spectrum in spectra.items() if spectrum is not None}
    hashes = dict(zip(decoded, _hashes(list(decoded.values())), strict=True))
    return {name: hashes.get(name) for name in spectra}


def turned_appearances(content: bytes) -> list[int]:
    """The hashes of a picture in each of its eight quarter turns and mirrorings.

    A search tries them all, so the orientation in a file's EXIF data can be ignored.
    """
    spectrum, signs = _frequencies(content, internals.GreyJPEGs()), (np.ones(8), _MIRRORED)
    sides = () if spectrum is None else (spectrum, spectrum.T)
    return _hashes([side * np.outer(a, b) for side in sides for a in signs for b in signs])


def _frequencies(content: bytes, jpegs: internals.GreyJPEGs) -> np.ndarray | None:
    try:
        grey = _grey(content, jpegs)
    except Exception:  # Pillow's decoders raise many kinds.
        return None
    height, width = grey.shape
    return _projection(height) @ grey.astype(np.float32) @ _projection(width).T


def _grey(content: bytes, jpegs: internals.GreyJPEGs) -> np.ndarray:
    """A JPEG is decoded at the smallest scale that leaves 64 pixels a side."""
    if size := _plain_jpeg_size(content):
        return jpegs.decode(content, size, _SHRINKS[min(min(size) // 64, 8)])
    with Image.open(io.BytesIO(content)) as image:
        image.draft("L", (64, 64))
        return np.asarray(image.convert("F"))


def _plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Pillow takes three times as long to read a small JPEG's header as to decode it."""
    at = 2
    while content.startswith(b"\xff\xd8") and at + 10 <= len(content):
        marker, length = _JPEG_SEGMENT.unpack_from(content, at)
        if marker in _FRAME_MARKERS:
            depth, height, width, channels = _JPEG_FRAME.unpack_from(content, at + 4)
            return (width, height) if depth == 8 and channels in (1, 3) and height else None
        if marker not in _HEADER_MARKERS or length < 2:
            break
        at += 2 + length
    return None


@lru_cache(maxsize=256)
def _projection(length: int) -> np.ndarray:
    """Takes so many pixels to 32, as bilinear resizing does, and those to 8 frequencies."""
    step = length / _SIDE
    offsets = np.subtract.outer((np.arange(_SIDE) + 0.5) * step, np.arange(length) + 0.5)
    weights = np.maximum(1 - np.abs(offsets) / max(step, 1), 0)
    return (_COSINES @ (weights / weights.sum(axis=1, keepdims=True))).astype(np.float32)


def _hashes(spectra: list[np.ndarray]) -> list[int]:
    frequencies = np.reshape(spectra, (-1, 64))
    median = np.sort(frequencies)[:, 31:33].mean(axis=1, keepdims=True)
    # Symmetric pictures have many frequencies near zero, whose sign is only noise.
    margin = 0.02 * np.abs(frequencies[:, 1:]).mean(axis=1, keepdims=True)
    return list(np.packbits(frequencies > median + margin).view(">u8").tolist())
