"""Prints a list for pip: ``lowest`` to install, or ``beyond-core`` to uninstall."""

import sys
import tomllib
from importlib.metadata import distributions, requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def lowest() -> list[str]:
    """The lowest version that the project allows of each library but torch, which is too large."""
    extras = PROJECT["optional-dependencies"]
    pins = {}
    for line in PROJECT["dependencies"] + extras["hf"] + extras["examples"]:
        name, _, versions = line.partition(">=")
        pins[name] = versions.partition(",")[0]
    del pins["torch"]
    # Lightning installs any pytorch-lightning, and new PyArrow needs NumPy 2 without saying so.
    pins |= {"pytorch-lightning": pins["lightning"], "pyarrow": "21"}
    return [f"{name}=={version}" for name, version in pins.items()]


def beyond_core() -> list[str]:
    """What is installed that an install without extras would not bring."""
    needed, waiting = set(), [Requirement(line) for line in PROJECT["dependencies"]]
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        for extra in {"", *wanted.extras}:
            if (name, extra) not in needed:
                needed.add((name, extra))
                own = map(Requirement, requires(name) or ())
                waiting += [r for r in own if not r.marker or r.marker.evaluate({"extra": extra})]
    installed = {canonicalize_name(distribution.name) for distribution in distributions()}
    return sorted(installed - {name for name, _ in needed} - {"pip", PROJECT["name"]})


if __name__ == "__main__":
    print(*{"lowest": lowest, "beyond-core": beyond_core}[sys.argv[1]](), sep="\n")
