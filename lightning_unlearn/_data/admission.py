"""Letting a fit's data in: checking its ids, and saying which rows are left out."""

from typing import get_args

import numpy as np

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn._data.spot_check import check_positions, describe_rows
from lightning_unlearn._runtime.ranks import SAME_DATA, ranks_of
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.store import Erased
from lightning_unlearn.store.records import Use


class Admission:
    """Called with each FitData of one fit. ``quiet`` where a request has checked it all."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._checked = quiet

    def __call__(self, fit_data: FitData) -> Erased:
        store = fit_data.store
        ranks = ranks_of(store)
        store.journal.refresh()
        if not self._checked:
            ranks.lead(lambda: check_positions(store, fit_data.catalogue, store.erasures.all()))
        ranks.in_turn(fit_data.register)
        erased = ranks.lead(store.erasures.all)
        if ranks.together:
            _require_same_data(fit_data, erased)
        fit_data.require_rows(erased)
        if not self._checked and erased.bars_anything and ranks.is_first:
            _announce(fit_data, erased)
        self._checked = True
        return erased


def _require_same_data(fit_data: FitData, erased: Erased) -> None:
    """One id must name one row, and each rank must be offered all of them."""
    store, uses = fit_data.store, get_args(Use)
    offered = digest_of(
        [[c.numbers for c in fit_data.catalogues], [fit_data.members(use, erased) for use in uses]]
    )
    rows = describe_rows(store, fit_data.catalogue, erased)["spots"]
    if any(theirs != (offered, rows) for theirs in ranks_of(store).gather((offered, rows))):
        raise UnlearnError(SAME_DATA)


def _announce(fit_data: FitData, erased: Erased) -> None:
    if any(map(is_stream, fit_data.train)):
        warn("Erased rows are left out of this fit as the stream yields them.")
    left_out = sum(
        int(np.count_nonzero(~fit_data.kept(loader, erased)[offered_indices(loader)]))
        for loader in fit_data.train
        if not is_stream(loader)
    )
    if left_out:
        warn(f"Leaving {counted(left_out, 'erased row')} out of this fit. They can be deleted.")
