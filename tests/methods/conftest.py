import shutil

import pytest

from lightning_unlearn import LineageCallback, load
from tests.methods.cases import Classifier, Later, fit


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    store = tmp_path_factory.mktemp("recorded") / "store"
    fit(LineageCallback(store))
    return store


@pytest.fixture
def later(recorded, tmp_path):
    return Later(shutil.copytree(recorded, tmp_path / "store"))


@pytest.fixture
def trained(recorded):
    """The recorded weights, in a module that knows of no store."""
    module = Classifier()
    module.load_state_dict(load(recorded, Classifier()).state_dict())
    return module
