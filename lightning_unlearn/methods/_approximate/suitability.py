"""Refusing a method that does not fit the model, with the names of those that do."""

from contextlib import suppress
from dataclasses import replace

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.methods import built_in_methods
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.approximate import GuidedMethod


def require_suitable(method: GuidedMethod, context: Context) -> None:
    try:
        method.check(context)
    except UnlearnError as error:
        if not (names := _suitable(method, context)):
            raise
        raise UnlearnError(
            f"{error} These methods fit this model and data: {some(names, len(names))}."
        ) from error


def _suitable(refused: GuidedMethod, context: Context) -> list[str]:
    names = []
    for other in built_in_methods():
        if isinstance(other, GuidedMethod):
            # A goal that needs adapters belongs to its method; any other is the user's.
            keeps_own = refused.trusts_base or other.trusts_base
            with suppress(UnlearnError):
                (other if keeps_own else replace(other, goal=refused.goal)).check(context)
                names.append(other.name)
    return names
