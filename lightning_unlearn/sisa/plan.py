"""Where each sample goes, and the batches of each stage.

All of it follows from the seed and the ids. No sample's place depends on another sample, and no
stage depends on a later slice, so deleting a sample changes nothing before its slice.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count, islice, zip_longest
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
from lightning.pytorch import Trainer
from numpy.typing import NDArray

from lightning_unlearn._arguments import whole_number
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.sisa.ensemble import Aggregate, check_aggregate
from lightning_unlearn.sisa.length import FREE_STEPS
from lightning_unlearn.sisa.sampling import Hashes, Sampling, shuffled
from lightning_unlearn.sisa.stage import Stage
from lightning_unlearn.store.ids import encoded, hash_each, pages_of
from lightning_unlearn.store.numbers import Numbers

KIND = "sisa"
Reusing = Literal["interrupted", "unchanged", "append", "nothing"]


@dataclass
class Sharding:
    shards: int
    slices: int = 1
    seed: int = 0
    schedule_steps: int = FREE_STEPS
    aggregate: Aggregate = "mean"
    erasure_risk: Any = None
    reuse: Reusing = "interrupted"
    data_parallel: bool = False
    processes: int = 1
    """How many train one shard together."""
    single: Any = None
    """The ``Single`` model that is made from the members, if there is one."""

    def __post_init__(self) -> None:
        for name, least in (("shards", 1), ("slices", 1), ("seed", 0), ("schedule_steps", 1)):
            setattr(self, name, whole_number(name, getattr(self, name), least))
        check_aggregate(self.aggregate)
        if self.reuse not in (options := get_args(Reusing)):
            raise UnlearnError(f"reuse={self.reuse!r} is not an option. Use {some(options)}.")

    def on(self, trainer: Trainer) -> "Sharding":
        return replace(self, processes=trainer.world_size if self.data_parallel else 1)

    @property
    def shaping(self) -> dict[str, int]:
        """The settings that decide the weights."""
        names = ("shards", "slices", "seed", "schedule_steps", "processes")
        return {name: getattr(self, name) for name in names}


def hashes_of(seed: int, purpose: str, texts: Iterable[str]) -> Hashes:
    start = hashlib.blake2b(f"{seed}\0{purpose}\0".encode(), digest_size=8)
    return np.frombuffer(hash_each(start, map(encoded, pages_of(texts))), "<u8")


def place(
    sharding: Sharding,
    ids: Sequence[str],
    subjects: Sequence[list[str]],
    risks: Sequence[Any] | None,
) -> tuple[Numbers, Numbers]:
    """Each row's shard and slice: its subject's if it has exactly one, else its own."""
    hashes = hashes_of(sharding.seed, "place", _keys(ids, subjects))
    shards = (hashes & np.uint64(0xFFFFFFFF)).astype(np.int64) % sharding.shards
    if risks is None:
        return shards, (hashes >> np.uint64(32)).astype(np.int64) % sharding.slices
    slices = (_checked(risks, _keys(ids, subjects)) * sharding.slices).astype(np.int64)
    return shards, np.minimum(slices, sharding.slices - 1)


def _keys(ids: Sequence[str], subjects: Sequence[list[str]]) -> Iterator[str]:
    for text, names in zip_longest(ids, subjects):
        yield f"subject:{names[0]}" if names and len(names) == 1 else f"id:{text}"


def _checked(risks: Sequence[Any], keys: Iterable[str]) -> NDArray[np.float64]:
    seen: dict[str, float] = {}
    for key, given in zip(keys, risks, strict=True):
        risk = given.item() if hasattr(given, "item") else given
        kind, _, name = key.partition(":")
        if not isinstance(risk, Real) or not 0 <= float(risk) <= 1:
            raise UnlearnError(
                f"erasure_risk is {risk!r} for {kind} {name!r}. Give a number from 0 to 1."
            )
        if kind == "subject" and seen.setdefault(key, float(risk)) != risk:
            raise UnlearnError(
                f"erasure_risk is both {seen[key]} and {risk} for the subject {name!r}, whose rows "
                "must share a slice. Give them all one risk."
            )
    return np.fromiter(map(float, risks), np.float64, len(risks))


def stage_ends(epochs: int, slices: int) -> list[int]:
    """The epoch at which each stage ends: later stages have more data, and so more epochs."""
    ends = [0]
    for stage in range(1, slices + 1):
        even = round(epochs * stage * (stage + 1) / (slices * (slices + 1)))
        ends.append(min(max(even, ends[-1] + 1), epochs - (slices - stage)))
    return ends[1:]


@dataclass
class Batching:
    """``size`` is that of all ranks together. ``one_pass`` visits each row exactly once.

    ``share`` is how often a row is visited in an epoch.
    """

    epochs: int
    size: int
    drop_last: bool
    one_pass: bool = False
    share: float = 1.0
    sampling: Sampling = field(default_factory=Sampling)


@dataclass
class _Budget:
    first_epoch: int
    epochs: int
    per_epoch: int


class ShardPlan:
    """The stages of one shard. Stage ``r`` trains on slices 0 to ``r``.

    A slice beyond the sharding's was appended. Its stage is a short fit of its own, which starts
    from the shard's finished weights, and mixes the new rows with as many old ones.

    Args:
        indices: Where the shard's rows are in the loader's dataset.
        slices: The slice of each.
        ids: The id of each.
    """

    def __init__(
        self,
        sharding: Sharding,
        batching: Batching,
        shard: int,
        indices: Numbers,
        slices: Numbers,
        ids: Sequence[str],
    ) -> None:
        self.shard, self._sharding, self._batching = shard, sharding, batching
        self._indices, self._slices = indices, slices
        self._hashes = hashes_of(sharding.seed, "order", ids)
        self._appended: list[int] = np.unique(slices[slices >= sharding.slices]).tolist()
        self._whole_batches: dict[int, list[list[Numbers]]] = {}
        self._budgets = self._share_out() | self._appended_budgets()

    @property
    def stages(self) -> list[int]:
        """Those with any data: an empty first slice has no stage."""
        return list(self._budgets)

    def members(self, stage: int) -> Numbers:
        return self._indices[self._slices <= stage]

    def visits(self, stage: int) -> int:
        if self._batching.sampling.makes_batches:
            return sum(map(len, chain.from_iterable(self._epochs(stage))))
        return self._budgets[stage].epochs * self._budgets[stage].per_epoch

    def stage(self, stage: int) -> Stage:
        budget, is_last = self._budgets[stage], stage >= self._sharding.slices - 1
        one_pass = math.ceil(len(self._pool(stage, self._salt(stage, 0))) / budget.per_epoch)
        return Stage(
            seed=int(self._salt(stage, "seed")) >> 2,
            first_epoch=budget.first_epoch,
            epochs=self._epochs(stage),
            min_epochs=budget.first_epoch
            + (min(one_pass, budget.epochs) if is_last else budget.epochs),
            is_last=is_last,
            is_appended=stage in self._appended,
        )

    def _epochs(self, stage: int) -> list[list[Numbers]]:
        budget, size, passes = self._budgets[stage], self._batching.size, self._passes(stage)
        if not self._batching.sampling.makes_batches:
            pieces, missing = [], self.visits(stage)
            while missing > 0:
                pieces += next(passes)
                missing -= len(pieces[-1])
            order = np.concatenate(pieces)[: self.visits(stage)]
            epochs = order.reshape(budget.epochs, budget.per_epoch)
            return [[epoch[i : i + size] for i in range(0, len(epoch), size)] for epoch in epochs]
        if stage not in self._whole_batches:
            first = next(passes)
            steps = math.ceil(budget.per_epoch * len(first) / sum(map(len, first)))
            batches = chain(first, chain.from_iterable(passes))
            self._whole_batches[stage] = [[*islice(batches, steps)] for _ in range(budget.epochs)]
        return self._whole_batches[stage]

    def _passes(self, stage: int) -> Iterator[list[Numbers]]:
        sampling = self._batching.sampling
        for number in count():
            salt = self._salt(stage, number)
            for rows in (self._pool(stage, salt), np.flatnonzero(self._slices <= stage)):
                pieces = sampling.one_pass(self._indices[rows], self._hashes[rows], salt)
                if any(map(len, pieces)):
                    yield pieces
                    break
            else:
                raise UnlearnError(
                    f"The sampler {sampling.name} drew nothing from the {len(rows):,} rows of "
                    f"shard {self.shard}, slice {stage}. Use fewer shards or slices."
                )

    def _pool(self, stage: int, salt: np.uint64) -> Numbers:
        """The places of the rows that one pass draws from."""
        if stage not in self._appended:
            return np.flatnonzero(self._slices <= stage)
        new, old = np.flatnonzero(self._slices == stage), np.flatnonzero(self._slices < stage)
        # A few rows are filled up to a whole batch, or each step would follow them alone.
        recalled = max(len(new), self._batching.size - len(new))
        return np.concatenate([new, old[shuffled(self._hashes[old], ~salt)[:recalled]]])

    def _salt(self, stage: int, purpose: object) -> np.uint64:
        """Appended parts count without gaps, since one that loses all its rows never existed."""
        sharding = self._sharding
        if stage in self._appended:
            stage = sharding.slices + self._appended.index(stage)
        label = f"{min(self.shard, sharding.shards)}/{stage}/{purpose}"
        return np.uint64(hashes_of(sharding.seed, "stage", [label])[0])

    def _has_draws(self, stage: int) -> bool:
        rows, salt = self._slices <= stage, self._salt(stage, 0)
        draws_from = self._batching.sampling.draws_from
        return bool(rows.any()) and draws_from(self._indices[rows], self._hashes[rows], salt)

    def _share_out(self) -> dict[int, _Budget]:
        """Visits for each stage, from the sizes of the slices so far.

        After stage r (from 1) a shard of n samples so far has had E·n·(r+1)/(R+1) visits. With even
        slices that is the paper's 2E/(R+1) passes a stage, and for any slices it ends at E·n.
        """
        batching, slices = self._batching, self._sharding.slices
        sizes = np.cumsum(np.bincount(self._slices, minlength=slices)).tolist()
        if batching.one_pass:
            return {0: _Budget(0, 1, sizes[0])} if sizes[0] else {}
        passes = batching.epochs * batching.share
        budgets: dict[int, _Budget] = {}
        spent = first_epoch = 0
        for stage, end in enumerate(stage_ends(batching.epochs, slices)):
            if not (budgets or self._has_draws(stage)):
                continue
            epochs, size = end - first_epoch, sizes[stage]
            due = passes * size * (stage + 2) / (slices + 1) - spent
            # Each stage visits all its rows, unless the whole fit is too short for that.
            least = math.ceil(size / epochs) if passes >= slices else 1
            budgets[stage] = _Budget(first_epoch, epochs, self._in_batches(due / epochs, least))
            spent, first_epoch = spent + epochs * budgets[stage].per_epoch, end
        return budgets

    def _appended_budgets(self) -> dict[int, _Budget]:
        epochs, budgets = self._batching.epochs, {}
        for stage in filter(self._has_draws, self._appended):
            rows = len(self._pool(stage, self._salt(stage, 0)))
            per_epoch = self._in_batches(self._batching.share * rows, math.ceil(rows / epochs))
            budgets[stage] = _Budget(0, epochs, per_epoch)
        return budgets

    def _in_batches(self, due: float, least: int) -> int:
        """An epoch's visits, near to those that are due."""
        size = self._batching.size
        if self._batching.sampling.makes_batches:
            return max(round(due), least)
        if self._batching.drop_last:
            return max(round(due / size), math.ceil(least / size)) * size
        visits = max(round(due), least)
        # BatchNorm cannot train on a last batch of one, on any rank.
        smallest = min(2 * self._sharding.processes, size)
        return visits + (max(smallest - visits % size, 0) if visits % size else 0)
