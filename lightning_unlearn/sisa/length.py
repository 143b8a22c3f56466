"""How long shards train, and how many steps their schedulers take.

Some of that follows from the number of rows, which a deletion changes for every stage. So each such
figure is rounded to a quarter of an octave, and recorded. The rare request that moves one trains
all shards again.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

LENGTH = "length"
"""The key of a model's ``recipe`` that holds it."""
FREE_STEPS = 1000
"""The length of a schedule whose shape does not depend on its length."""
_MARKS_AN_OCTAVE = 4


@dataclass(frozen=True)
class Length:
    """Two that are equal train alike.

    Attributes:
        epochs: The ``max_epochs`` of a shard.
        share: How often each row is visited in one of those epochs.
        drawn_share: The same for an epoch of the loader, which ``max_steps`` does not stretch.
        plain_steps: About how many steps a fit without shards would take; 0 if it is not measured.
        schedule_steps: What ``estimated_stepping_batches`` reports in a shard.
        counts_steps: Whether schedulers that never asked for that take as many steps too.
    """

    epochs: int
    share: float = 1.0
    drawn_share: float = 1.0
    plain_steps: int = field(default=0, compare=False)
    schedule_steps: int = FREE_STEPS
    counts_steps: bool = False

    @classmethod
    def of(
        cls,
        *,
        max_epochs: int,
        max_steps: int,
        slices: int,
        steps_an_epoch: int,
        share: float = 1.0,
    ) -> "Length":
        """From the figures of a fit without shards. A limit of -1 is none."""
        share = _nearest_mark(share)
        passes = _nearest_mark(max_steps / steps_an_epoch) if max_steps > 0 else math.inf
        if 0 < max_epochs <= passes:
            return cls(max_epochs, share, share, _mark_below(max_epochs * steps_an_epoch))
        epochs = max(round(passes), slices)
        return cls(epochs, round(share * passes / epochs, 12), share, max_steps)

    @classmethod
    def recorded(cls, recipe: Mapping[str, Any]) -> "Length":
        """The first release measured nothing, and its models stay that way."""
        if LENGTH in recipe:
            return cls(**recipe[LENGTH])
        epochs = recipe["trainer"]["shaping"]["max_epochs"]
        return cls(epochs, schedule_steps=int(recipe["sisa"]["schedule_steps"]))

    @property
    def is_measured(self) -> bool:
        return self.plain_steps > 0

    def __str__(self) -> str:
        return (
            f"{self.epochs * self.share:.3g} passes over the rows and "
            f"{self.schedule_steps:,} scheduler steps"
        )


def _nearest_mark(value: float) -> float:
    mark = round(_MARKS_AN_OCTAVE * math.log2(value)) / _MARKS_AN_OCTAVE
    return float(f"{2**mark:.4g}")


def _mark_below(steps: int) -> int:
    """Never above ``steps``, since a decay that runs past its end can turn negative.

    The marks avoid powers of two, from which the first deletion would step down.
    """
    mark = (math.floor(_MARKS_AN_OCTAVE * math.log2(steps) - 0.5) + 0.5) / _MARKS_AN_OCTAVE
    return math.ceil(2**mark)
