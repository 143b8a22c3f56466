"""The calls into Ultralytics' public parts that need care. Importing this imports Ultralytics."""

import io
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset
from ultralytics.cfg import get_cfg
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn.tasks import BaseModel, torch_safe_load
from ultralytics.utils import RANK
from ultralytics.utils.patches import imread
from ultralytics.utils.torch_utils import unwrap_model

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.yolo import internals
from lightning_unlearn.integrations.yolo._runs.recipes import OWN_TRAINERS
from lightning_unlearn.store.files import explain_write_errors

_LOGGERS = {"mlflow": "MLflow", "wb": "W&B", "comet": "Comet", "clearml": "ClearML", "dvc": "DVC"}


def is_first_process() -> bool:
    return RANK in (-1, 0)


def student_of(model: torch.nn.Module) -> BaseModel:
    model = unwrap_model(model)
    return getattr(model, "student_model", model)


def own_trainer(task: str, name: str | None) -> type[BaseTrainer] | None:
    """The trainer class of that name if it is one of Ultralytics'."""
    if name is None:
        return internals.task_class(task, "trainer")
    module, _, attribute = name.partition(":")
    if not module.startswith(OWN_TRAINERS) or not attribute.endswith("Trainer"):
        return None
    return getattr(import_module(module), attribute)


def uploading_loggers(trainer: BaseTrainer) -> list[str]:
    """Those of Ultralytics' own that copy a run's weights and plots when it ends."""
    modules = {getattr(each, "__module__", None) for each in trainer.callbacks["on_train_end"]}
    return [
        name for key, name in _LOGGERS.items() if f"ultralytics.utils.callbacks.{key}" in modules
    ]


def check_arguments(arguments: dict[str, Any], keyword: str) -> None:
    try:
        get_cfg(overrides=dict(arguments))
    except (SyntaxError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UnlearnError(
            f"Ultralytics does not accept {keyword}={arguments!r}: {cause}"
        ) from error


def refuse_stale_caches(*datasets: Dataset) -> None:
    if stale := [str(path) for dataset in datasets for path in _stale_pixel_caches(dataset)]:
        raise UnlearnError(
            f"Ultralytics would read {some(stale)}, which cache other pictures than the images "
            "beside them, so what the model sees could not be traced. Delete those files."
        )


def _stale_pixel_caches(dataset: Dataset) -> Iterator[Path]:
    """The ``.npy`` files that Ultralytics would read in place of an image that they are not of.

    It trusts any that is no older than its image, and copying a folder can make them all so.
    """
    for image, cache in internals.pixel_caches(dataset):
        if not os.path.exists(cache) or os.stat(cache).st_mtime < os.stat(image).st_mtime:
            continue
        pixels = np.atleast_3d(imread(image, internals.opencv_flag(dataset)))
        try:
            cached = np.atleast_3d(np.load(cache))
        except (ValueError, EOFError):  # Ultralytics replaces a damaged one.
            continue
        if cached.shape[2] == pixels.shape[2] and not np.array_equal(cached, pixels):
            yield cache


def as_checkpoint(model: BaseModel) -> bytes:
    copy = deepcopy(model).cpu()
    copy.criterion = copy.args = None
    buffer = io.BytesIO()
    torch.save({"model": copy}, buffer)
    return buffer.getvalue()


@contextmanager
def as_file(checkpoint: bytes, name: str) -> Iterator[Path]:
    """A temporary file, since Ultralytics reads checkpoints only from paths."""
    with explain_write_errors(tempfile.gettempdir()):
        scratch = tempfile.TemporaryDirectory()
    with scratch as folder:
        path = Path(folder, f"{name}.pt")
        with explain_write_errors(path):
            path.write_bytes(checkpoint)
        yield path


def load_weights(path: Path, name: str) -> BaseModel:
    """The model in a checkpoint, built only from the classes that Ultralytics allows."""
    try:
        content, _ = torch_safe_load(str(path), safe_only=True)
    except (TypeError, RuntimeError, ImportError) as error:
        raise UnlearnError(
            f"{name} cannot be loaded without running code that its file names. If it has "
            "classes of your own, allow them with torch.serialization.add_safe_globals([...])."
        ) from error
    return student_of(content.get("ema") or content["model"]).float().eval()
