"""Overriding an attribute of one object for a while."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


def do_nothing(*args: Any, **kwargs: Any) -> None:
    """A stand-in for a hook that must not run."""


@contextmanager
def patched(target: object, /, **attributes: Any) -> Iterator[None]:
    """Shadow attributes on the instance, leaving its class alone."""
    namespace = vars(target)
    before = {name: namespace.get(name, _ABSENT) for name in attributes}
    namespace.update(attributes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is _ABSENT:
                namespace.pop(name, None)
            else:
                namespace[name] = value
