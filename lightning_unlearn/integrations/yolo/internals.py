"""Everything that relies on Ultralytics' or Pillow's private names, or patches them.

``tests/integrations/yolo/test_internals.py`` names what changed when an upgrade breaks one of
these. Importing this module does not import Ultralytics.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from lightning_unlearn.errors import UnlearnError, require

if TYPE_CHECKING:
    from ultralytics.engine.model import Model as UltralyticsModel
    from ultralytics.engine.trainer import BaseTrainer

    UltralyticsDataset = Any
    """Those for detection, for classification and for several sources share no class."""

EventCallbacks = dict[str, list[Callable[..., None]]]
TrainerBuilder = Callable[[dict[str, Any], EventCallbacks], "BaseTrainer"]

_COLOUR = 1
"""OpenCV's flag for reading three channels."""


def pickled_children(state: dict[str, Any]) -> dict[str, Any]:
    """The layers in a module's pickled state, which is how Ultralytics saves a model."""
    return dict(state["_modules"])


def pickled_tensors(state: dict[str, Any]) -> dict[str, Any]:
    """The module's own parameters and buffers in that state."""
    return {**state["_parameters"], **state["_buffers"]}


def trainer_class_of(model: "UltralyticsModel") -> "type[BaseTrainer]":
    return model._smart_load("trainer")


def require_torch_weights(model: "UltralyticsModel") -> None:
    """Raise Ultralytics' own error for a model that was loaded from an export."""
    model._check_is_pytorch_model()


def task_class(task: str, role: Literal["trainer", "model"]) -> type:
    """The table is a property that needs no model, and building one would load weights."""
    return import_module("ultralytics").YOLO.task_map.fget(None)[task][role]


def new_trainer(
    kind: "type[BaseTrainer]", arguments: dict[str, Any], callbacks: EventCallbacks
) -> "BaseTrainer":
    return kind(overrides=arguments, _callbacks=callbacks)


def as_trainer_class(build: TrainerBuilder) -> Callable[..., "BaseTrainer"]:
    """What ``model.train(trainer=...)`` can call as it would call a trainer's class."""
    return lambda overrides, _callbacks: build(overrides, _callbacks)


@contextmanager
def without_downloads(role: Literal["trainer", "validator"]) -> Iterator[None]:
    """Keep Ultralytics from running the ``download:`` of a partial dataset."""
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


def image_paths(dataset: "UltralyticsDataset") -> list[str]:
    """The images that a dataset really serves."""
    if hasattr(dataset, "datasets"):
        return [path for part in dataset.datasets for path in image_paths(part)]
    return getattr(dataset, "im_files", None) or [sample[0] for sample in dataset.samples]


def pixel_caches(dataset: "UltralyticsDataset") -> list[tuple[str, Path]]:
    """Each image with the ``.npy`` file that is read in its place, if that file exists."""
    if hasattr(dataset, "npy_files"):
        return list(zip(dataset.im_files, dataset.npy_files, strict=False))
    if getattr(dataset, "cache_disk", False):
        return [(sample[0], sample[2]) for sample in dataset.samples]
    return []


def opencv_flag(dataset: "UltralyticsDataset") -> int:
    """How a dataset decodes its images."""
    return getattr(dataset, "cv2_flag", _COLOUR)


class GreyJPEGs:
    """Pillow's decoder as ``draft`` sets it up, writing straight into one reused array."""

    def __init__(self) -> None:
        self._pixels = np.empty((0, 0), np.uint8)

    def decode(self, content: bytes, size: tuple[int, int], shrink: int) -> np.ndarray:
        """``size`` must be that in the file's header. The next call overwrites the result."""
        width, height = -(-size[0] // shrink), -(-size[1] // shrink)
        if self._pixels.shape != (height, width):
            self._pixels = np.zeros((height, width), np.uint8)
            self._canvas = Image.frombuffer("L", (width, height), self._pixels, "raw", "L", 0, 1)
            # Otherwise Pillow may write to a copy.
            self._canvas.readonly = 0
        self._canvas.frombytes(content, "jpeg", ("L", "", shrink, 0))
        return self._pixels


def keypoint_shape(records: list[dict[str, Any]]) -> list[int]:
    """The ``kpt_shape`` that Ultralytics infers from the image lines of an NDJSON file."""
    purpose = "A pose dataset without 'kpt_shape'"
    converter = require("ultralytics.data.converter", extra="yolo", purpose=purpose)
    return converter._infer_ndjson_kpt_shape(records)
