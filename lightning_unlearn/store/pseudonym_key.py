"""The key with which ids are hashed: the store's own, or one that the user keeps."""

import hashlib
import os
import re
from pathlib import Path

from lightning_unlearn.errors import UnlearnError

KEY_NAME = "pseudonym.key"
KEY_VARIABLE = "LIGHTNING_UNLEARN_PSEUDONYM_KEY"
KEY_BYTES = 32
_LARGEST_FILE = 4096
_HEX = re.compile(rb"[0-9a-fA-F]{64}")


def key_check(key: bytes) -> str:
    return hashlib.sha256(b"key check" + key).hexdigest()


def is_supplied() -> bool:
    return bool(os.environ.get(KEY_VARIABLE))


def supplied_key() -> bytes | None:
    """From the file that the environment names: 32 bytes, or 64 hex digits."""
    if not is_supplied():
        return None
    mend = f"Set {KEY_VARIABLE} to the path of a file made with: openssl rand -hex 32"
    try:
        with Path(os.environ[KEY_VARIABLE]).expanduser().open("rb") as file:
            content = file.read(_LARGEST_FILE)
    except OSError as error:
        # The value is not shown, since it may be the key itself.
        cause = f"The pseudonym key's file cannot be read ({error.strerror})"
        raise UnlearnError(f"{cause}. {mend}") from None
    if len(content) == KEY_BYTES:
        return content
    # Editors and shells add byte order marks and line ends, and some write UTF-16.
    digits = content.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n")
    if not _HEX.fullmatch(digits):
        raise UnlearnError(f"The pseudonym key is neither 32 bytes nor 64 hex digits. {mend}")
    return bytes.fromhex(digits.decode())
