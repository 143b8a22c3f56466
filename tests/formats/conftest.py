import json
import shutil
from types import SimpleNamespace

import pytest

from tests.formats import release


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes")


@pytest.fixture(scope="session")
def live_folder(tmp_path_factory):
    if not release.is_available():
        pytest.skip(release.MISSING)
    folder = tmp_path_factory.mktemp("release")
    release.record("live", folder)
    return folder


@pytest.fixture
def released(request, monkeypatch, tmp_path):
    """Enters a copy of what the release left of a project, given as ``group/name``."""
    from tests.formats.projects import COMMITTED, LIVE

    group, name = request.param.split("/")
    if group == "committed":
        projects, folder, work = COMMITTED, release.FIXTURES, tmp_path / "work"
    else:
        # Where it was made, since YOLO runs and pickled callbacks hold absolute paths.
        projects, folder = LIVE, request.getfixturevalue("live_folder")
        work = folder / "work"
    monkeypatch.chdir(shutil.copytree(folder / name, work))
    expected = json.loads((folder / f"{name}.json").read_text())
    yield SimpleNamespace(project=projects[name], expected=expected)
    shutil.rmtree(work)
