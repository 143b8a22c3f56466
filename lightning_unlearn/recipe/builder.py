"""Calling a recipe, and checking what it returns."""

import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn._data.spot_check import spot_marks
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.recipe_inputs import RecipeInputs
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._runtime.file_guard import FileGuard
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._runtime.randomness import global_state, restore_global_state, seed_globals
from lightning_unlearn._weights.hashes import digest_of, digests_of
from lightning_unlearn._weights.stored import published_state, state_of
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.recipe.handles import handle_of
from lightning_unlearn.recipe.opened_files import opened_files
from lightning_unlearn.recipe.row_choice import RowChoice
from lightning_unlearn.recipe.run import Run, Setup
from lightning_unlearn.store import Store

# Generators that a recipe leaves unseeded start from this, so that each build finds them alike.
_AMBIENT_SEED = 0x5EED_1E55
_SEED = "Begin it with lightning.seed_everything(0), and seed every other generator that it uses."


@dataclass
class Builder:
    """Builds set-ups for the model ``name`` in ``store``.

    Attributes:
        parent: The fit that the module takes its starting weights from, in a chain.
    """

    function: Callable[[Run], Setup]
    store: Path
    name: str
    parent: str | None = None

    @property
    def title(self) -> str:
        return f"The recipe {getattr(self.function, '__name__', self.function)!r}"

    def build(self, choice: RowChoice, *, ambient_seed: int = _AMBIENT_SEED) -> Setup:
        inputs = RecipeInputs(self.title)
        seed_globals(ambient_seed)
        state = global_state()
        restore_global_state(state | {"environment": dict.fromkeys(state["environment"])})
        with opened_files() as inputs.files, inputs.explained():
            setup = self.function(Run(self.store, choice, inputs))
        self._require_set_up(setup)
        if torch.initial_seed() == ambient_seed:
            raise UnlearnError(f"{self.title} sets no seed, so no two builds are alike. {_SEED}")
        handle_of(setup).tracker.recipe = inputs
        if self.parent is not None:
            self._start_from(self.parent, setup)
        return setup

    def _start_from(self, parent: str, setup: Setup) -> None:
        handle = handle_of(setup)
        if handle.tracker.sharding:
            raise UnlearnError(
                f"{self.title} trains in shards, which cannot start from an earlier fit: each "
                "would inherit all of its rows. Leave warm_start out."
            )
        store = Store(self.store)
        handle.start_from(published_state(store, store.lineage.require(parent)))

    def build_twice(self, choice: RowChoice) -> Setup:
        """A trial build first shows what is wrong with a recipe, before a store is touched."""
        with tempfile.TemporaryDirectory() as folder:
            scratch = Store(folder, create=True)
            with keeping_files():
                trial = self.build(choice, ambient_seed=_AMBIENT_SEED + 1)
                before = _marks(trial, scratch)
                job = handle_of(trial).job(scratch)
                require_used(job)
            del trial, job
            setup = self.build(choice)
            if differing := [
                k for k, mark in _marks(setup, scratch).items() if before.get(k) != mark
            ]:
                raise UnlearnError(
                    f"{self.title} is not repeatable: two builds differ in "
                    f"{some(differing)}. {_SEED}"
                )
        inputs_of(setup).is_repeatable = True
        return setup

    def _require_set_up(self, setup: Any) -> None:
        if not isinstance(setup, Setup):
            raise UnlearnError(
                f"{self.title} returned a {type(setup).__name__}. Return Setup(trainer, model, "
                "train_dataloaders=...), without calling fit."
            )
        handle = handle_of(setup)
        handle.check(self.title)
        tracker = handle.tracker
        if (path := handle.store) != self.store:
            raise UnlearnError(
                f"{self.title} names another store, {path}. Give the callback run.store."
            )
        if tracker.name != self.name.partition("@")[0]:
            raise UnlearnError(
                f"{self.title} names its model {tracker.name!r}, and was asked for {self.name!r}. "
                "Give the callback and the Recipe the same name=."
            )
        if tracker.module is not None:
            raise UnlearnError(
                f"{self.title} returned a Trainer that has been used. Build the Trainer, the "
                "module and the data inside the function, and do not call fit there."
            )
        tracker.name = self.name


def imported(name: str) -> Any:
    """What ``module:function`` names, from the working directory."""
    module, _, attribute = name.partition(":")
    if not (module and attribute) or module.endswith(".py") or os.sep in module:
        raise UnlearnError(
            f"{name!r} does not name a recipe. Write module:function, as in train:churn for the "
            "function churn in train.py."
        )
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return attrgetter(attribute)(import_module(module))
    except (Exception, SystemExit) as error:
        raise UnlearnError(
            f"The recipe {name!r} cannot be imported from {os.getcwd()}: {error!r}. Check the "
            "name and the working directory, and keep the script's own work under "
            "if __name__ == '__main__'."
        ) from error


def keeping_files() -> AbstractContextManager[None]:
    """For a build that is only a check: files that it overwrites are put back."""
    return FileGuard(do_nothing).active()


def inputs_of(setup: Setup) -> RecipeInputs:
    inputs = handle_of(setup).tracker.recipe
    assert inputs is not None
    return inputs


def require_used(job: Job) -> None:
    inputs = job.tracker.recipe
    assert inputs is not None
    with inputs.explained():
        fit_data = job.fit_data
    inputs.require_used(fit_data, job.erased)


def _marks(setup: Setup, scratch: Store) -> dict[str, str]:
    """Of all that can be seen without running a hook."""
    handle = handle_of(setup)
    setup = handle.as_lightning()
    marks = digests_of(state_of(setup.model))
    marks["torch's random state"] = digest_of(torch.get_rng_state())
    if not isinstance(setup.train_dataloaders, (type(None), *classes("LightningDataModule"))):
        fit_data = FitData(scratch, handle.tracker.id_columns, setup.train_dataloaders)
        for loader in (loader for loader in fit_data.train if not is_stream(loader)):
            indices = offered_indices(loader)
            rows = fit_data.catalogue.rows.positions(loader.dataset)[indices]
            marks["the training rows"] = digest_of([fit_data.catalogue.ids.fingerprint, rows])
        marks["what the rows hold"] = digest_of(spot_marks(scratch, fit_data.catalogue))
    return marks
