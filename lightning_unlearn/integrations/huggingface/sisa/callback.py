"""The callback for SISA under ``transformers.Trainer``."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, Literal

from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.huggingface.sisa.attached import ShardedAttached
from lightning_unlearn.integrations.huggingface.trainer.callback import HFLineageCallback
from lightning_unlearn.sisa.plan import Sharding
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from transformers import Trainer

_REUSE = ("interrupted", "unchanged", "nothing")


class HFSISACallback(HFLineageCallback):
    """Makes ``trainer.train`` train one LoRA adapter a shard, and merge them into the model's own.

    ``trainer.model`` stays an ordinary ``PeftModel`` with one adapter, and ``trainer.unlearn``
    trains only the shards that held the rows. It records all that ``HFLineageCallback`` does, and
    takes the same arguments.

    Args:
        shards: More make a deletion cheaper, and cost quality.
        slices: More make a deletion cheaper, by up to a half, and cost disk.
        seed: With the ids, it decides each sample's place and all randomness in training.
        erasure_risk: Each row's chance of deletion from 0 to 1, given like ``ids``. A row goes to
            slice ``floor(risk * slices)``, so likely deletions are the cheapest.
        reuse: Which stages of the name's last fit a new one keeps. ``"interrupted"`` resumes a fit
            that did not finish; ``"unchanged"`` also takes in new rows, and trains only the shards
            that get some; ``"nothing"`` starts again.

    Raises:
        UnlearnError: If a number or an option is not valid.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        shards: int,
        slices: int = 1,
        seed: int = 0,
        erasure_risk: Any = None,
        name: str = "model",
        ids: Any = None,
        subjects: Any = None,
        val_ids: Any = None,
        val_subjects: Any = None,
        reuse: Literal["interrupted", "unchanged", "nothing"] = "interrupted",
    ) -> None:
        super().__init__(
            store, name=name, ids=ids, subjects=subjects, val_ids=val_ids, val_subjects=val_subjects
        )
        if reuse not in _REUSE:
            raise UnlearnError(f"reuse={reuse!r} is not an option. Use {some(_REUSE)}.")
        self._tracker.sharding = Sharding(
            shards, slices, seed, erasure_risk=erasure_risk, reuse=reuse, data_parallel=True
        )

    def _attach(self, trainer: Trainer, tracker: Tracker) -> ShardedAttached:
        return ShardedAttached(self, trainer, tracker)
