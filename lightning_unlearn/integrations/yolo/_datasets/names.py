"""What a file's name says about where its picture came from, and whose it is."""

import os
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._datasets.images import SUFFIXES, is_image, stem
from lightning_unlearn.store.ids import canonical_id, canonical_ids

Subjects = Mapping[Any, Any] | Callable[[Path], Any]
"""The subject or subjects of an image: by its file name or path, or as a function of its path."""

# Roboflow exports a.jpg as a_jpg.rf.<hash>.jpg. Uploaded again, that name may lose its dots.
_EXPORTED = re.compile(r"\.rf\.|[-_]rf[-_][0-9a-f]{32}")
_OLD_SUFFIX = re.compile(rf"([-_.]({'|'.join(sorted(SUFFIXES))}))+$", re.IGNORECASE)
_PUNCTUATION = re.compile(r"[\W_]+")
_PIECES = (
    re.compile(r"(.+?)[-_.](?:mp4|mov|avi|mkv|m4v|webm|wmv|mpe?g|ts)[-_.]\D{0,8}\d+", re.I),
    re.compile(r"(.+?)[-_. ](?:frame|tile|patch|slice|crop)[-_. ]?\d+(?:[-_x]\d+)*", re.I),
    re.compile(r"(.+?)__\d+__\d+___\d+"),  # Ultralytics' split_dota
)
# A tile's corners, as SAHI writes them. A date and a counter must not pass for those.
_CORNERS = re.compile(r"(.+?)" + r"_(0|[1-9]\d*)" * 4)


def is_exported(name: str) -> bool:
    """Whether Roboflow gave it this name."""
    return "rf" in name and bool(_EXPORTED.search(name))


def upload_of(name: str) -> str:
    """What all of an upload's names share. Unrelated uploads may share it too."""
    # Roboflow rewrites spaces and punctuation.
    words = _PUNCTUATION.sub("-", unicodedata.normalize("NFC", _first_stem(name)))
    return words.strip("-").casefold()


def frames_and_tiles(path: str | os.PathLike[str]) -> str | None:
    """A ``subjects=`` function that groups the frames of one video and the tiles of one image.

    It knows ``clip_mp4-0012.jpg``, ``clip_frame_12.jpg``, ``map_tile_3_4.jpg``,
    ``map__1024__0___824.jpg`` and ``map_0_0_512_512.jpg``, also after a Roboflow export.

    Args:
        path: An image's path.

    Returns:
        The name of the video or image that it was cut from, without a suffix, such as ``"clip"``.
        None if its name is not that of a frame or a tile.
    """
    own = _first_stem(os.path.basename(path))
    if match := next(filter(None, (piece.fullmatch(own) for piece in _PIECES)), None):
        return match[1]
    if match := _CORNERS.fullmatch(own):
        left, top, right, bottom = map(int, match.groups()[1:])
        return match[1] if left < right and top < bottom else None
    return None


def _first_stem(name: str) -> str:
    """The stem that the file had before any export."""
    if is_exported(name):
        return _OLD_SUFFIX.sub("", _EXPORTED.split(name, maxsplit=1)[0])
    return stem(name) if is_image(name) else name


class Owners:
    """Answers from a ``subjects=``. An upload's name also stands for its exported copies."""

    def __init__(self, subjects: Subjects) -> None:
        if not (isinstance(subjects, Mapping) or callable(subjects)):
            raise UnlearnError(
                f"subjects= is a {type(subjects).__name__}. Give a mapping from file names to "
                "subjects, or a function of an image's path."
            )
        self._function = subjects if callable(subjects) else None
        named = subjects.items() if isinstance(subjects, Mapping) else ()
        self._named = {_key(os.fspath(name)): owners for name, owners in named}
        self._uploads: dict[str, list[str]] = {}
        for key in self._named:
            if os.path.basename(key) == key and not is_exported(key):
                self._uploads.setdefault(upload_of(key), []).append(key)
        self.unused = set(self._named)
        """The names that no image has had so far."""

    def of(self, directory: str, name: str) -> list[str]:
        if self._function:
            return canonical_ids(self._function(Path(directory, name)), "subjects")
        keys = [key for key in (_key(name), _key(f"{directory}/{name}")) if key in self._named]
        if is_exported(name):
            keys += self._uploads.get(upload_of(name), ())
        self.unused.difference_update(keys)
        return [owner for key in keys for owner in canonical_ids(self._named[key], "subjects")]


def _key(name: str) -> str:
    is_path = os.path.basename(name) != name
    return canonical_id(os.path.realpath(name) if is_path else name, "subjects")
