"""The two calls that the queue makes of a recipe. Under a launcher, every rank makes them."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import wraps
from pathlib import Path
from typing import Any

from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.recipe.builder import Builder, keeping_files
from lightning_unlearn.recipe.handles import Handle, handle_of
from lightning_unlearn.recipe.launched import SharedCalls, launched_processes
from lightning_unlearn.recipe.recipe import Recipe
from lightning_unlearn.recipe.row_choice import RowChoice
from lightning_unlearn.recipe.run import Run, Setup
from lightning_unlearn.requests import UnlearnResult

Function = Callable[[Run], Setup]


class RecipeCalls:
    """``functions`` must be in the same order on every rank."""

    def __init__(self, store: Path, functions: list[Function]) -> None:
        self._store, self._functions, self._shared = store, functions, SharedCalls()

    def model_name(self, function: Function) -> str:
        """Build the set-up once, to learn which model its callback names."""
        with self._shared.announced(place=self._functions.index(function)):
            return self._model_name(function)

    def unlearn(self, function: Function, **call: Any) -> UnlearnResult:
        with self._shared.announced(place=self._functions.index(function), **call):
            return self._unlearn(function, **call)

    def follow(self) -> None:
        """Make the calls that the first rank makes, until it closes."""

        def make(place: int, **call: Any) -> None:
            (self._unlearn if call else self._model_name)(self._functions[place], **call)

        self._shared.follow(make)

    def close(self) -> None:
        self._shared.end()

    def _model_name(self, function: Function) -> str:
        @wraps(function)
        def reporting(run: Run) -> Setup:
            setup = function(run)
            if handle := _handle_if_whole(setup):
                raise _NameFound(handle.tracker.name)
            return setup

        try:
            with isolated(), keeping_files(), warnings.catch_warnings(action="ignore"):
                Builder(reporting, self._store, "model").build(RowChoice(self._store))
        except _NameFound as found:
            return str(found)
        raise AssertionError("The builder refuses a set-up that is not whole.")

    def _unlearn(
        self, function: Function, *, label: str, is_current: bool, **options: Any
    ) -> UnlearnResult:
        @wraps(function)
        def build(run: Run) -> Setup:
            # An earlier fit's scaler must not take the place of the one in use.
            with nullcontext() if is_current else keeping_files():
                setup = function(run)
            if handle := _handle_if_whole(setup):
                _require_its_processes(handle)
            return setup

        return Recipe(build, self._store, label).unlearn(receipts=False, **options)


class _NameFound(UnlearnError):
    """Ends a build that was only to show the model's name."""


def _require_its_processes(handle: Handle) -> None:
    launched = launched_processes()
    if launched > 1 and (handle.starts_its_processes or handle.processes != launched):
        raise UnlearnError(
            f"The queue was launched in {launched} processes, and this Trainer does not run in "
            "those. Serve its model from a command that has no launcher."
        )
    if launched == 1 and not handle.starts_its_processes:
        raise UnlearnError(
            "Its strategy starts the whole command again for each rank, and each would serve "
            "the queue. Use strategy='ddp_spawn', or start the command with torchrun."
        )


def _handle_if_whole(setup: Any) -> Handle | None:
    if isinstance(setup, Setup):
        with suppress(UnlearnError):
            (handle := handle_of(setup)).check("")
            return handle
    return None
