"""What identifies an image: the hash of its content."""

import hashlib
import io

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

_JPEG, _JPEG_SCAN, _JPEG_END = b"\xff\xd8\xff", b"\xff\xda", b"\xff\xd9"
_PNG, _PNG_END = b"\x89PNG\r\n\x1a\n", b"IEND\xaeB`\x82"
_SIGNATURES = (_JPEG, _PNG, b"BM", b"II", b"MM", b"RIFF", b"\0\0\0\x0cjP", b"\xff\x4f\xff\x51")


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
