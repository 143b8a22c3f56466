import gc
import os

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

import pytest
from hypothesis import settings

from tests.integrations.yolo.offline import keep_ultralytics_offline
from tests.store.buckets import keep_aws_offline, place, remote, s3_server  # noqa: F401

keep_ultralytics_offline()
keep_aws_offline()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="Also run what CI has no time for.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("exhaustive"):
        pytest.skip("It takes minutes. Pass --exhaustive.")


@pytest.fixture(autouse=True, scope="module")
def _imports_hidden_from_the_collector():
    """transformers collects garbage in every fit, and would search all libraries each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_folder_and_seeds(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)
