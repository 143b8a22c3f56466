"""Describes the public API. After adding to it, pin that: python -m tests.formats.public_api."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import typer

from lightning_unlearn.cli.app import app

PINNED = Path(__file__).with_name("public_api.json")
MODULES = [
    f"lightning_unlearn{name}"
    for name in (
        *("", ".audit", ".callbacks", ".evaluation", ".evaluation.tofu", ".federated"),
        *(".functional", ".methods", ".mpu", ".sisa", ".planner", ".probes", ".recipe", ".report"),
        *(".integrations.flower", ".integrations.huggingface", ".integrations.yolo"),
        ".integrations.mlflow",
    )
]
WITHOUT_A_LIST = {
    "lightning_unlearn.store": ["Exposure", "Request"],
    "lightning_unlearn.store.id_files": ["IdList", "read_id_file"],
    "lightning_unlearn.evaluation.text": [
        "extraction_strength",
        "min_k",
        "privleak",
        "word_error_rate",
    ],
    "lightning_unlearn.integrations.lightning_cli": ["UnlearnCLI"],
}


def parameters_of(function):
    """Each as ``name``, ``name=default``, or after a ``*`` if it can only be given by name."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        marks = {parameter.KEYWORD_ONLY: "*", parameter.VAR_POSITIONAL: "..."}
        mark = "**" if parameter.kind is parameter.VAR_KEYWORD else marks.get(parameter.kind, "")
        simple = isinstance(parameter.default, str | int | float | tuple | None)
        default = f"={parameter.default!r}" if simple else "=?"
        described.append(
            mark + parameter.name + default * (parameter.default is not parameter.empty)
        )
    return " ".join(text.replace(" ", "") for text in described)


def members_of(kind):
    """Those that this package defines, without the hooks that it only overrides."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("lightning_unlearn")]
    theirs = {name for base in kind.__mro__ if base not in ours for name in vars(base)}
    for base in reversed(ours):
        for name in [*vars(base).get("__dataclass_fields__", ()), *vars(base)]:
            if not name.startswith("_") and name not in theirs:
                member = getattr(kind, name, None)
                yield name, parameters_of(member) if inspect.isfunction(member) else ""


def commands_of(command, path):
    yield path, " ".join(f"*{flag}=?" for option in command.params for flag in option.opts)
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands_of(inner, f"{path} {name}")


def describe():
    api = dict(commands_of(typer.main.get_command(app), "lightning-unlearn"))
    for module, names in (
        {name: import_module(name).__all__ for name in MODULES} | WITHOUT_A_LIST
    ).items():
        for name in names:
            value, path = getattr(import_module(module), name), f"{module}.{name}"
            is_class = inspect.isclass(value)
            signed = inspect.isfunction(value) or (is_class and not issubclass(value, Exception))
            api[path] = parameters_of(value) if signed else ""
            if is_class:
                api |= {f"{path}.{member}": text for member, text in members_of(value)}
    return api


def breaks(old, new):
    """Whether some call that fits the parameters ``old`` would fail or mean something else."""
    old, new = old.split(), new.split()
    by_place = [text for text in old if text[0] != "*"]
    added = [text for text in new if text not in old]
    return (
        new[: len(by_place)] != by_place
        or not set(old) <= set(new)
        or any("=" not in text and not text.startswith(("**", "...")) for text in added)
    )


def broken(api):
    pinned = json.loads(PINNED.read_text())
    return [name for name, old in pinned.items() if name not in api or breaks(old, api[name])]


def promised(api):
    """Commands and exports, with the members that the docs name or that are pinned already."""
    pages = "\n".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    named, pinned = set(re.findall(r"\w+", code)), json.loads(PINNED.read_text())
    return {
        name: text
        for name, text in api.items()
        for owner, _, member in [name.rpartition(".")]
        if owner not in api or member in named or name in pinned
    }


if __name__ == "__main__":
    current = describe()
    if names := broken(current):
        raise SystemExit(f"This would break programs that use {', '.join(names)}.")
    PINNED.write_text(json.dumps(promised(current), indent=0) + "\n")
