"""Choosing the held-out samples that show whether a model still works."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lightning_unlearn.functional.batches import Batch, count_rows, pick_rows
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.scorer import Scorer, Scores
from lightning_unlearn.methods._approximate.sets import SampleSet

_WATCHED = 2000
_WATCHED_IF_COSTLY = 256
_ENOUGH_OF_A_CLASS = 100
_MOST_GROUPS = 100
_SEARCHED = 20_000
_SURELY_NO_CHANCE = 25
"""A class with fewer erased samples may be missing from a part of the retained data by chance."""


@dataclass(frozen=True)
class Watched:
    """A random draw of samples, followed by more samples of its rare classes.

    Attributes:
        drawn: The number of rows in the random draw. Only those count in a mean.
    """

    batches: list[Batch]
    drawn: int


def choose_watched(source: SampleSet, scorer: Scorer, forget: Scores, *, costly: bool) -> Watched:
    stream = source.read(_SEARCHED)
    batches, drawn = [], 0
    for batch in stream:
        batches.append(batch)
        if (drawn := drawn + count_rows(batch)) >= (_WATCHED_IF_COSTLY if costly else _WATCHED):
            batches += _of_rare_classes(stream, scorer, batches, forget.present())
            break
    return Watched(batches, drawn)


def removed_classes(context: Context, scorer: Scorer, forget: Scores, *, meant: bool) -> Tensor:
    """The forget set's classes that no retained sample has. ``meant``: the goal says so too."""
    classes = forget.present()
    if not context.has_retain:
        return classes if meant else classes[:0]
    counts, read = forget.have(classes).sum(0), 0
    limit = _SEARCHED if context.retains_all else _WATCHED
    for batch in context.retain.read(limit) if len(classes) else ():
        absent = ~scorer.score([batch]).have(classes).any(0)
        classes, counts, read = classes[absent], counts[absent], read + count_rows(batch)
        if not len(classes):
            break
    is_sure = meant or (context.retains_all and read < limit)
    return classes if is_sure else classes[counts >= _SURELY_NO_CHANCE]


def rows_where(batches: Sequence[Batch], chosen: Tensor) -> list[Batch]:
    """The batches with only the chosen rows, of which ``chosen`` has a flag for each."""
    pairs = zip(batches, chosen.split([count_rows(batch) for batch in batches]), strict=True)
    return [pick_rows(b, mask.nonzero().flatten().tolist()) for b, mask in pairs if mask.any()]


def cut(batches: Sequence[Batch], size: int) -> list[Batch]:
    """The same rows in batches of at most ``size``."""
    parts = (torch.arange(n).tensor_split(-(-n // size)) for n in map(count_rows, batches))
    return [
        pick_rows(b, rows.tolist()) for b, own in zip(batches, parts, strict=True) for rows in own
    ]


def losses_of_like_batches(
    scorer: Scorer, forget: Sequence[Batch], unseen: Sequence[Batch]
) -> Tensor:
    """For each forget row, the median loss of unseen batches as large as its own."""
    sizes, medians = [count_rows(batch) for batch in forget], {}
    for size in set(sizes):
        groups = [
            pick_rows(batch, range(start, start + size))
            for batch in unseen
            for start in range(0, count_rows(batch) - size + 1, size)
        ]
        medians[size] = scorer.roughly(groups[:_MOST_GROUPS]).loss.nanmedian()
    return torch.cat([medians[size].expand(size) for size in sizes])


def _of_rare_classes(
    rest: Iterator[Batch], scorer: Scorer, drawn: list[Batch], also: Tensor
) -> list[Batch]:
    if not len(also):
        return []
    scores = scorer.score(drawn)
    classes = torch.cat([scores.present(), also]).unique()
    counts = scores.have(classes).sum(0)
    is_rare = counts < min(_ENOUGH_OF_A_CLASS, len(scores) / len(classes) / 2)
    classes, counts = classes[is_rare], counts[is_rare]
    found: list[Batch] = []
    for batch in rest:
        added = sum(count_rows(each) for each in found)
        if (counts >= _ENOUGH_OF_A_CLASS).all() or added >= _WATCHED:
            break
        members = scorer.score([batch]).have(classes) & (counts < _ENOUGH_OF_A_CLASS)
        found += rows_where([batch], members.any(1))
        counts += members.sum(0)
    return found
