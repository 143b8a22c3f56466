import pytest

from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.offline import keep_ultralytics_offline

keep_ultralytics_offline()

SLOW_EXTRAS = (
    "engine.trainer.BaseTrainer._clear_memory",
    "nn.tasks.model_info",
    "engine.trainer.plot_results",
    "models.yolo.detect.train.plot_labels",
    "utils.metrics.plot_pr_curve",
    "utils.metrics.plot_mc_curve",
    "utils.metrics.ConfusionMatrix.plot",
)


@pytest.fixture
def project(tmp_path):
    return YOLOProject(tmp_path / "store")


@pytest.fixture(scope="module")
def ultralytics():
    """The real library, less the charts, summaries and collections that dwarf a tiny run."""
    module = pytest.importorskip("ultralytics")
    # Loggers that happen to be installed take seconds to import, also in a test's processes.
    module.settings.update(sync=False, mlflow=False, tensorboard=False)
    with pytest.MonkeyPatch.context() as patch:
        for extra in SLOW_EXTRAS:
            patch.setattr(f"ultralytics.{extra}", lambda *arguments, **keywords: None)
        yield module


@pytest.fixture
def datasets_folder(ultralytics, tmp_path, monkeypatch):
    """Where Ultralytics unpacks and converts datasets."""
    from ultralytics import utils
    from ultralytics.data import converter
    from ultralytics.data import utils as data_utils

    for module in (utils, converter, data_utils):
        monkeypatch.setattr(module, "DATASETS_DIR", tmp_path / "converted")
    return tmp_path / "converted"
