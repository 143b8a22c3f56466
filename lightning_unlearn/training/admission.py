"""Letting a fit's data in: checking its ids, and saying which rows are left out."""

import numpy as np

from lightning_unlearn.errors import counted, warn
from lightning_unlearn.store import Erased
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.loaders import is_stream, offered_indices
from lightning_unlearn.training.spot_check import check_positions


class Admission:
    """Called with each census of one fit. ``quiet`` where a request has checked and said it all."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._checked = quiet

    def __call__(self, census: Census) -> Erased:
        store = census.store
        store.journal.refresh()
        if not self._checked:
            check_positions(store, census.catalogue, store.erasures.all())
        census.register()
        erased = store.erasures.all()
        census.require_rows(erased)
        if not self._checked and erased.bars_anything:
            _announce(census, erased)
        self._checked = True
        return erased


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
