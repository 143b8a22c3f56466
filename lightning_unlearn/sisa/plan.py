"""Where each sample goes, and the batches of each stage.

All of it follows from the seed and the ids. No sample's place depends on another sample, and no
stage depends on a later slice, so deleting a sample changes nothing before its slice.
"""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
from lightning.pytorch import Trainer
from numpy.typing import NDArray

from lightning_unlearn._arguments import whole_number
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.sisa.ensemble import Aggregate, check_aggregate
from lightning_unlearn.sisa.stage import Stage
from lightning_unlearn.store.ids import encoded, hash_each, pages_of
from lightning_unlearn.store.numbers import Numbers

KIND = "sisa"
Hashes = NDArray[np.uint64]
Reusing = Literal["interrupted", "unchanged", "nothing"]


@dataclass
class Sharding:
    shards: int
    slices: int = 1
    seed: int = 0
    schedule_steps: int = 1000
    aggregate: Aggregate = "mean"
    erasure_risk: Any = None
    reuse: Reusing = "interrupted"
    data_parallel: bool = False
    processes: int = 1
    """How many train one shard together."""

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
    """``size`` is that of all ranks together. ``one_pass`` visits each row exactly once."""

    epochs: int
    size: int
    drop_last: bool
    one_pass: bool = False


@dataclass
class _Budget:
    first_epoch: int
    epochs: int
    per_epoch: int


class ShardPlan:
    """The stages of one shard. Stage ``r`` trains on slices 0 to ``r``.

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
        self._budgets = self._share_out()

    @property
    def stages(self) -> list[int]:
        """Those with any data: an empty first slice has no stage."""
        return list(self._budgets)

    def members(self, stage: int) -> Numbers:
        return self._indices[self._slices <= stage]

    def visits(self, stage: int) -> int:
        return self._budgets[stage].epochs * self._budgets[stage].per_epoch

    def stage(self, stage: int) -> Stage:
        budget, size = self._budgets[stage], self._batching.size
        members, hashes = self.members(stage), self._hashes[self._slices <= stage]
        passes = math.ceil(self.visits(stage) / len(members))
        labels = [f"{self.shard}/{stage}/{label}" for label in ("seed", *range(passes))]
        seed, *salts = hashes_of(self._sharding.seed, "stage", labels)
        order = np.concatenate([members[np.argsort(_mixed(hashes ^ salt))] for salt in salts])
        epochs = order[: self.visits(stage)].reshape(budget.epochs, budget.per_epoch)
        is_last = stage == self._sharding.slices - 1
        needed = math.ceil(len(members) / budget.per_epoch) if is_last else budget.epochs
        return Stage(
            seed=int(seed) >> 2,
            first_epoch=budget.first_epoch,
            epochs=[[epoch[i : i + size] for i in range(0, len(epoch), size)] for epoch in epochs],
            min_epochs=budget.first_epoch + needed,
            is_last=is_last,
        )

    def _share_out(self) -> dict[int, _Budget]:
        """Visits for each stage, from the sizes of the slices so far.

        After stage r (from 1) a shard of n samples so far has had E·n·(r+1)/(R+1) visits. With even
        slices that is the paper's 2E/(R+1) passes a stage, and for any slices it ends at E·n.
        """
        batching, slices = self._batching, self._sharding.slices
        sizes = np.cumsum(np.bincount(self._slices, minlength=slices)).tolist()
        if batching.one_pass:
            return {0: _Budget(0, 1, sizes[0])} if sizes[0] else {}
        # BatchNorm cannot train on a last batch of one, on any rank.
        least = min(2 * self._sharding.processes, batching.size)
        budgets, spent, first_epoch = {}, 0, 0
        for stage, end in enumerate(stage_ends(batching.epochs, slices)):
            if not (size := sizes[stage]):
                continue
            epochs = end - first_epoch
            due = batching.epochs * size * (stage + 2) / (slices + 1) - spent
            one_pass = math.ceil(size / epochs)
            if batching.drop_last:
                batches = max(
                    round(due / epochs / batching.size), math.ceil(one_pass / batching.size)
                )
                per_epoch = batches * batching.size
            else:
                per_epoch = max(round(due / epochs), one_pass)
                if last := per_epoch % batching.size:
                    per_epoch += max(least - last, 0)
            budgets[stage] = _Budget(first_epoch, epochs, per_epoch)
            spent, first_epoch = spent + epochs * per_epoch, end
        return budgets


def _mixed(values: Hashes) -> Hashes:
    """SplitMix64's finaliser (Steele et al.), a bijection that makes each salt a new shuffle."""
    values = (values ^ values >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ values >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return values ^ values >> np.uint64(31)
