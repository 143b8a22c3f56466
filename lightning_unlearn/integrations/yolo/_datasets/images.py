"""What identifies an image: the hash of its content, and a hash of its appearance."""

import hashlib
import io

import numpy as np
from PIL import Image, ImageOps

SUFFIXES = frozenset(
    (
        "avif",
        "bmp",
        "dng",
        "heic",
        "heif",
        "jp2",
        "jpeg",
        "jpg",
        "mpo",
        "png",
        "tif",
        "tiff",
        "webp",
    )
)
LOOKALIKE_BITS = 10
"""Appearances that differ in at most this many of their 64 bits are shown as possible copies."""

_JPEG, _JPEG_SCAN, _JPEG_END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
_PNG, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_SIGNATURES = (_JPEG, _PNG, b"BM", b"II", b"MM", b"RIFF", b"\0\0\0\x0cjP", b"\xff\x4f\xff\x51")
_COSINES = np.cos(np.pi * np.outer(np.arange(8), np.arange(32) + 0.5) / 32)


class CorruptImageError(ValueError):
    """Bytes that Ultralytics would skip."""


def is_image(name: str) -> bool:
    _, dot, suffix = name.rpartition(".")
    return bool(dot) and suffix.lower() in SUFFIXES


def stem(name: str) -> str:
    return name.rpartition(".")[0]


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def as_trained(content: bytes) -> bytes:
    """The bytes that Ultralytics trains on: it re-encodes a JPEG that has trailing bytes.

    Only files that start or end oddly are decoded, which keeps this near the cost of reading.
    """
    if content.startswith(_JPEG) and content.endswith(_JPEG_END) and _JPEG_SCAN in content:
        return content
    if (content.startswith(_PNG) and content.endswith(_PNG_END)) or content[4:8] == b"ftyp":
        return content
    if not content.startswith(_SIGNATURES):
        raise CorruptImageError("it is not an image" if content else "it is empty")
    try:
        with Image.open(io.BytesIO(content)) as image:
            if image.format != "JPEG":
                image.verify()
                return content
            encoded = io.BytesIO()
            ImageOps.exif_transpose(image).save(encoded, "JPEG", subsampling=0, quality=100)
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise CorruptImageError("it is cut short or damaged") from error
    return encoded.getvalue()


def image_id(content: bytes) -> str:
    """An image's id in the store, the same before and after Ultralytics has re-encoded it."""
    return sha256(as_trained(content))


def appearance(content: bytes) -> int | None:
    """A 64-bit perceptual hash: the signs of the lowest frequencies about their median.

    It is None for a file that Pillow cannot decode.
    """
    thumbnail = _thumbnail(content)
    return None if thumbnail is None else _bits(thumbnail)


def turned_appearances(content: bytes) -> list[int]:
    """The perceptual hashes of an image in each of its eight quarter turns and mirrorings."""
    thumbnail = _thumbnail(content)
    sides = () if thumbnail is None else (thumbnail, thumbnail.T)
    return [_bits(np.rot90(side, turns)) for side in sides for turns in range(4)]


def _thumbnail(content: bytes) -> np.ndarray | None:
    try:
        with Image.open(io.BytesIO(content)) as image:
            image.draft("L", (64, 64))
            ImageOps.exif_transpose(image, in_place=True)
            return np.asarray(image.convert("F").resize((32, 32), Image.Resampling.BILINEAR))
    except Exception:  # Pillow's decoders raise many kinds.
        return None


def _bits(thumbnail: np.ndarray) -> int:
    frequencies = (_COSINES @ thumbnail @ _COSINES.T).ravel()
    ordered = np.sort(frequencies)
    median = (ordered[31] + ordered[32]) / 2
    # Symmetric pictures have many frequencies near zero, whose sign is only noise.
    margin = 0.02 * np.abs(frequencies[1:]).sum() / 63
    return int.from_bytes(np.packbits(frequencies > median + margin).tobytes())
