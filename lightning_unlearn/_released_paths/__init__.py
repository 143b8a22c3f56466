"""Keeps the import paths of earlier releases working, for programs and for pickles.

``moved.json`` lists each module that is gone, with the modules that now hold its names, and the
names that have changed.
"""

import json
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module, resources
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PREFIX = "lightning_unlearn."


def keep_released_paths() -> None:
    # Last in line, so that it is asked only for modules that do not exist.
    sys.meta_path.append(_MovedModules())


@cache
def _moved() -> dict[str, Any]:
    return json.loads(resources.files(__name__).joinpath("moved.json").read_text())


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.startswith(_PREFIX) and fullname.removeprefix(_PREFIX) in _moved()["modules"]:
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_moved_name, module.__name__)


def _moved_name(module: str, name: str) -> Any:
    old, moved = module.removeprefix(_PREFIX), _moved()
    new = moved["names"].get(f"{old}.{name}", name)
    for home in () if name.startswith("__") else moved["modules"][old]:
        if new in (names := vars(import_module(_PREFIX + home))):
            return names[new]
    if f"{old}.{name}" in moved["modules"]:
        return import_module(f"{module}.{name}")
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
