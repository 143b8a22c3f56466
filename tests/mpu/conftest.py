import random

import pytest

from lightning_unlearn.mpu.secret import Secret


@pytest.fixture(autouse=True)
def _seeded_secrets(request, monkeypatch):
    if "real_secrets" not in request.fixturenames:
        source = random.Random(0)
        monkeypatch.setattr(Secret, "new", lambda: Secret(source.randbytes(32)))


@pytest.fixture
def real_secrets():
    """Leaves the secrets to the operating system."""
