"""What a recipe was given while it built a set-up."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.columns import Ids, Subjects
from lightning_unlearn.store.numbers import (
    NO_NUMBERS,
    Numbers,
    as_set,
    unpack_visits,
    within,
)
from lightning_unlearn.store.registry import UNKNOWN

INPUT_ORDER = "input_order"
"""In a model's ``recipe``: the blob of its inputs, in the order in which its fit had them."""
_MEND = "Call run.keeps(ids) on all rows, and drop the others before anything is computed."


class SpentSetUp(Exception):
    """A replay has changed the set-up for good, so the recipe has to build it again."""


class UntestedStart(Exception):
    """The start is not the recorded one, so the recipe has to show that it is not random."""


@dataclass
class RecipeInputs:
    """Its presence on a tracker says that a recipe built the Trainer, the module and the data.

    Attributes:
        title: How messages name the recipe.
        calls: The ids and subjects of each call of ``run.keeps``, with the mask that it returned.
        files: The files that the recipe opened, in words.
        is_spent: An earlier build showed that a replay changes this set-up, so nothing is reused.
        is_repeatable: Two builds were compared.
        is_in_order: The recipe asked for the recorded order.
    """

    title: str = "The recipe"
    calls: list[tuple[Ids, Subjects, np.ndarray]] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    is_spent: bool = False
    is_repeatable: bool = False
    is_in_order: bool = False

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Around the recipe's own code."""
        try:
            yield
        except UnlearnError:
            raise
        except (Exception, SystemExit) as error:
            raise UnlearnError(
                f"{self.title} raised {error!r}. Mend it; the traceback shows where. It has to "
                "work without any rows that run.keeps drops."
            ) from error

    def samples(self, store: Store) -> Numbers:
        """The kept ones that the store knows."""
        return as_set(self.in_order(store))

    def in_order(self, store: Store) -> Numbers:
        each = (store.registry.numbers("sample", ids)[kept] for ids, _, kept in self.calls)
        numbers = np.concatenate([NO_NUMBERS, *each])
        numbers = numbers[np.sort(np.unique(numbers, return_index=True)[1])]
        return numbers[numbers != UNKNOWN]

    def has_recorded_order(self, store: Store, model: Model) -> bool:
        today = self.in_order(store)
        recorded = within(recorded_input_order(store, model), as_set(today))
        return self.is_in_order or np.array_equal(recorded, today)

    def register(self, store: Store) -> Numbers:
        registry = store.registry
        for ids, subjects, kept in self.calls:
            numbers = np.full(len(ids), UNKNOWN)
            numbers[kept] = registry.register_tokens("sample", registry.tokens("sample", ids)[kept])
            if subjects.names:
                owned = kept[subjects.rows]
                owners = registry.tokens("subject", subjects.names)[owned]
                registry.link(
                    registry.register_tokens("subject", owners), numbers[subjects.rows[owned]]
                )
        return self.samples(store)

    def require_used(self, fit_data: FitData, erased: Erased) -> None:
        """Raise unless every row on offer is one that ``run.keeps`` kept."""
        if not self.calls:
            raise UnlearnError(
                f"The recipe never calls run.keeps, so it cannot be built without a row. {_MEND}"
            )
        if fit_data.catalogue.positional:
            raise UnlearnError(
                "The recipe's callback has no ids=, so rows are known by their positions, which "
                "move when a row is dropped. Give it the ids that you pass to run.keeps."
            )
        kept = {text for ids, _, mask in self.calls for text in ids.at(np.flatnonzero(mask))}
        for catalogue in fit_data.catalogues:
            on_offer = np.zeros(len(catalogue.ids), bool)
            for loader in (*fit_data.train, *fit_data.val):
                if not is_stream(loader):
                    rows = catalogue.rows.positions(loader.dataset)[offered_indices(loader)]
                    on_offer[rows[rows >= 0]] = True
            suspects = catalogue.barred(erased)
            if not catalogue.is_packed:
                suspects |= np.fromiter((text not in kept for text in catalogue.ids), bool)
            if strays := catalogue.ids.at(np.flatnonzero(on_offer & suspects)):
                raise UnlearnError(
                    f"The recipe's data holds the rows {some(strays)}, which run.keeps did not "
                    f"keep or was not asked about. {_MEND} Give the callback the same ids, and "
                    "give run.keeps the subjects too."
                )


def recorded_input_order(store: Store, model: Model) -> Numbers:
    blob = model.recipe.get(INPUT_ORDER)
    return unpack_visits(store.journal.ledger.get(blob)) if blob else NO_NUMBERS
