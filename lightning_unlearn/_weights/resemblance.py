"""Which recorded models some weights resemble, judged by their sketches.

Every model that is tuned from one base resembles every other. So what counts is not that the
weights are near a model, but that they are nearer to where its training ended than to its start.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from lightning_unlearn._weights.lora import adapters_of
from lightning_unlearn._weights.sketches import Change, changes_of, sketch_of, unpack_changes
from lightning_unlearn._weights.stored import member_states
from lightning_unlearn.store import Model, Store

# Log-likelihood ratios. Noise alone reaches the first about once in 20,000 times.
_DECISIVE, _DECISIVE_ALONE = 10.0, 15.0
# Relative distances. Four-bit rounding moves a tensor by about 0.1, and an unrelated one is at 1.4.
_NEAR, _SAME = 0.45, 1e-6
# A checkpoint, or an average of several models, has moved some way in the training's direction.
_LEANING_COSINE, _LEANING_DEVIATIONS = 0.25, 5.0
# Within this of the start, 16 bits may have rounded most of that away, and any share counts.
_ROUNDED = 0.01


@dataclass
class Resemblance:
    """One recorded training, and the given tensors that are near it, each with its sketch.

    Attributes:
        shares_start: Other given tensors are still as that training found them.
    """

    model: Model
    pairs: dict[str, tuple[np.ndarray, Change]] = field(default_factory=dict)
    shares_start: bool = False

    @property
    def is_likely(self) -> bool:
        """Whether they hold what that training changed."""
        each = self._evidence()
        return sum(each) > _DECISIVE or max(each, default=0) > _DECISIVE_ALONE

    @property
    def is_possible(self) -> bool:
        """Whether noise, or an adapter of an unknown kind, may be hiding that they do."""
        each = self._evidence()
        is_open = len(each) < len(self.pairs) or (bool(each) and sum(each) > -_DECISIVE)
        return (is_open and not self.shares_start) or self.is_likely or self._leans()

    @property
    def distance(self) -> float:
        pairs = self.pairs.values()
        return float(np.mean([_square(own - c.after) / _square(own) for own, c in pairs]))

    def without(self, names: Iterable[str]) -> "Resemblance":
        gone = set(names)
        return replace(self, pairs={n: pair for n, pair in self.pairs.items() if n not in gone})

    def lost_to(self, rival: "Resemblance") -> list[str]:
        """The tensors that ``rival`` explains clearly better, or has the very same values for."""
        common = [name for name in self.pairs if name in rival.pairs]
        ends = [(*self.pairs[name], rival.pairs[name][1]) for name in common]
        if not all(theirs.known for _, _, theirs in ends):
            return []
        if all(_is_same(ours.after, theirs.after) for _, ours, theirs in ends):
            return common if rival.model.id > self.model.id else []
        evidence = sum(_evidence(own, ours.after, theirs.after) for own, ours, theirs in ends)
        return common if evidence > _DECISIVE else []

    def _evidence(self) -> list[float]:
        return [_evidence(own, c.before, c.after) for own, c in self.pairs.values() if c.known]

    def _leans(self) -> bool:
        known = [(own, change) for own, change in self.pairs.values() if change.known]
        sums = sum(len(own) for own, _ in known)
        agreement = sum(len(own) * _cosine(own, change) for own, change in known)
        is_rounded = all(_square(own - c.before) < _ROUNDED**2 * _square(own) for own, c in known)
        least = 0 if is_rounded else _LEANING_COSINE * sums
        return agreement > max(least, _LEANING_DEVIATIONS * sums**0.5)


def resemblances(
    store: Store, corners: Iterable[tuple[str, Tensor]], start: str
) -> tuple[list[Resemblance], set[int]]:
    """The trainings that the tensors may come from, and the models that they clearly lack.

    ``start`` is the hash of all of the given weights.
    """
    given: dict[tuple[int, ...], list[tuple[str, np.ndarray]]] = defaultdict(list)
    for name, corner in corners:
        if (sketch := sketch_of(corner)) is not None and sketch.any():
            given[tuple(corner.shape)].append((name, sketch))
    found = []
    existed: dict[str, int] = {}
    for model, changes in _recorded_changes(store, start) if given else ():
        found.append(own := Resemblance(model))
        for name, sketch, change in _near_pairs(given, changes):
            if _is_same(sketch, change.before):
                existed[name] = min(model.id, existed.get(name, model.id))
                own.shares_start = True
            elif change.known or not _is_same(sketch, change.after):
                own.pairs[name] = sketch, change
    # What some model started from cannot have come from that one, or from a later one.
    found = [own.without(n for n in existed if existed[n] <= own.model.id) for own in found]
    possible = [own for own in found if own.is_possible]
    lacked = {own.model.id for own in found if own.pairs or own.shares_start}
    lacked -= {own.model.id for own in possible}
    return [
        own for own in possible if own.is_likely or lacked.isdisjoint(own.model.parents)
    ], lacked


def _recorded_changes(store: Store, start: str) -> Iterator[tuple[Model, list[Change]]]:
    models = store.records.models
    later = min((m.id for m in models.values() if m.recipe.get("start") == start), default=np.inf)
    sketched = {seen.model: seen.sketches for seen in store.records.sightings if seen.sketches}
    for model in (model for model in models.values() if model.id < later):
        if model.id in sketched:
            yield model, unpack_changes(store.journal.ledger.get(sketched[model.id]))
        else:
            # An ensemble, or a model of the first release, is known for as long as it has files.
            for begun, state, changed in member_states(store, model):
                yield model, changes_of(begun.corners, state, changed, adapters_of(model))


def _near_pairs(
    given: Mapping[tuple[int, ...], list[tuple[str, np.ndarray]]], changes: list[Change]
) -> Iterator[tuple[str, np.ndarray, Change]]:
    """Names play no part, since wrapping and merging change them."""
    for shape, named in given.items():
        if not (alike := [change for change in changes if change.shape == shape]):
            continue
        ours = np.array([sketch for _, sketch in named], np.float64)
        theirs = np.array([[c.after, c.before] for c in alike], np.float64).reshape(
            -1, ours.shape[1]
        )
        sizes = (ours**2).sum(1, keepdims=True)
        distances = (sizes + (theirs**2).sum(1) - 2 * ours @ theirs.T) / sizes
        # Short sketches come near each other by chance, so they have to come nearer.
        radius = min(_NEAR, 10 ** (-10 / ours.shape[1]))
        for (name, sketch), row in zip(named, distances, strict=True):
            if row.min() < radius**2:
                yield name, sketch, alike[row.argmin() // 2]


def _evidence(sketch: np.ndarray, other: np.ndarray, this: np.ndarray) -> float:
    """That it is ``this`` plus noise of any size, as against ``other`` plus noise."""
    floor = _SAME**2 * _square(sketch)
    ratio = max(_square(sketch - other), floor) / max(_square(sketch - this), floor)
    return len(sketch) / 2 * float(np.log(ratio))


def _cosine(sketch: np.ndarray, change: Change) -> float:
    """Weight decay and clipping both shrink a tensor, so its own direction is left out."""
    start = change.before.astype(np.float64)
    moved, trained = (
        step - start * (step @ start) / (_square(start) or 1)
        for step in (sketch - start, change.after - start)
    )
    return float(moved @ trained) / ((_square(moved) * _square(trained)) ** 0.5 or 1)


def _is_same(one: np.ndarray, other: np.ndarray) -> bool:
    return _square(one - other) <= _SAME**2 * _square(one)


def _square(vector: np.ndarray) -> float:
    return float(np.square(vector, dtype=np.float64).sum())
