"""The calls into Ultralytics that need care. Importing this module imports Ultralytics."""

import io
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_unlearn.errors import UnlearnError, require

ultralytics = require("ultralytics", extra="yolo", purpose="Training a YOLO model")
tasks = import_module("ultralytics.nn.tasks")
utils = import_module("ultralytics.utils")

OWN_TRAINERS = "ultralytics.models."
_COLOUR = 1
"""OpenCV's flag for reading three channels."""


def is_first_process() -> bool:
    return utils.RANK in (-1, 0)


def unwrapped(model: Any) -> Any:
    return utils.torch_utils.unwrap_model(model)


def student_of(model: Any) -> Any:
    model = unwrapped(model)
    return getattr(model, "student_model", model)


def class_name(kind: Any) -> str:
    return f"{kind.__module__}:{getattr(kind, '__qualname__', type(kind).__qualname__)}"


def task_class(task: str, role: str) -> Any:
    """The ``trainer`` or the ``model`` class of a task."""
    return ultralytics.YOLO.task_map.fget(None)[task][role]


def own_trainer(task: str, name: str | None) -> Any:
    """The trainer class of that name if it is one of Ultralytics', or else None."""
    if name is None:
        return task_class(task, "trainer")
    module, _, attribute = name.partition(":")
    if not module.startswith(OWN_TRAINERS) or not attribute.endswith("Trainer"):
        return None
    return getattr(import_module(module), attribute)


@contextmanager
def without_downloads(role: str) -> Iterator[None]:
    """Keep a ``trainer`` or a ``validator`` from running the ``download:`` of a partial dataset."""
    module: Any = import_module(f"ultralytics.engine.{role}")
    check, missing = module.check_det_dataset, []

    def check_only(*arguments: Any, **keywords: Any) -> Any:
        try:
            return check(*arguments, **keywords | {"autodownload": False})
        except FileNotFoundError as error:
            missing.append(error)
            raise

    module.check_det_dataset = check_only
    try:
        yield
    except (RuntimeError, FileNotFoundError) as error:
        if missing:
            mend = "Correct the path, or fetch the data yourself: 'download:' is never run."
            raise UnlearnError(f"{missing[0]}\n{mend}") from error
        raise
    finally:
        module.check_det_dataset = check


def stale_pixel_caches(dataset: Any) -> Iterator[Path]:
    """The ``.npy`` files that Ultralytics would read in place of an image that they are not of.

    It compares modification times, which moving an older file over an image defeats.
    """
    if hasattr(dataset, "npy_files"):
        pairs = list(zip(dataset.im_files, dataset.npy_files, strict=False))
    else:
        pairs = [(s[0], s[2]) for s in dataset.samples] if getattr(dataset, "cache_disk", 0) else []
    for image, cache in pairs:
        if not os.path.exists(cache):
            continue
        status = os.stat(image)
        if status.st_mtime <= os.stat(cache).st_mtime <= status.st_ctime:
            pixels = utils.patches.imread(image, getattr(dataset, "cv2_flag", _COLOUR))
            try:
                cached = np.load(cache)
            except (ValueError, EOFError):  # Ultralytics replaces a damaged one.
                continue
            if cached.shape[2:] == pixels.shape[2:] and not np.array_equal(cached, pixels):
                yield cache


def as_checkpoint(model: Any) -> bytes:
    copy = deepcopy(model).cpu()
    copy.criterion = copy.args = None
    buffer = io.BytesIO()
    torch.save({"model": copy}, buffer)
    return buffer.getvalue()


def load_weights(checkpoint: bytes | Path, name: str) -> Any:
    """The model in a checkpoint, built only from the classes that Ultralytics allows."""
    if isinstance(checkpoint, bytes):
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "weights.pt").write_bytes(checkpoint)
            return load_weights(Path(scratch, "weights.pt"), name)
    try:
        content, _ = tasks.torch_safe_load(str(checkpoint), safe_only=True)
    except (TypeError, RuntimeError, ImportError) as error:
        raise UnlearnError(
            f"{name} cannot be loaded without running code that its file names. If it has "
            "classes of your own, allow them with torch.serialization.add_safe_globals([...])."
        ) from error
    return student_of(content.get("ema") or content["model"]).float().eval()


def environment() -> dict[str, Any]:
    return {
        "ultralytics": ultralytics.__version__,
        "torch": str(torch.__version__),
        "machine": platform.machine(),
        "threads": torch.get_num_threads(),
    }
