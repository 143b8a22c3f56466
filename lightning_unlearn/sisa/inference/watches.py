"""Tests of whether modules are still as they were, quick enough to run at every call."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import torch
from torch import nn

from lightning_unlearn._runtime.internals import MODULE_BOOKKEEPING, call_hooks, layer_tables

Watch = Callable[[], bool]
_mode = itemgetter("training")


def watch_structure(root: nn.Module) -> Watch:
    """Its layers, modes and hooks, and the attributes of all but torch's own layers."""
    modules = [each for each in root.modules() if not isinstance(each, torch.jit.ScriptModule)]
    tables = [table for module in modules for table in layer_tables(module) if table]
    tables += [vars(each) for each in modules if not type(each).__module__.startswith("torch.")]
    hooks = [table for module in modules for table in call_hooks(module)]
    no_hooks = [table for table in hooks if not table]
    tables_as_seen = _watch([*tables, *filter(None, hooks)])
    # A module's own dictionary answers far more quickly than its attributes do.
    owns = [*map(vars, modules)]
    modes = [*map(_mode, owns)]
    return lambda: tables_as_seen() and not any(no_hooks) and [*map(_mode, owns)] == modes


def watch_attributes(modules: Iterable[nn.Module], *, with_contents: bool = False) -> Watch:
    """``with_contents`` also notices what is put into a list or a dict among them."""
    watched: list[Any] = [vars(module) for module in modules]
    if with_contents:
        values = [v for own in watched for k, v in own.items() if k not in MODULE_BOOKKEEPING]
        watched += [value for value in values if type(value) in (list, dict)]
    return _watch(watched)


def _watch(containers: list[Any]) -> Watch:
    seen = [container.copy() for container in containers]

    def is_as_seen() -> bool:
        try:
            return containers == seen
        except (RuntimeError, ValueError):
            # Two arrays were compared, so one has replaced the other.
            return False

    return is_as_seen
