"""Training in shards and slices, so that a deletion retrains little."""

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from lightning_unlearn._data.catalogue import IndexedIdColumns
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn.callbacks.base import LearnerCallback
from lightning_unlearn.sisa.ensemble import Aggregate
from lightning_unlearn.sisa.plan import Reusing, Sharding
from lightning_unlearn.sisa.single import Single, Way
from lightning_unlearn.store import Store


class SISACallback(LearnerCallback):
    """Makes ``trainer.fit`` train one isolated model a shard, with a checkpoint a slice.

    It records all that ``LineageCallback`` does, and takes the same arguments. After the fit the
    module answers with the ensemble.

    Args:
        shards: More make a deletion cheaper, and cost accuracy and inference time.
        slices: More make a deletion cheaper, and cost disk. At most ``max_epochs``.
        seed: With the ids, it decides each sample's place and all randomness in training.
        aggregate: ``"mean"``, ``"probs"``, ``"vote"`` or a function; see ``ShardEnsemble``.
        erasure_risk: Each row's chance of deletion from 0 to 1, given like ``ids``. A row goes to
            slice ``floor(risk * slices)``, so likely deletions are the cheapest.
        model_factory: Builds a new module, for one that cannot be copied.
        reuse: Which stages of the name's last fit a new one keeps. ``"interrupted"`` resumes a fit
            that did not finish; ``"unchanged"`` also takes in new rows, and trains only the shards
            that get some; ``"append"`` trains new rows in new last slices, and nothing else;
            ``"nothing"`` starts again.
        data_parallel: Under DDP, train each shard on all ranks together, instead of giving each
            rank whole shards. The weights then depend on the number of ranks.
        schedule_steps: What ``trainer.estimated_stepping_batches`` reports inside a shard. The
            default gives way to the fit's own length, rounded, for a schedule that counts steps.
        single: Also make one model from the members, for ``load(store, model, single=True)``.
            ``"average"`` averages their weights; ``"distil"`` then trains that average to give the
            ensemble's outputs. Every request makes it again.
        distil_epochs: How often distilling passes over the rows.
        distil_lr: The first learning rate of distilling, which uses Adam and a cosine schedule.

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
        aggregate: Aggregate = "mean",
        erasure_risk: Any = None,
        model_factory: Callable[[], nn.Module] | None = None,
        name: str = "model",
        ids: Any = None,
        subjects: Any = None,
        val_ids: Any = None,
        val_subjects: Any = None,
        reuse: Reusing = "interrupted",
        data_parallel: bool = False,
        schedule_steps: int = 1000,
        single: Way | None = None,
        distil_epochs: int = 1,
        distil_lr: float = 1e-3,
    ) -> None:
        sharding = Sharding(
            shards, slices, seed, schedule_steps, aggregate, erasure_risk, reuse, data_parallel
        )
        sharding.single = Single.asked(single, distil_epochs, distil_lr)
        id_columns = IndexedIdColumns(ids, subjects, val_ids, val_subjects)
        super().__init__(Tracker(store, name, id_columns, sharding, model_factory))
