"""The Ed25519 keys that sign receipts."""

import os
import re
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import locked, write_atomically
from lightning_unlearn.store.remote.urls import url_of
from lightning_unlearn.store.text import decode

KEY_VARIABLE = "LIGHTNING_UNLEARN_SIGNING_KEY"
PASSPHRASE_VARIABLE = "LIGHTNING_UNLEARN_SIGNING_PASSPHRASE"
PRIVATE_KEY_FILE = "signing-key.pem"
PUBLIC_KEY_FILE = "signing-key.pub"

PublicKeySource = str | os.PathLike[str] | Ed25519PublicKey
_HEX_KEY = re.compile(r"(ed25519:)?([0-9a-f]{64})", re.I)
_LARGEST_KEY_FILE = 65_536


def signing_key(store_folder: Path) -> Ed25519PrivateKey:
    """The user's key if the environment names one, else the store's, made on first use."""
    if supplied := os.environ.get(KEY_VARIABLE):
        if "-----BEGIN" in supplied:
            raise UnlearnError(f"{KEY_VARIABLE} holds a key. Set it to the path of the key's file.")
        return _read_private_key(Path(supplied).expanduser(), f"Check {KEY_VARIABLE}.")
    if url := url_of(store_folder):
        raise UnlearnError(
            f"The store at {url} has no signing key, because that is never put in a bucket. Set "
            f"{KEY_VARIABLE} to the path of yours, or make one with: openssl genpkey -algorithm "
            "ed25519 -out signing-key.pem"
        )
    path = store_folder / PRIVATE_KEY_FILE
    if not path.exists():
        _create_key_pair(store_folder)
    return _read_private_key(path, f"Restore it from a backup, or set {KEY_VARIABLE}.")


def signer_of(key: Ed25519PublicKey) -> str:
    """How a receipt names its signer: the public key itself."""
    return f"ed25519:{key.public_bytes_raw().hex()}"


def read_public_key(source: PublicKeySource) -> Ed25519PublicKey:
    """A key from its text or its file: PEM, OpenSSH, or ``ed25519:`` and 64 hex digits.

    Args:
        source: The key, its text, or the path of its file.

    Returns:
        The public key.

    Raises:
        UnlearnError: If it cannot be read, is a private key, or is not an Ed25519 key.
    """
    if isinstance(source, Ed25519PublicKey):
        return source
    text = name = os.fspath(source).strip()
    if _HEX_KEY.fullmatch(text) or text.startswith(("-----BEGIN", "ssh-")):
        name = "The public key"
    else:
        text = _read_text(Path(text), "Give the signer's public key, or the path of its file.")
    if hexadecimal := _HEX_KEY.fullmatch(text):
        return Ed25519PublicKey.from_public_bytes(bytes.fromhex(hexadecimal[2]))
    if "PRIVATE KEY" in text:
        raise UnlearnError(f"{name} is a private key. Keep it secret, and give its public half.")
    key: object
    try:
        if text.startswith("ssh-"):
            key = serialization.load_ssh_public_key(text.encode())
        else:
            key = serialization.load_pem_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PublicKey):
        raise UnlearnError(
            f"{name} is not an Ed25519 public key. Give one as PEM, in OpenSSH's format, or as "
            "'ed25519:' and 64 hex digits."
        )
    return key


def _read_text(path: Path, mend: str) -> str:
    try:
        with path.open("rb") as file:
            text, _ = decode(file.read(_LARGEST_KEY_FILE))
    except OSError as error:
        raise UnlearnError(f"Cannot read the key {path}: {error.strerror}. {mend}") from error
    except UnlearnError as error:
        raise UnlearnError(f"The key {path} is not text, as a PEM file is. {mend}") from error
    return "\n".join(line.strip() for line in text.splitlines() if line.strip())


def _read_private_key(path: Path, mend: str) -> Ed25519PrivateKey:
    text = _read_text(path, mend) + "\n"
    passphrase = os.environ.get(PASSPHRASE_VARIABLE, "").encode() or None
    key: object
    try:
        if "OPENSSH PRIVATE KEY" in text:
            key = serialization.load_ssh_private_key(text.encode(), passphrase)
        else:
            passphrase = passphrase if "ENCRYPTED" in text else None
            key = serialization.load_pem_private_key(text.encode(), passphrase)
    except (ValueError, TypeError, UnsupportedAlgorithm) as error:
        raise UnlearnError(
            f"The signing key {path} cannot be opened. It must be a private key as PEM or in "
            f"OpenSSH's format, with any passphrase in {PASSPHRASE_VARIABLE}. {mend}"
        ) from error
    if not isinstance(key, Ed25519PrivateKey):
        raise UnlearnError(
            f"The signing key {path} is not an Ed25519 key. "
            "Make one with: openssl genpkey -algorithm ed25519"
        )
    return key


def _create_key_pair(folder: Path) -> None:
    with locked(folder / "signing-key.lock"):
        if (folder / PRIVATE_KEY_FILE).exists():
            return
        if (folder / PUBLIC_KEY_FILE).exists() and any(folder.glob("receipts/*.json")):
            raise UnlearnError(
                f"The signing key {folder / PRIVATE_KEY_FILE} is gone, and auditors may have "
                f"pinned it. Restore it, or name its new place in {KEY_VARIABLE}. To start a new "
                f"key, move {PUBLIC_KEY_FILE} away."
            )
        key = Ed25519PrivateKey.generate()
        public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        write_atomically(folder / PUBLIC_KEY_FILE, public)
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, serialization.NoEncryption())
        write_atomically(folder / PRIVATE_KEY_FILE, private, mode=0o600)
