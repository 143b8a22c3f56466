import secrets

import pytest


@pytest.fixture
def s3_endpoint(s3_server):
    return s3_server.environment["AWS_ENDPOINT_URL"]


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A file system for moto's server, which is also what every ``s3://`` URL then means."""
    import s3fs

    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    yield s3fs.S3FileSystem(use_listings_cache=False)
    s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def bucket(s3):
    name = f"checkpoints-{secrets.token_hex(4)}"
    s3.mkdir(name)
    return name
