"""Fitting, erasing, verifying and testing from a recipe."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_unlearn._arguments import whole_number
from lightning_unlearn._learners.recipe_inputs import SpentSetUp, UntestedStart
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.audit.checks import Verification
from lightning_unlearn.audit.verification import verify
from lightning_unlearn.errors import UnlearnError, UnlearnWarning, warn
from lightning_unlearn.methods import resolve_method
from lightning_unlearn.recipe.builder import Builder, imported, inputs_of, keeping_files
from lightning_unlearn.recipe.handles import handle_of
from lightning_unlearn.recipe.row_choice import RowChoice
from lightning_unlearn.recipe.run import Run, Setup
from lightning_unlearn.recipe.twin_test import TwinTest, run_twin_test
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.sisa.fit_marks import AVOIDING_RETRAINS
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.reopening import reopened
from lightning_unlearn.store.store import has_store, store_path

_OWN_ARGUMENTS = ("trainer", "model", "train_dataloaders", "val_dataloaders", "datamodule")


class Recipe:
    """A training script as a function, from which requests are served and checked.

    The function takes a ``Run`` and returns a ``Setup``. It seeds, asks ``run.keeps`` which rows it
    may use, and builds everything from those. It is called several times, so it should not train
    the model or change anything outside itself.

    Args:
        function: The function, or its name as ``"module:function"``.
        store: The store, or its folder.
        name: The model's name, which the callback's ``name`` must match.

    Raises:
        UnlearnError: If the function cannot be imported, or is none.
    """

    def __init__(
        self,
        function: Callable[[Run], Setup] | str,
        store: str | os.PathLike[str] | Store = "unlearn",
        name: str = "model",
    ) -> None:
        found = imported(function) if isinstance(function, str) else function
        found = found.function if isinstance(found, Recipe) else found
        if not callable(found):
            raise UnlearnError(
                f"{function!r} is a {type(found).__name__}, not a recipe. Give a function that "
                "takes a Run and returns a Setup."
            )
        self.function: Callable[[Run], Setup] = found
        self.store, self.name = store_path(store), name

    def fit(self, *, warm_start: bool = False) -> Setup:
        """Build the set-up without the erased rows, and fit it.

        After a fit in shards it plans a request, and warns if that would train everything again.

        Args:
            warm_start: Give the module the model's current weights first, if it has any. The fit
                is then the next segment of a chain, which a request trains again in order.

        Returns:
            The set-up, fitted.

        Raises:
            UnlearnError: If the recipe raises, is unseeded, forgets ``run.keeps``, has no ids or
                names another store. The store is then unchanged.
        """
        is_warm = warm_start and has_store(self.store) and self._is_fitted()
        chain = self._chain() if is_warm else []
        builder = replace(self._builder, parent=self.name if chain else None)
        with isolated():
            setup = builder.build_twice(RowChoice(self.store, segment=len(chain)))
            inputs, handle = inputs_of(setup), handle_of(setup)
            with _as_recipe(setup):
                handle.fit()
        if handle.tracker.sharding and handle.processes == 1:
            kept = (ids[row] for ids, _, mask in inputs.calls for row in np.flatnonzero(mask)[:64])
            self._warn_of_full_retrains([*kept])
        return setup

    def unlearn(self, ids: Any = (), *, subjects: Any = (), **options: Any) -> UnlearnResult:
        """Build the set-up without these rows, and give the model that it would have trained.

        Whatever the new set-up reproduces of the recorded training is reused, and the rest is
        trained again. The result's notes say why.

        Args:
            ids: The samples to erase.
            subjects: People or sources, all of whose samples are erased.
            **options: Keywords of ``trainer.unlearn``, such as ``dry_run``, ``purge`` or
                ``requests``.

        Returns:
            The result. Its ``setup`` holds what the recipe computed anew, such as a scaler.

        Raises:
            UnlearnError: If the recipe is faulty, an id is unknown, or over a tenth of the recorded
                rows have gone without a request. The model is then unchanged.
        """
        _refuse_own_arguments(options)
        method, chain = options.get("method"), self._chain()
        is_exact = method is None or resolve_method(method).guarantee == "exact"
        ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
        queued = list(options.get("requests", ()))
        choice = RowChoice(self.store, self.name, ids, subjects, not is_exact, queued)
        earlier: list[UnlearnResult] = []
        for segment in range(len(chain) - 1) if is_exact else ():
            if earlier or choice.reaches(chain[segment]):
                on_the_way = {"receipts": False, "purge": False, "purge_remote": False}
                earlier.append(self._serve(chain, segment, choice, options | on_the_way))
                if options.get("dry_run"):
                    return _planned_through(earlier[0], chain[segment + 1 :], reopened(self.store))
        result = self._serve(chain, len(chain) - 1, choice, options)
        for part in earlier:
            result.samples_retrained += part.samples_retrained
            result.samples_full += part.samples_full
            result.seconds += part.seconds
            result.notes = list(dict.fromkeys([*part.notes, *result.notes]))
        return result

    def verify(self, receipt: Any, **options: Any) -> Verification:
        """Check a receipt, and replay its training on the set-up that the recipe builds.

        Args:
            receipt: A receipt's path, or the result that has it.
            **options: Keywords of ``verify``, such as ``public_key`` or ``stages``.

        Returns:
            How each check ended.

        Raises:
            UnlearnError: If the receipt cannot be read, or the recipe is faulty.
        """
        _refuse_own_arguments(options)
        chain = self._chain()
        with isolated(), keeping_files():
            choice = RowChoice(self.store, self.name, segment=len(chain) - 1)
            setup = self._builder_of(chain, len(chain) - 1).build(choice)
            options = {"store": self.store} | options
            return verify(receipt, **handle_of(setup).replay_arguments(), **options)

    def check(
        self, ids: Any = (), *, max_epochs: int | None = None, rows: int | None = None
    ) -> TwinTest:
        """Test that a cheap request gives the weights of a run that never had the rows.

        In a scratch store it fits, erases some rows with the very objects that were fitted, and
        compares the result with a second fit. It needs no earlier fit, and overwrites none of your
        files.

        Args:
            ids: The rows to erase. By default, about one in twenty.
            max_epochs: Shorten the fits to this many epochs.
            rows: Shorten them to about this many rows.

        Returns:
            Whether the test passed, and if not, where the two runs first part.

        Raises:
            UnlearnError: If the recipe is faulty, or its Trainer has several devices.
        """
        for name, value in (("max_epochs", max_epochs), ("rows", rows)):
            if value is not None:
                whole_number(name, value, 1)
        with isolated():
            return run_twin_test(self._builder, distinct_ids(ids), max_epochs, rows)

    @property
    def _builder(self) -> Builder:
        return Builder(self.function, self.store, self.name)

    def _is_fitted(self) -> bool:
        model = reopened(self.store).lineage.find(self.name)
        return model is not None and model.weights is not None

    def _chain(self) -> list[Model]:
        """The model's earlier fits that it started from, and then the model."""
        lineage = reopened(self.store).lineage
        model = lineage.require(self.name)
        return [*lineage.earlier_fits(model), model]

    def _builder_of(self, chain: list[Model], segment: int) -> Builder:
        name = self.name if segment == len(chain) - 1 else chain[segment].label
        parent = chain[segment - 1].label if segment else None
        return Builder(self.function, self.store, name, parent)

    def _serve(
        self, chain: list[Model], segment: int, choice: RowChoice, options: dict[str, Any]
    ) -> UnlearnResult:
        builder = self._builder_of(chain, segment)
        choice = replace(choice, recorded=builder.name, segment=segment)
        build: Callable[[RowChoice], Setup] = builder.build
        is_spent = False
        while True:
            try:
                with isolated(), keeping_files() if options.get("dry_run") else nullcontext():
                    setup = build(choice)
                    with _as_recipe(setup, is_spent=is_spent):
                        result = handle_of(setup).unlearn(
                            choice.ids, subjects=choice.subjects, **options
                        )
            except SpentSetUp:
                is_spent = True
            except UntestedStart:
                build = builder.build_twice
            else:
                result.setup = setup
                return result

    def _warn_of_full_retrains(self, ids: list[str]) -> None:
        """By a dry run for one of ``ids``, which finds whatever a real request would."""
        traced = reopened(self.store).trace(ids)
        trained = [e.id for e in traced if e.model == self.name and e.verdict == "trained"]
        try:
            with warnings.catch_warnings(action="ignore", category=UnlearnWarning):
                plan = self.unlearn(trained[:1], dry_run=True) if trained else None
        except UnlearnError as error:
            warn(f"The fit is recorded, but a request would fail: {error}")
            return
        differences = plan and plan.compared.get("differences")
        if plan and differences and plan.samples_retrained > 0.9 * plan.samples_full:
            warn(
                f"Without one row, the set-up differs in {'; '.join(differences)}. "
                f"{AVOIDING_RETRAINS}"
            )


@contextmanager
def _as_recipe(setup: Setup, *, is_spent: bool = False) -> Iterator[None]:
    """Afterwards the objects have been used, and count as any other script's."""
    inputs_of(setup).is_spent = is_spent
    try:
        yield
    finally:
        handle_of(setup).tracker.recipe = None


def _planned_through(plan: UnlearnResult, later: list[Model], store: Store) -> UnlearnResult:
    """The later fits get a new start, so they cost what they did, and cannot be checked yet."""
    visits = sum(run.samples_trained for model in later for run in store.lineage.runs(model))
    plan.samples_retrained += visits
    plan.samples_full += visits
    plan.outstanding = [name for name in plan.outstanding if name not in (m.label for m in later)]
    return plan


def _refuse_own_arguments(options: dict[str, Any]) -> None:
    for name in (name for name in _OWN_ARGUMENTS if name in options):
        raise UnlearnError(
            f"{name}= cannot be used here, since the recipe builds it. Leave it out."
        )
