"""``compare``: several methods and a retrain, each on a scratch copy of one fit."""

import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import wraps
from itertools import compress
from pathlib import Path
from typing import Any

from torch import nn

from lightning_unlearn._arguments import whole_number
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.audit import retrain_references
from lightning_unlearn.errors import UnlearnError, UnlearnWarning, some
from lightning_unlearn.evaluation import Relearning, evaluate
from lightning_unlearn.evaluation.batches import Samples
from lightning_unlearn.evaluation.calibrated_attack import calibrated_auc
from lightning_unlearn.methods import Method, Retrain, resolve_method
from lightning_unlearn.methods._approximate.row_finder import RowFinder
from lightning_unlearn.recipe.builder import Builder, inputs_of, keeping_files
from lightning_unlearn.recipe.comparison import RETRAIN, UNTOUCHED, Comparison, MethodTrial
from lightning_unlearn.recipe.handles import Handle, handle_of
from lightning_unlearn.recipe.recipe import Recipe
from lightning_unlearn.recipe.row_choice import RowChoice
from lightning_unlearn.recipe.run import Run, Setup
from lightning_unlearn.requests import open_request
from lightning_unlearn.sisa import load
from lightning_unlearn.store import Store
from lightning_unlearn.store.ids import distinct_ids
from lightning_unlearn.store.numbers import union, within, without

Measure = Callable[[nn.Module], Mapping[str, float]]

DEFAULT_METHODS = ("shrink_repair", "neggrad_plus", "orthograd")
_RETAINED_ROWS = 2000


def compare(
    recipe: Recipe | Callable[[Run], Setup] | str,
    ids: Any = (),
    *,
    subjects: Any = (),
    methods: Iterable[str | Method] | Mapping[str, str | Method] | None = None,
    test: Samples | None = None,
    references: int = 2,
    relearning: Relearning | bool = True,
    measure: Measure | None = None,
) -> Comparison:
    """Try methods beside a retrain on your own model, to see whether any of them is worth it.

    It fits the recipe in a scratch store, and serves the request on a copy of that store with each
    method. Nothing is erased from your store, and none of your files is overwritten.

    Args:
        recipe: The recipe, its function, or ``"module:function"``.
        ids: The rows to erase in the trials. Your store must not have erased them already.
        subjects: People or sources, all of whose rows are erased in the trials.
        methods: Names or instances, or a mapping from a row's title to one. By default,
            ``"shrink_repair"``, ``"neggrad_plus"`` and ``"orthograd"``.
        test: Samples that the model never saw. By default, the recipe's validation data.
        references: How many further models to retrain with other seeds, to judge the rows by.
        relearning: As for ``evaluate``.
        measure: Gives figures of your own for a model, which become more columns.

    Returns:
        A row for the untouched model, for retraining and for each method: the time, the utility,
        a membership attack and relearning. A method that does not fit the model has a row that
        says why.

    Raises:
        UnlearnError: If a method is unknown, the recipe is faulty, none of the rows is trained on,
            or there is no test or validation data.
    """
    own = recipe if isinstance(recipe, Recipe) else Recipe(recipe)
    ids, subjects = distinct_ids(ids), distinct_ids(subjects, "subjects")
    if not (ids or subjects):
        raise UnlearnError("There is nothing to erase in the trials. Give ids or subjects.")
    chosen = _titled(DEFAULT_METHODS if methods is None else methods)
    references = whole_number("references", references, least=1)
    with (
        tempfile.TemporaryDirectory() as folder,
        isolated(),
        keeping_files(),
        quiet(),
        warnings.catch_warnings(action="ignore", category=UnlearnWarning),
    ):
        scratch = _Scratch(own, Path(folder).resolve(), ids, subjects)
        fitted, seconds = scratch.fit(needs_validation=test is None)
        sets = scratch.sets(fitted, test)
        judge = _Judge(
            sets,
            scratch.original(),
            retrain_references(fitted.setup.trainer, ids, subjects=subjects, count=references),
            relearning,
            measure,
        )
        trials = [judge.scored(MethodTrial(UNTOUCHED, "fitted", seconds=seconds), judge.original)]
        for title, method in chosen.items():
            trial, model = scratch.request(title, method)
            if title == RETRAIN and model is None:
                raise UnlearnError(f"Retraining is refused. {' '.join(trial.notes)}")
            trials.append(trial if model is None else judge.scored(trial, model))
    notes = []
    if test is None:
        notes.append(
            "The test figures are from the validation data, which the approximate methods also "
            "watch. Give test data for an independent figure."
        )
    return Comparison(trials, sets.erased, len(judge.references), notes)


def _titled(methods: Iterable[str | Method] | Mapping[str, str | Method]) -> dict[str, Method]:
    listed = [methods] if isinstance(methods, str | Method) else methods
    pairs = listed.items() if isinstance(listed, Mapping) else ((None, each) for each in listed)
    titled: dict[str, Method] = {RETRAIN: Retrain()}
    for title, given in pairs:
        method = resolve_method(given)
        title = title or method.identity()[0]
        if title == UNTOUCHED or titled.setdefault(title, method) != method:
            raise UnlearnError(
                f"Two rows would be called {title!r}. Give methods= as a mapping from a title to "
                "each method."
            )
    return titled


def _not_trained_on(rows: str) -> UnlearnError:
    return UnlearnError(
        f"The recipe does not train on {rows}. Check the spelling. Rows that your store has erased "
        "are never trained on again, so compare on others like them."
    )


@dataclass
class _Sets:
    forget: Samples
    retain: Samples
    test: Samples
    erased: int
    datamodule: Any


@dataclass
class _Scratch:
    """The user's store is only read, for the rows that it has erased."""

    recipe: Recipe
    folder: Path
    ids: list[str]
    subjects: list[str]

    def __post_init__(self) -> None:
        @wraps(self.recipe.function)
        def with_scratch_output(run: Run) -> Setup:
            setup = self.recipe.function(run)
            if isinstance(setup, Setup):
                handle = handle_of(setup)
                handle.check(self._builder.title)
                handle.send_output_to(self.folder / "output")
            return setup

        self._fitted = self.folder / "fitted"
        self._builder = Builder(with_scratch_output, self._fitted, self.recipe.name)

    def fit(self, *, needs_validation: bool) -> tuple[Handle, float]:
        """Whatever is wrong with the request is found before the training."""
        choice = RowChoice(self.recipe.store)
        trial = handle_of(self._builder.build(choice))
        trial_store = Store(self.folder / "trial", create=True)
        fit_data = trial.job(trial_store).fit_data
        if needs_validation and not fit_data.val:
            raise UnlearnError(
                "The recipe has no validation data, so nothing can be measured. Give it some, "
                "since most methods need it too, or give test data."
            )
        self._refuse_strangers(trial)
        handle = handle_of(self._builder.build_twice(choice))
        started = time.perf_counter()
        handle.fit()
        seconds, handle.tracker.recipe = time.perf_counter() - started, None
        return handle, seconds

    def _refuse_strangers(self, trial: Handle) -> None:
        ids, subjects = set(self.ids), set(self.subjects)
        for named, owners, kept in inputs_of(trial.setup).calls:
            ids -= set(compress(named, kept))
            subjects -= set(owners.names) if owners.names else subjects
        if strangers := sorted(ids | subjects):
            raise _not_trained_on(some(strangers))

    def sets(self, fitted: Handle, test: Samples | None) -> _Sets:
        store = Store(self._fitted)
        with open_request(store, self.ids, self.subjects, unknown="record", dry_run=True) as cycle:
            asked, unknown = cycle.own.samples, cycle.unknown
        runs = store.lineage.runs(store.lineage.require(self.recipe.name))
        trained = union(map(store.lineage.used, runs))
        if unknown or not len(erased := within(asked, trained)):
            raise _not_trained_on(some(unknown) if unknown else "these rows")
        job = fitted.job(store, as_fitted=True)
        finder = RowFinder(job, job.fit_data, sum(run.samples_trained for run in runs))
        kept = without(trained, asked)
        retained = kept[:: max(len(kept) // _RETAINED_ROWS, 1)]
        loaders, validation = job.fit_data.train, job.fit_data.val
        forget, retain = (list(finder.collect(loaders, own).loader) for own in (erased, retained))
        if test is None:
            test = finder.without_erased(finder.identify(validation[0]), asked).loader
        return _Sets(forget, retain, test, len(erased), job.sources.datamodule)

    def original(self) -> nn.Module:
        setup = self._builder.build(RowChoice(self._fitted, self.recipe.name))
        return load(self._fitted, handle_of(setup).as_lightning().model, name=self.recipe.name)

    def request(self, title: str, method: Method) -> tuple[MethodTrial, nn.Module | None]:
        copy = self.folder / "request"
        shutil.rmtree(copy, ignore_errors=True)
        shutil.copytree(self._fitted, copy)
        recipe = Recipe(self._builder.function, copy, self.recipe.name)
        try:
            result = recipe.unlearn(self.ids, subjects=self.subjects, method=method)
        except UnlearnError as error:
            return MethodTrial(title, "refused", notes=[str(error)]), None
        if result.status != "done":
            return MethodTrial(title, result.status, None, result.seconds, notes=result.notes), None
        return MethodTrial(title, result.status, result.guarantee, result.seconds), result.model


@dataclass
class _Judge:
    sets: _Sets
    original: nn.Module
    references: list[nn.Module]
    relearning: Relearning | bool
    measure: Measure | None

    def scored(self, trial: MethodTrial, model: nn.Module) -> MethodTrial:
        sets = self.sets
        evaluation = evaluate(
            model,
            forget=sets.forget,
            retain=sets.retain,
            test=sets.test,
            original=self.original,
            retrained=self.references,
            relearning=self.relearning,
            datamodule=sets.datamodule,
            allow_overlap=True,
        )
        attack = calibrated_auc(
            model, self.references, sets.forget, sets.test, datamodule=sets.datamodule
        )
        measured = dict(self.measure(model)) if self.measure else {}
        return replace(trial, evaluation=evaluation, attack_auc=attack, measured=measured)
