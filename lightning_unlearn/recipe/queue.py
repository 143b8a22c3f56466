"""Serving all that waits in a store, from recipes, with nobody at the keyboard."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext

from lightning_unlearn._arguments import real_number
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.recipe.builder import imported
from lightning_unlearn.recipe.launched import is_follower
from lightning_unlearn.recipe.queue_result import ModelOutcome, QueueResult
from lightning_unlearn.recipe.recipe import Recipe
from lightning_unlearn.recipe.recipe_calls import Function, RecipeCalls
from lightning_unlearn.requests import open_request
from lightning_unlearn.requests.shared_work import READMITTED
from lightning_unlearn.store import Model, Request, Store
from lightning_unlearn.store.backlog import Backlog
from lightning_unlearn.store.records import RequestRecord


def serve_queue(
    store: str | os.PathLike[str] | Store,
    recipes: Sequence[Recipe | Function | str],
    *,
    dry_run: bool = False,
    purge: bool = False,
    purge_remote: bool = False,
    retire_earlier: bool = False,
    max_missing: float = 0.1,
    progress: Callable[[str], object] = do_nothing,
) -> QueueResult:
    """Serve every request that waits. Each model is retrained once, parents first.

    Each request gets one receipt, for all of its models. After a crash the same call goes on where
    it stopped, and a second call at the same time waits for the first. Under torchrun or
    Accelerate, all ranks call it: they train together, and the first one gets the result.

    Args:
        store: The store, or its folder.
        recipes: One for each model: a ``Recipe``, a function, or ``"module:function"``. A bare
            function serves the model that its callback names.
        dry_run: Show what would be done, and change nothing.
        purge: Delete the user's own tainted checkpoints, instead of only listing them.
        purge_remote: Delete the recorded copies at URLs and in MLflow.
        retire_earlier: Record a model's earlier fits as deleted, instead of retraining each that
            holds erased rows. Those that another model started from are still retrained.
        max_missing: The share of a model's rows that may have vanished without a request. Above
            it, that model is not served.
        progress: Called with a line of text at each step.

    Returns:
        What happened to each model and request. A recipe that fails is reported there, and its
        requests still wait.

    Raises:
        UnlearnError: If there is no such store, or a recipe cannot be imported.
    """
    opened, max_missing = Store(store), real_number("max_missing", max_missing, 0, 1)
    if isinstance(recipes, str | Recipe) or callable(recipes):
        recipes = [recipes]
    found = [imported(recipe) if isinstance(recipe, str) else recipe for recipe in recipes]
    if not found:
        raise UnlearnError("No recipe was given. Name one for each model, as module:function.")
    named = [recipe for recipe in found if isinstance(recipe, Recipe)]
    bare = [Recipe(recipe, opened).function for recipe in found if not isinstance(recipe, Recipe)]
    calls = RecipeCalls(opened.path, [*(recipe.function for recipe in named), *bare])
    if is_follower():
        calls.follow()
        return QueueResult(dry_run)
    with closing(calls), nullcontext() if dry_run else opened.serving("queue"):
        batch = _Batch(opened, calls, dry_run, retire_earlier, max_missing, progress)
        if batch.numbers:
            batch.serve_models(named, list(dict.fromkeys(bare)))
            batch.close(purge, purge_remote)
        return batch.conclude()


class _Batch:
    """The requests that waited when the call began. Later ones are for the next call."""

    def __init__(
        self,
        store: Store,
        calls: RecipeCalls,
        dry_run: bool,
        retire_earlier: bool,
        max_missing: float,
        progress: Callable[[str], object],
    ) -> None:
        self._store, self._dry_run, self._progress = store, dry_run, progress
        self._retire_earlier, self._max_missing = retire_earlier, max_missing
        self._backlog, self._calls = Backlog(store), calls
        waiting = self._backlog.waiting
        self.numbers = sorted(request.id for request in waiting)
        self._pending = {request.id for request in waiting if request.status == "pending"}
        self._functions: dict[str, Function] = {}
        self._outcomes: dict[tuple[str, int], ModelOutcome] = {}
        self._result = QueueResult(dry_run)
        progress(f"Waiting: {counted(len(waiting), 'request')}.")

    def serve_models(self, named: list[Recipe], bare: list[Function]) -> None:
        for recipe in named:
            self._add(recipe.name, recipe.function)
        names = {model.name for model in self._store.models()}
        if len(names) == len(bare) == 1 and not named:
            self._add(names.pop(), bare.pop())
        seen: set[tuple[str, int]] = set()
        while True:
            # A recipe may build only once another model is served, so each is asked again.
            errors = {f: error for f in bare if (error := self._add_by_its_callback(f))}
            bare = list(errors)
            models = [m for m in self._backlog.family(self._store.models()) if self._is_named(m)]
            if not (keys := [_key(model) for model in models if _key(model) not in seen]):
                break
            seen.update(keys)
            for name, fit in keys:
                # Serving one fit of a chain may have replaced another.
                self._store.journal.refresh()
                if model := self._store.lineage.find(f"{name}@{fit}"):
                    self._serve(model)
        for function, error in errors.items():
            self._result.models.append(ModelOutcome(_title(function), "failed", error=error))

    def close(self, purge: bool, purge_remote: bool) -> None:
        """A request gets a receipt if a model was changed for it, or none holds it any more."""
        store = self._store
        if self._dry_run:
            return
        records = [record for record in self._in_force() if record.pending]
        holders = store.queue.holders(store.erasures.claims(records))
        ready = [
            record.id
            for record in records
            if any(service["published"] for service in record.unreceipted)
            or not (holders[record.id] or (self._result.failures and not record.unreceipted))
        ]
        if ready:
            self._progress(f"Writing {counted(len(ready), 'receipt')}.")
            with open_request(store, requests=ready) as cycle:
                closed = cycle.finish(purge=purge, purge_remote=purge_remote)
            self._result.receipts, self._result.notes = closed.receipts, closed.notes
            self._result.leftovers, self._result.purged = closed.leftovers, closed.purged

    def conclude(self) -> QueueResult:
        result, taken = self._result, set(self.numbers)
        result.requests = [r for r in self._store.requests() if r.id in taken or r.waits]
        models = {model.label: model for model in self._store.lineage.live()}
        for request in (request for request in result.requests if request.waits):
            if causes := self._causes(request, models, request.id in taken):
                result.waiting[request.id] = "; ".join(causes)
        return result

    def _causes(self, request: Request, models: Mapping[str, Model], is_taken: bool) -> list[str]:
        """Why it still waits; in a dry run, why it would."""
        if not is_taken:
            return ["it arrived during this run"]
        if self._store.queue.was_readmitted(self._store.queue.find(request)):
            return [READMITTED]
        causes = []
        for label in request.outstanding:
            model = models[label]
            outcome = self._outcomes.get(_key(model))
            if model.state == "unfinished":
                causes.append(f"{label!r} is an unfinished fit: retire it, unless it still runs")
            elif outcome is None:
                causes.append(f"no working recipe was given for {label!r}")
            elif outcome.status == "failed":
                causes.append(f"{label!r} could not be retrained")
            elif request.id not in outcome.requests:
                causes.append(f"the records of {label!r} do not say whose rows it has")
            elif not self._dry_run:
                causes.append(f"{label!r} still holds its rows")
        is_clear = causes or (self._dry_run and not self._result.failures)
        return causes if is_clear or request.outstanding else ["a recipe failed"]

    def _is_named(self, model: Model) -> bool:
        is_given = model.name in self._functions or f"{model.name}@{model.fit}" in self._functions
        return is_given and model.state in ("current", "earlier")

    def _add(self, name: str, function: Function) -> None:
        store = self._store
        if self._functions.setdefault(name, function) is not function:
            error = f"Another recipe names the model {name!r} too. Give each its own name=."
        elif not any(name in (model.name, model.label) for model in store.lineage.live()):
            labels = some([model.label for model in store.lineage.live()]) or "none"
            error = f"The store has no model named {name!r}; it has {labels}. Fit it first."
        else:
            return
        failure = ModelOutcome(_title(function), "failed", error=UnlearnError(error))
        self._result.models.append(failure)

    def _add_by_its_callback(self, function: Function) -> Exception | None:
        """Build the set-up once to learn its model's name. Returns the error, if that fails."""
        try:
            self._add(self._calls.model_name(function), function)
        except UnlearnError as error:
            return error
        return None

    def _in_force(self) -> list[RequestRecord]:
        store = self._store
        store.journal.refresh()
        records = (store.records.requests[number] for number in self.numbers)
        return [r for r in records if not (r.cancelled or store.queue.was_readmitted(r))]

    def _serve(self, model: Model) -> None:
        store, records = self._store, self._in_force()
        doubted = store.queue.in_doubt(model, records)
        wanted = store.queue.held_in(model, store.erasures.claims(records)) | doubted
        if model.state == "current":
            # The others are owed the answer that this model is free of their rows.
            unanswered = (r for r in records if not store.queue.has_served(r, model))
            wanted |= {record.id for record in unanswered} & self._pending
        if not wanted:
            return
        label, known = model.label, len(store.records.requests)
        self._progress(f"{label}: serving {counted(len(wanted), 'request')}.")
        outcome = self._attempt(model, sorted(wanted))
        store.journal.refresh()
        if outcome.error and len(store.records.requests) > known:
            # A request that came after the set-up was built has made it stale.
            outcome = self._attempt(model, sorted(wanted))
        if outcome.error and doubted and wanted - doubted:
            # People whose rows the model cannot name must not hold up those whose it can.
            outcome = self._attempt(model, sorted(wanted - doubted))
        self._outcomes[_key(model)] = outcome
        self._result.models.append(outcome)
        self._progress(f"{label}: {outcome.summary()}")

    def _attempt(self, model: Model, numbers: list[int]) -> ModelOutcome:
        store, label = self._store, model.label
        if self._retire_earlier and model.state == "earlier" and not self._is_needed(model):
            if not self._dry_run:
                store.retire(label)
            return ModelOutcome(label, "retired", numbers)
        before = [o for p in self._backlog.parents(model) if (o := self._outcomes.get(_key(p)))]
        if failed := [outcome.name for outcome in before if outcome.status == "failed"]:
            error = UnlearnError(f"It started from {some(failed)}, which has to be served first.")
            return ModelOutcome(label, "failed", numbers, error=error)
        if any(outcome.status == "planned" for outcome in before):
            # Its set-up starts from weights that do not exist yet.
            full = sum(run.samples_trained for run in store.lineage.runs(model))
            return ModelOutcome(label, "planned", numbers, full, full)
        function = self._functions.get(f"{model.name}@{model.fit}") or self._functions[model.name]
        try:
            result = self._calls.unlearn(
                function,
                label=label,
                is_current=model.state == "current",
                requests=numbers,
                dry_run=self._dry_run,
                max_missing=self._max_missing,
            )
        except Exception as error:
            return ModelOutcome(label, "failed", numbers, error=error)
        return ModelOutcome.of(label, numbers, result, is_current=model.state == "current")

    def _is_needed(self, model: Model) -> bool:
        """Whether a current model, or one that has no recipe here, descends from it."""
        kept = (
            m for m in self._store.lineage.live() if m.state != "earlier" or not self._is_named(m)
        )
        return any(_key(other) == _key(model) for other in self._backlog.family(kept))


def _key(model: Model) -> tuple[str, int]:
    """What all versions of one fit share."""
    return model.name, model.fit


def _title(function: Function) -> str:
    return f"recipe {getattr(function, '__name__', function)}"
