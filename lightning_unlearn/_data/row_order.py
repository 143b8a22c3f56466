"""The rows that a fit's loaders offered, in order, and finding them again in today's data."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loader_views import collection_with, view_of
from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, as_set, contains, union, without
from lightning_unlearn.store.registry import UNKNOWN


@dataclass
class RowOrder:
    """The samples of each training and each validation loader; None for one that has no ids."""

    train: list[Numbers | None]
    val: list[Numbers | None]
    is_ordered: bool = True
    """False if only the sets are known, which are then taken in today's order."""

    @classmethod
    def of(cls, fit_data: FitData, erased: Erased) -> "RowOrder":
        def samples(loader: Any) -> Numbers | None:
            if is_stream(loader):
                return None
            found = _Offer.of(fit_data, loader, erased).samples
            return None if (found == UNKNOWN).any() else found

        return cls([*map(samples, fit_data.train)], [*map(samples, fit_data.val)])

    @classmethod
    def unpacked(cls, packed: list[list[Any]]) -> "RowOrder":
        train, val = ([None if t is None else t.long().numpy() for t in side] for side in packed)
        return cls(train, val)

    def packed(self) -> list[list[Any]]:
        return [
            [None if s is None else torch.from_numpy(s).int() for s in side]
            for side in (self.train, self.val)
        ]


@dataclass
class Arrangement:
    """Today's data as a recorded fit had it.

    Attributes:
        missing: The recorded samples that are neither there nor erased, of ``expected`` in all.
        added: How many rows on offer the fit did not have.
        moved: How many recorded rows a split has since put elsewhere.
    """

    data: FitData
    expected: int = 0
    missing: Numbers = field(default_factory=lambda: NO_NUMBERS)
    added: int = 0
    moved: int = 0
    reordered: bool = False


@dataclass
class _Offer:
    """A dataset's indices that are on offer and not barred, with their samples."""

    dataset: Any
    indices: Numbers
    samples: Numbers

    @classmethod
    def of(cls, fit_data: FitData, loader: Any, erased: Erased) -> "_Offer":
        indices = offered_indices(loader)
        indices = indices[fit_data.kept(loader, erased)[indices]]
        return cls(loader.dataset, indices, fit_data.samples(loader)[indices])

    def indices_of(self, samples: Numbers) -> Numbers:
        """-1 for one that it lacks."""
        if not len(self.samples):
            return np.full(len(samples), -1)
        order = np.argsort(self.samples, kind="stable")
        places = order.take(np.searchsorted(self.samples[order], samples), mode="clip")
        return np.where(self.samples[places] == samples, self.indices[places], -1)


def arrange(
    fit_data: FitData, order: RowOrder, erased: Erased, batching: dict[str, Any] | None = None
) -> Arrangement:
    """``batching`` is the recorded batch size and ``drop_last``, in place of the loader's own."""
    loaders, recorded = [*fit_data.train], [*order.train]
    if len(order.val) == len(fit_data.val):
        loaders, recorded = loaders + fit_data.val, recorded + order.val
    # A packed row is named by all that it holds, so it is another row once any of that changes.
    if len(order.train) != len(fit_data.train) or fit_data.catalogue.is_packed:
        return Arrangement(fit_data)
    wanted = {
        place: samples[~contains(erased.barred, samples)]
        for place, samples in enumerate(recorded)
        if samples is not None and not is_stream(loaders[place])
    }
    offers = {place: _Offer.of(fit_data, loaders[place], erased) for place in wanted}
    everything = union(map(as_set, wanted.values()))
    offered = np.concatenate([NO_NUMBERS, *(offer.samples for offer in offers.values())])
    # A readmitted row may or may not be back.
    strangers = without(without(offered, everything), erased.samples)
    result = Arrangement(fit_data, len(without(everything, erased.samples)), added=len(strangers))
    sources = [*offers.values()]
    if (strangers != UNKNOWN).any():
        # Rows that the fit set aside are on offer, so a split has moved and set others aside.
        sources += _whole_datasets(fit_data, erased)
    for place, samples in wanted.items():
        own = offers[place]
        samples = _in_order(samples, own.samples, is_ordered=order.is_ordered)
        changes = batching if place < len(fit_data.train) else None
        then, now = without(samples, erased.samples), without(own.samples, erased.samples)
        if changes or not np.array_equal(then, now):
            loaders[place] = _view(loaders[place], own, sources, samples, changes, result)
    result.missing = without(result.missing, erased.samples)
    if any(
        new is not old for new, old in zip(loaders, [*fit_data.train, *fit_data.val], strict=False)
    ):
        result.data = _with_loaders(fit_data, loaders)
    return result


def _in_order(recorded: Numbers, today: Numbers, *, is_ordered: bool) -> Numbers:
    """How often a row is repeated is the set-up's own choice, so there today's list stands."""
    distinct = as_set(recorded)
    known = today[contains(distinct, today)]
    if is_ordered and len(distinct) == len(recorded) and len(as_set(known)) == len(known):
        return recorded
    return np.concatenate([known, without(distinct, as_set(known))])


def _whole_datasets(fit_data: FitData, erased: Erased) -> list[_Offer]:
    offers = []
    for catalogue in fit_data.catalogues:
        kept = np.flatnonzero(~catalogue.barred(erased))
        offers.append(_Offer(ConcatDataset(catalogue.rows.parts), kept, catalogue.numbers[kept]))
    return offers


def _view(
    loader: Any,
    own: _Offer,
    sources: list[_Offer],
    samples: Numbers,
    batching: dict[str, Any] | None,
    result: Arrangement,
) -> Any:
    """A loader of ``samples``, each from the loader's own dataset if that has it."""
    indices, datasets = own.indices_of(samples), [own.dataset]
    here = samples[indices >= 0]
    for source in (source for source in sources if source is not own):
        theirs = np.where(indices < 0, source.indices_of(samples), -1)
        if count := int(np.count_nonzero(theirs >= 0)):
            indices = np.where(theirs >= 0, theirs + sum(map(len, datasets)), indices)
            datasets.append(source.dataset)
            result.moved += count
    result.missing = union([result.missing, as_set(samples[indices < 0])])
    is_reordered = not np.array_equal(here, own.samples[contains(as_set(here), own.samples)])
    result.reordered |= is_reordered
    is_same_set = len(datasets) == 1 and len(here) == len(own.samples)
    if is_same_set and not (is_reordered or batching):
        return loader
    view = view_of(loader, datasets, indices[indices >= 0], batching or {})
    if view is None:
        raise UnlearnError(
            f"The loader's {counted(len(own.samples), 'row')} are not the recorded "
            f"{len(samples):,} in their order, and its sampler is a custom one, which cannot be "
            "given others. Build it from the recorded rows, as a recipe does with run.keeps and "
            "run.order."
        )
    return view


def _with_loaders(fit_data: FitData, loaders: list[Any]) -> FitData:
    arranged, count = copy.copy(fit_data), len(fit_data.train)
    arranged.is_arranged, arranged.train = True, loaders[:count]
    arranged.train_collection = collection_with(fit_data.train_collection, arranged.train)
    if loaders[count:]:
        arranged.val = loaders[count:]
        arranged.val_collection = collection_with(fit_data.val_collection, arranged.val)
    return arranged
