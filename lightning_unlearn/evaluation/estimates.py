"""Means with bootstrap resamples, drawn alike for every model so that gaps are paired."""

from dataclasses import dataclass

import numpy as np

_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Estimate:
    """One quantity for every model."""

    values: np.ndarray
    """A value a model; NaN where it has none."""
    draws: np.ndarray | None = None
    """The same on each resample of the data: a row a resample, a column a model."""
    samples: int = 0

    def mean(self, rows: list[int]) -> "Estimate":
        """The mean over some of the models, as an estimate of one value."""
        draws = None if self.draws is None else self.draws[:, rows].mean(1)
        return Estimate(self.values[rows].mean(), draws, self.samples)

    def gap(self, rows: list[int], references: list[int]) -> "Estimate":
        one, other = self.mean(rows), self.mean(references)
        draws = None if one.draws is None else one.draws - other.draws
        return Estimate(one.values - other.values, draws, self.samples)

    def interval(self, level: float) -> tuple[float, float] | None:
        if self.draws is None or self.samples < 2:
            return None
        low, high = np.quantile(self.draws, [level / 2, 1 - level / 2])
        return float(low), float(high)


@dataclass(frozen=True)
class Bootstrap:
    resamples: int = 1000
    seed: int = 0

    def mean(
        self, values: np.ndarray, weight: np.ndarray | None = None, stream: int = 0
    ) -> Estimate:
        """The weighted mean of each row. Independent sets need different ``stream`` numbers."""
        size = values.shape[1]
        weight = np.ones(size) if weight is None else weight
        columns = np.vstack([values * weight, weight]).T
        generator = np.random.default_rng([self.seed, stream])
        step, sums = max(1, _CELLS_AT_ONCE // size), []
        for done in range(0, self.resamples, step):
            picks = generator.integers(size, size=(min(step, self.resamples - done), size))
            counts = np.array([np.bincount(row, minlength=size) for row in picks], dtype=float)
            sums.append(counts @ columns)
        totals = np.vstack(sums)
        means = np.average(values, axis=1, weights=weight)
        # A resample that drew only weightless samples says nothing, so it repeats the mean.
        draws = np.tile(means, (len(totals), 1))
        np.divide(totals[:, :-1], totals[:, -1:], out=draws, where=totals[:, -1:] > 0)
        return Estimate(means, draws, size)
