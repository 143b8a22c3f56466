"""Fixtures for stores in a bucket. ``tests/conftest.py`` gives them to every test."""

import atexit
import os
import secrets
import socket
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.store.s3_server import S3

in_a_folder = pytest.mark.parametrize("place", ["folder"], indirect=True)


@cache
def _reserved_port():
    """It is bound and never listens, so it refuses connections and no other program can have it."""
    reserved = socket.socket()
    reserved.bind(("127.0.0.1", 0))
    atexit.register(reserved.close)
    return reserved


def refusing_endpoint():
    return f"http://127.0.0.1:{_reserved_port().getsockname()[1]}"


def keep_aws_offline():
    """No test may reach a real bucket, or use real credentials."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=refusing_endpoint(),
        AWS_ACCESS_KEY_ID="made-up",
        AWS_SECRET_ACCESS_KEY="made-up",
        AWS_EC2_METADATA_DISABLED="true",
    )


@dataclass
class Remote:
    """A bucket of the test's own, and machines that share nothing but it and the signing key."""

    s3: S3
    bucket: str
    folder: Path
    patch: pytest.MonkeyPatch

    @property
    def url(self):
        return f"s3://{self.bucket}/team/störe 1"

    def become(self, machine):
        """Returns the folder of that machine's caches."""
        self.patch.setenv("LIGHTNING_UNLEARN_CACHE", str(self.folder / machine))
        return self.folder / machine

    def contents(self, folder=""):
        """Every version's bytes, by its key within the store."""
        found = {k.split("/", 2)[2]: v for k, v in self.s3.contents(self.bucket).items()}
        return {key: versions for key, versions in found.items() if key.startswith(folder)}

    def everything(self):
        return b"".join(data for versions in self.contents().values() for data in versions)

    def put(self, key, data):
        self.s3.put(self.bucket, f"{self.url.split('/', 3)[3]}/{key}", data)


@pytest.fixture(scope="session")
def s3_server():
    for needed in ("s3fs", "moto", "flask_cors"):
        if not find_spec(needed):
            pytest.skip(f"It needs {needed}.")
    server = S3()
    yield server
    server.stop()


@pytest.fixture
def remote(request, s3_server, tmp_path, monkeypatch):
    """Parametrise it indirectly with "versioned" for a bucket that keeps versions."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    from lightning_unlearn.store.remote import bucket

    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(bucket, "FIRST_PAUSE_SECONDS", 0.001)
    pem = formats.Encoding.PEM, formats.PrivateFormat.PKCS8, formats.NoEncryption()
    (key := tmp_path / "operator.pem").write_bytes(Ed25519PrivateKey.generate().private_bytes(*pem))
    monkeypatch.setenv("LIGHTNING_UNLEARN_SIGNING_KEY", os.fspath(key))
    made = Remote(s3_server, f"bucket-{secrets.token_hex(4)}", tmp_path, monkeypatch)
    s3_server.new_bucket(made.bucket, versioned=getattr(request, "param", "") == "versioned")
    made.become("first")
    yield made
    s3_server.mend()


@pytest.fixture(params=["folder", "s3"])
def place(request):
    """Where to put a store, for the tests that both kinds must pass."""
    return "store" if request.param == "folder" else request.getfixturevalue("remote").url
