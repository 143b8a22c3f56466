"""Options that several commands share, declared once as the fields of a dataclass."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Signature, signature
from typing import Any


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each dataclass parameter as its fields, and give ``command`` the dataclass."""
    own = signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    shown = [
        part.replace(kind=part.KEYWORD_ONLY)
        for name, each in own.items()
        for part in (signature(each.annotation).parameters.values() if name in groups else [each])
    ]

    @wraps(command)
    def grouped(**options: Any) -> None:
        for name, group in groups.items():
            options[name] = group(**{each.name: options.pop(each.name) for each in fields(group)})
        command(**options)

    vars(grouped)["__signature__"] = Signature(shown)
    grouped.__annotations__ = {each.name: each.annotation for each in shown}
    return grouped
