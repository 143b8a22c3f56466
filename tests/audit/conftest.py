import pytest

from tests.audit.projects import served


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    return {sisa: served(tmp_path_factory.mktemp("store"), sisa=sisa) for sisa in (True, False)}


@pytest.fixture
def sharded(originals):
    return originals[True].copy()


@pytest.fixture
def plain(originals):
    return originals[False].copy()


@pytest.fixture(params=[True, False], ids=["sisa", "retrain"])
def project(request, originals):
    return originals[request.param].copy()
