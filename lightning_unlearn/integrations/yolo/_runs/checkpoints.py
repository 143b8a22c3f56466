"""The content of a ``.pt`` file, read without running the code in it."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo.internals import pickled_children, pickled_tensors

_FLOAT_STORAGES = {"HalfStorage": "<f2", "FloatStorage": "<f4", "DoubleStorage": "<f8"}


@dataclass(frozen=True)
class CheckpointContent:
    arguments: dict[str, Any]
    architecture: dict[str, Any]
    metrics: dict[str, float]
    tensors: dict[str, np.ndarray]
    """The floating-point entries of the model's ``state_dict``."""
    epochs: int
    """How many its run had finished, or 0 if it does not say."""
    ultralytics: str | None


def read_checkpoint(path: Path) -> CheckpointContent:
    """Every class and function that the file names is replaced by an inert stand-in."""
    try:
        with zipfile.ZipFile(path) as archive:
            content = _InertUnpickler(archive).load()
            model = _fields(content.get("ema") or content["model"])
            student = pickled_children(model).get("student_model")
            model = _fields(student) if student else model
            return CheckpointContent(
                arguments=_plain(content.get("train_args") or {}),
                architecture=_plain(model.get("yaml") or {}),
                metrics=_plain(content.get("train_metrics") or {}),
                tensors=_tensors(model, ""),
                epochs=len((content.get("train_results") or {}).get("epoch", ())),
                ultralytics=_plain(content.get("version")),
            )
    except Exception as error:  # A damaged or foreign pickle can fail in any way.
        raise UnlearnError(
            f"{str(path)!r} is not a readable Ultralytics checkpoint ({type(error).__name__}: "
            f"{error}). Give a .pt file that model.train() wrote."
        ) from error


class _Inert:
    """Remembers how the pickle would have built an object."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Subclasses of dict are filled this way."""

    def extend(self, values: Any) -> None:
        """Subclasses of list are filled this way."""


class _InertUnpickler(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        entry = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
        super().__init__(archive.open(entry))
        self._archive, self._folder = archive, entry.removesuffix(".pkl")

    def find_class(self, module: str, name: str) -> type:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("Inert", (_Inert,), {"name": name})

    def persistent_load(self, identity: Any) -> np.ndarray | None:
        _, storage, key, *_ = identity
        if dtype := _FLOAT_STORAGES.get(storage.name):
            return np.frombuffer(self._archive.read(f"{self._folder}/{key}"), dtype)
        return None


def _fields(module: _Inert) -> dict[str, Any]:
    return dict(module.state)


def _tensors(module: dict[str, Any], prefix: str) -> dict[str, np.ndarray]:
    tensors = {}
    for name, value in pickled_tensors(module).items():
        while value is not None and value.name.startswith("_rebuild_parameter"):
            value = value.arguments[0]
        if value is not None and isinstance(value.arguments[0], np.ndarray):
            storage, offset, shape, strides = value.arguments[:4]
            steps = [stride * storage.itemsize for stride in strides]
            # This constructor refuses a view that reaches outside the buffer.
            view = np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, steps)
            tensors[prefix + name] = view
    for name, child in pickled_children(module).items():
        if child is not None:
            tensors |= _tensors(_fields(child), f"{prefix}{name}.")
    return tensors


def _plain(value: Any) -> Any:
    """JSON's kinds of value alone; a path becomes its text."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, _Inert) and value.name.endswith("Path"):
        return str(Path(*value.arguments))
    return value if isinstance(value, str | int | float) else None
