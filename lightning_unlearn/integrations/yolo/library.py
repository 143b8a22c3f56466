"""The calls into Ultralytics that need care. Importing this module imports Ultralytics."""

import io
import platform
import tempfile
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from lightning_unlearn.errors import UnlearnError, require

ultralytics = require("ultralytics", extra="yolo", purpose="Training a YOLO model")
tasks = import_module("ultralytics.nn.tasks")
utils = import_module("ultralytics.utils")

OWN_TRAINERS = "ultralytics.models."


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
