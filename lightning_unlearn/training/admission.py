"""Letting a fit's data in: checking its ids, and saying which rows are left out."""

from typing import get_args

import numpy as np

from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.functional.weights import digest_of
from lightning_unlearn.store import Erased
from lightning_unlearn.store.records import Use
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.loaders import is_stream, offered_indices
from lightning_unlearn.training.ranks import SAME_DATA, ranks_of
from lightning_unlearn.training.spot_check import check_positions, describe_rows


class Admission:
    """Called with each census of one fit. ``quiet`` where a request has checked and said it all."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._checked = quiet

    def __call__(self, census: Census) -> Erased:
        store = census.store
        ranks = ranks_of(store)
        store.journal.refresh()
        if not self._checked:
            ranks.lead(lambda: check_positions(store, census.catalogue, store.erasures.all()))
        ranks.in_turn(census.register)
        erased = ranks.lead(store.erasures.all)
        if ranks.together:
            _require_same_data(census, erased)
        census.require_rows(erased)
        if not self._checked and erased.bars_anything and ranks.is_first:
            _announce(census, erased)
        self._checked = True
        return erased


def _require_same_data(census: Census, erased: Erased) -> None:
    """One id must name one row, and each rank must be offered all of them."""
    store, uses = census.store, get_args(Use)
    offered = digest_of(
        [[c.numbers for c in census.catalogues], [census.members(use, erased) for use in uses]]
    )
    rows = describe_rows(store, census.catalogue, erased)["spots"]
    if any(theirs != (offered, rows) for theirs in ranks_of(store).gather((offered, rows))):
        raise UnlearnError(SAME_DATA)


def _announce(census: Census, erased: Erased) -> None:
    if any(map(is_stream, census.train)):
        warn("Erased rows are left out of this fit as the stream yields them.")
    left_out = sum(
        int(np.count_nonzero(~census.kept(loader, erased)[offered_indices(loader)]))
        for loader in census.train
        if not is_stream(loader)
    )
    if left_out:
        warn(f"Leaving {counted(left_out, 'erased row')} out of this fit. They can be deleted.")
