"""What a loader's sampler does, done with the rows of one stage alone.

Striking the other rows from the sampler's own draws would not do, since those depend on every row.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers

Hashes = NDArray[np.uint64]
SAMPLER = "sampler"
"""The key of a model's ``recipe`` that holds the ``name`` of its sampling."""
_LEVELS_AN_OCTAVE = 16
_HEAVIEST = 2**24


def shuffled(hashes: Hashes, salt: np.uint64) -> Numbers:
    """An order of ``hashes`` in which no two change places when a third is taken out."""
    return np.argsort(_mixed(hashes ^ salt))


def _mixed(values: Hashes) -> Hashes:
    """SplitMix64's finaliser (Steele et al.), a bijection that makes each salt a new shuffle."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)


class Sampling:
    """Shuffling. ``draws`` is the length of an epoch, if that does not follow the rows.

    Attributes:
        name: That of a sampler which has a say in the batches.
        makes_batches: Its batches must stay whole, and so cannot be cut to a stage's budget.
        share: The recorded draws for each row in an epoch.
    """

    name: str | None = None
    makes_batches = False
    share = 1.0

    def __init__(self, draws: int | None = None, rows: int = 1) -> None:
        self._draws, self._rows = draws or rows, rows

    def check(self, indices: Numbers) -> None:
        """Raise unless it can be divided among shards of these rows."""

    def epoch(self, indices: Numbers, size: int, drop_last: bool) -> tuple[int, int]:
        """The visits and the batches of one epoch over these rows, without shards."""
        times, rest = divmod(self._draws, self._rows)
        visits = self._draws if rest or not times else times * len(indices)
        return visits, visits // size if drop_last else math.ceil(visits / size)

    def draws_from(self, indices: Numbers, hashes: Hashes, salt: np.uint64) -> bool:
        """Whether a pass over these rows would visit any."""
        return True

    def one_pass(self, indices: Numbers, hashes: Hashes, salt: np.uint64) -> list[Numbers]:
        """Its visits: in one piece, unless ``makes_batches``."""
        return [indices[shuffled(hashes, salt)]]


class WeightedSampling(Sampling):
    """A ``WeightedRandomSampler``.

    Weights count relative to the heaviest row at hand, and to within 2%. So weights from the sizes
    of the classes seldom change a stage when a row of another stage goes.
    """

    name = "WeightedRandomSampler"

    def __init__(self, sampler: Any, rows: int) -> None:
        super().__init__(sampler.num_samples, rows)
        self._weights = sampler.weights.numpy(force=True).astype(np.float64)
        self._replacement = sampler.replacement
        if self._weights.shape != (rows,):
            raise UnlearnError(
                f"The WeightedRandomSampler has {self._weights.size:,} weights, and the dataset "
                f"has {rows:,} rows. Give one weight for each row."
            )
        if len(bad := self._weights[~(np.isfinite(self._weights) & (self._weights >= 0))]):
            raise UnlearnError(
                f"The WeightedRandomSampler has the weight {bad[0]}. Give finite weights from 0 up."
            )

    def draws_from(self, indices: Numbers, hashes: Hashes, salt: np.uint64) -> bool:
        return bool(self._weights[indices].any())

    def one_pass(self, indices: Numbers, hashes: Hashes, salt: np.uint64) -> list[Numbers]:
        order = shuffled(hashes, salt)
        order = order[self._weights[indices[order]] > 0]
        if not len(order):
            return [NO_NUMBERS]
        rows, count = indices[order], len(indices)
        weights = self._weights[rows]
        levels = np.round(_LEVELS_AN_OCTAVE * np.log2(weights / weights.max()))
        # Whole numbers, whose sums are the same on every machine.
        weights = np.ceil(np.exp2(levels / _LEVELS_AN_OCTAVE) * _HEAVIEST)
        if self._replacement:
            # Evenly spaced draws give each row its expected visits, to within one.
            ends, first = np.cumsum(weights), int(salt) % _HEAVIEST / _HEAVIEST
            points = (np.arange(count) + first) * (ends[-1] / count)
            rows = rows.take(np.searchsorted(ends, points, side="right"), mode="clip")
        else:
            # The smallest of exponential keys (Efraimidis and Spirakis, 2006).
            keys = -np.log((_mixed(hashes[order] ^ ~salt) + 1.0) / 2.0**64) / weights
            rows = rows[np.argsort(keys)[: math.ceil(self.share * count)]]
        return [rows[shuffled(np.arange(len(rows), dtype=np.uint64), salt)]]
