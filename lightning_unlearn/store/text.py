"""The text in a file that a person saved."""

import codecs
import re

from lightning_unlearn.errors import UnlearnError

_ENCODINGS = [
    *("ascii", "utf-8", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be"),
    *("utf-32", "utf-32-le", "utf-32-be"),
]
_NOT_TEXT = "it is not text, holds a NUL byte or is cut short. Save it as CSV (UTF-8) or xlsx."
_CODE_FENCE = re.compile(r"\s*```\w*(\s.*\n)```\s*", re.S)


def decode(data: bytes) -> tuple[str, bool]:
    """Turn a file's bytes into text.

    Args:
        data: UTF-8, UTF-16, UTF-32 or Windows-1252.

    Returns:
        The text, and whether it was not Unicode, so that its letters outside ASCII are a guess.

    Raises:
        UnlearnError: If the bytes are not text.
    """
    # It loads slowly, and most commands read no such file.
    import chardet

    # The mark proves nothing: older programs append their own encoding to a marked file.
    data = data.removeprefix(codecs.BOM_UTF8)
    found = chardet.detect(
        data.rstrip(b"\x1a"), include_encodings=_ENCODINGS, max_bytes=len(data) + 1
    )
    encoding = found["encoding"] or "utf-8"
    guessed = encoding == "Windows-1252"
    try:
        text = data.decode(encoding, "replace" if guessed else "strict")
    except UnicodeDecodeError as error:
        raise UnlearnError(_NOT_TEXT) from error
    if "\0" in text:
        raise UnlearnError(_NOT_TEXT)
    # Old Windows programs end a file with Ctrl-Z, and chat programs put a fence around it.
    text = text.removesuffix("\x1a")
    fenced = _CODE_FENCE.fullmatch(text)
    return fenced[1] if fenced else text, guessed
