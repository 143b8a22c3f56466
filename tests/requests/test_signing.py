import json
import shutil
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PrivateFormat, PublicFormat
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_unlearn import UnlearnError
from lightning_unlearn.store.keys import (
    KEY_VARIABLE,
    PASSPHRASE_VARIABLE,
    read_public_key,
    signer_of,
    signing_key,
)
from lightning_unlearn.store.signatures import is_signed, parse, seal

KEY = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
PLAIN = serialization.NoEncryption()
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def supply(monkeypatch, content):
    Path("mine.pem").write_bytes(content)
    monkeypatch.setenv(KEY_VARIABLE, "mine.pem")


@settings(max_examples=60)
@given(JSON)
def test_any_value_stays_signed_through_reformatting(value):
    document = parse(seal({"value": value}, KEY))
    assert is_signed(parse(json.dumps(document, indent=2)))
    assert not is_signed({**document, "value": [document["value"]]})
    assert not is_signed({**document, "added": None})


def test_the_bytes_are_canonical():
    sealed = seal({"b": 1.0, "a": ["é", 1e-7, float("nan"), 2**60, "\udce9"]}, KEY).decode()
    assert sealed.startswith(r'{"a":["é",1e-7,"nan","1152921504606846976","\\udce9"],"b":1,"check')


@pytest.mark.parametrize("field", ["signer", "signature"])
@pytest.mark.parametrize("value", [None, 7, "", "zz", "00" * 64, ["a"], {}])
def test_a_malformed_signature_is_no_signature(field, value):
    assert not is_signed({**parse(seal({}, KEY)), field: value})


@pytest.mark.parametrize("text", ['{"a": 1, "a": 2}', "[NaN]", "[" * 100_000], ids=range(3))
def test_ambiguous_json_is_refused(text):
    with pytest.raises(ValueError, match=r"twice|not JSON|too deeply"):
        parse(text)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_openssl_makes_a_key_and_checks_a_signature(tmp_path, monkeypatch):
    def openssl(arguments):
        return subprocess.run(["openssl", *arguments.split()], capture_output=True).returncode

    if openssl("genpkey -algorithm ed25519 -out mine.pem"):
        pytest.skip("this openssl has no Ed25519")
    openssl("pkey -in mine.pem -pubout -out mine.pub")
    monkeypatch.setenv(KEY_VARIABLE, "mine.pem")
    document = parse(seal({"samples": 2}, signing_key(tmp_path)))
    assert document["signer"] == signer_of(read_public_key("mine.pub"))
    Path("signature").write_bytes(bytes.fromhex(document.pop("signature")))
    for samples, status in ((2, 0), (3, 1)):
        fields = {**document, "samples": samples}
        Path("message").write_text(json.dumps(fields, sort_keys=True, separators=(",", ":")))
        check = "pkeyutl -verify -pubin -inkey mine.pub -rawin -in message -sigfile signature"
        assert openssl(check) == status


def test_the_store_makes_one_private_key_on_first_use(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        signers = {signer_of(key.public_key()) for key in pool.map(signing_key, [tmp_path] * 4)}
    assert signers == {signer_of(read_public_key(tmp_path / "signing-key.pub"))}
    assert stat.S_IMODE((tmp_path / "signing-key.pem").stat().st_mode) == 0o600


def test_a_lost_key_is_not_replaced_silently(tmp_path):
    signing_key(tmp_path)
    (tmp_path / "receipts").mkdir()
    (tmp_path / "receipts/1.json").write_text("{}")
    (tmp_path / "signing-key.pem").unlink()
    with pytest.raises(UnlearnError, match="is gone"):
        signing_key(tmp_path)


@pytest.mark.parametrize("form", [PrivateFormat.PKCS8, PrivateFormat.OpenSSH])
def test_a_supplied_key_is_used_and_not_copied(tmp_path, monkeypatch, form):
    supply(monkeypatch, KEY.private_bytes(Encoding.PEM, form, PLAIN).replace(b"\n", b"\r\n"))
    assert signing_key(tmp_path).public_key() == KEY.public_key()
    assert [path.name for path in tmp_path.iterdir()] == ["mine.pem"]


def test_a_key_with_a_passphrase(tmp_path, monkeypatch):
    locked = serialization.BestAvailableEncryption(b"sesame")
    supply(monkeypatch, KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, locked))
    with pytest.raises(UnlearnError, match=PASSPHRASE_VARIABLE):
        signing_key(tmp_path)
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "sesame")
    assert signing_key(tmp_path).public_key() == KEY.public_key()


def test_unusable_signing_keys(tmp_path, monkeypatch):
    other = ec.generate_private_key(ec.SECP256R1())
    pem = other.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, PLAIN)
    supply(monkeypatch, pem)
    with pytest.raises(UnlearnError, match="not an Ed25519 key"):
        signing_key(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, "gone.pem")
    with pytest.raises(UnlearnError, match=r"gone\.pem: No such file"):
        signing_key(tmp_path)
    monkeypatch.setenv(KEY_VARIABLE, pem.decode())
    with pytest.raises(UnlearnError, match="path of the key") as refusal:
        signing_key(tmp_path)
    assert "BEGIN" not in str(refusal.value)


def test_public_keys_in_every_form():
    public = KEY.public_key()
    pem = public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()
    ssh = public.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode() + " ann@host"
    for text in (pem, ssh, signer_of(public), public.public_bytes_raw().hex().upper()):
        Path("key.pub").write_bytes(f"{text}\n".replace("\n", "\r\n").encode("utf-16"))
        assert read_public_key(text) == read_public_key("key.pub") == public


def test_unusable_public_keys():
    Path("private.pem").write_bytes(KEY.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, PLAIN))
    Path("empty.pub").touch()
    for source, message in {
        "private.pem": "is a private key",
        "empty.pub": "not an Ed25519 public key",
        "ed25519:abc": "No such file",
    }.items():
        with pytest.raises(UnlearnError, match=message):
            read_public_key(source)
