"""Questions about models: which there are, and which samples reached them."""

from collections.abc import Iterator
from functools import reduce
from operator import or_

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store.erasures import Erased
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.numbers import (
    NO_NUMBERS,
    Numbers,
    contains,
    union,
    unpack_batches,
    unpack_visits,
    without,
)
from lightning_unlearn.store.records import INPUTS, Guarantee, Model, Records, RunRecord, Use
from lightning_unlearn.store.registry import Registry


class Lineage:
    def __init__(self, journal: Journal, registry: Registry) -> None:
        self._journal, self._registry = journal, registry
        self._later: tuple[Records, dict[int, Model]] = journal.records, {}

    def model(self, number: int) -> Model:
        return self._journal.records.models[number]

    def live(self) -> list[Model]:
        """Current models, earlier fits that are not retired, and unfinished fits."""
        return [model for model in self._journal.records.unended.values() if model.live]

    def find(self, label: str) -> Model | None:
        """A name's current model, else its latest unfinished fit; ``name@2`` is its second fit."""
        live = self.live()
        exact = [model for model in live if label in (model.label, f"{model.name}@{model.fit}")]
        unfinished = [m for m in live if m.name == label and m.state == "unfinished"]
        return next(reversed(exact or unfinished), None)

    def require(self, label: str) -> Model:
        model = self.find(label)
        if model is None:
            labels = [model.label for model in self.live()]
            there = f"It has {some(labels)}" if labels else "It has no model"
            raise UnlearnError(
                f"The store at {self._journal.location} has no model named {label!r}. {there}. "
                "Check name= and store=, or fit with the callback first."
            )
        return model

    def latest(self, model: Model) -> Model:
        """The version that requests and resumed fits have since made of ``model``."""
        if not model.replaced_by:
            return model
        # A failed transaction makes the records anew. Until then, a successor stays one.
        if self._later[0] is not self._journal.records:
            self._later = self._journal.records, {}
        later, passed = self._later[1], []
        while model.replaced_by:
            passed.append(model.id)
            model = later.get(model.id) or self.model(model.replaced_by)
        later.update(dict.fromkeys(passed, model))
        return model

    def runs(self, model: Model) -> list[RunRecord]:
        return [self._journal.records.runs[number] for number in model.runs]

    def parents(self, model: Model) -> list[Model]:
        return [self.model(number) for number in model.parents]

    def earlier_fits(self, model: Model) -> list[Model]:
        """The chain of fits under the same name that ``model`` started from, oldest first."""
        for parent in map(self.latest, self.parents(model)):
            if parent.name == model.name and parent.live and parent.fit < model.fit:
                return [*self.earlier_fits(parent), parent]
        return []

    def batches(self, run: RunRecord, use: Use = "train") -> Iterator[tuple[int, Numbers]]:
        """Each batch's epoch and samples, in the order of their use."""
        for visits in run.visits:
            if visits.use == use:
                for batch in unpack_batches(self._journal.ledger.get(visits.blob)):
                    yield visits.epoch, batch

    def members(self, run: RunRecord, use: Use = "train") -> Numbers:
        return self._journal.set(run.members if use == "train" else run.val_members)

    def used(self, run: RunRecord, use: Use = "train") -> Numbers:
        if run.finished:
            return self._journal.set(run.trained if use == "train" else run.validated)
        blobs = (visits.blob for visits in run.visits if visits.use == use)
        return union(unpack_visits(self._journal.ledger.get(blob)) for blob in blobs)

    def read(self, run: RunRecord) -> Numbers:
        return union(map(self._journal.set, run.reads))

    def inputs(self, model: Model) -> Numbers:
        """The samples that the model's set-up was given, if a recipe said so."""
        return self._journal.set(model.recipe.get(INPUTS))

    def gap(self, model: Model) -> str | None:
        """Why any sample at all may have reached ``model``, if that is so."""
        if model.gap:
            return model.gap
        if any(not run.finished and run.members is None for run in self.runs(model)):
            return "a fit on a stream did not finish, so its last batches may be unrecorded"
        for parent in self.parents(model):
            if cause := self.gap(parent):
                return f"it started from {parent.label!r}, where {cause}"
        return None

    def lacks_subjects(self, model: Model) -> bool:
        """Whether it was fitted without subjects, on rows whose subjects no other fit gave."""
        if any(map(self.lacks_subjects, self.parents(model))):
            return True
        if model.recipe.get("subjects", True):
            return False
        return not self._registry.have_subjects(union(map(self.used, self.runs(model))))

    def held_by_run(self, run: RunRecord, erased: Erased, *, offered: bool = False) -> Numbers:
        """The erased samples that shaped a run's weights, or may have in an unfinished one.

        ``offered`` adds those that were only on offer or only validated on. They left no trace,
        but without them the shuffle, and so the bits, would differ.
        """
        suspects = erased.tainting(run.id)
        if not len(suspects):
            return NO_NUMBERS
        uses: list[Use] = ["train", "validate"] if run.steered or offered else ["train"]
        blobs: list[str | None] = list(run.reads)
        if offered or not run.finished:
            blobs += [run.members if use == "train" else run.val_members for use in uses]
        elif run.slice is not None and run.members != run.trained:
            # A stage's batches are planned from all of its rows, even those that are never drawn.
            blobs.append(run.members)
        if run.finished:
            blobs += [run.trained if use == "train" else run.validated for use in uses]
        found = [self._journal.set_contains(blob, suspects) for blob in blobs]
        if not run.finished:
            found += [contains(self.used(run, use), suspects) for use in uses]
        return suspects[reduce(or_, found)]

    def inherited(self, model: Model, erased: Erased, guarantee: Guarantee = "exact") -> Numbers:
        return union(self.held(parent, erased, guarantee) for parent in self.parents(model))

    def held(self, model: Model, erased: Erased, guarantee: Guarantee = "approximate") -> Numbers:
        """The erased samples that ``model`` is not yet rid of with at least that guarantee."""
        own, left = [], erased
        if INPUTS in model.recipe:
            suspects = erased.tainting(max(model.runs, default=0))
            own.append(suspects[self._journal.set_contains(model.recipe[INPUTS], suspects)])
            left = left.without(own[0])
        # A shard's last stage has all of its rows, so the search often ends before the others.
        for run in sorted(self.runs(model), key=lambda run: -(run.slice or 0)):
            if len(found := self.held_by_run(run, left)):
                own.append(found)
                left = left.without(found)
        held = union([*own, self.inherited(model, erased, guarantee)])
        if guarantee == "exact" or not model.forgotten:
            return held
        # A packed row is treated text by text, so it is rid only of the ids that were.
        forgotten = self._journal.set(model.forgotten)
        return without(
            without(held, forgotten), self._registry.rows_covered(erased.samples, forgotten)
        )

    def tainted(self, model: Model, erased: Erased) -> Numbers:
        """The erased samples for which this version's weights must not be used.

        An approximate erasure counts until an exact one has replaced it.
        """
        superseded = self.latest(model).forgotten is None
        return self.held(model, erased, "exact" if superseded and not model.live else "approximate")
