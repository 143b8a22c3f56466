"""Recording which samples a model saw."""

import os
from typing import Any

from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn.callbacks.base import LearnerCallback
from lightning_unlearn.store import Store


class LineageCallback(LearnerCallback):
    """Records every batch of a fit, and adds ``trainer.unlearn``.

    While nothing is erased, training gives the same weights with it as without it. Afterwards it
    leaves erased rows out of every fit, and refuses weights that were exposed to them.

    Args:
        store: The store's folder; by default ``<default_root_dir>/unlearn``.
        name: Tells this model from others in the store.
        ids: Each training row's id: a sequence, a column's name or a function of the dataset. By
            default the row's position. For an ``IterableDataset``, the name of a batch's field.
        subjects: The person or source, or several, behind each row. Given like ``ids``.
        val_ids: The ids of validation rows from another dataset. Given like ``ids``.
        val_subjects: Their subjects.

    Raises:
        UnlearnError: If ``store`` is no local path, or ``name`` is blank.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store | None = None,
        *,
        name: str = "model",
        ids: Any = None,
        subjects: Any = None,
        val_ids: Any = None,
        val_subjects: Any = None,
    ) -> None:
        super().__init__(Tracker(store, name, IdColumns(ids, subjects, val_ids, val_subjects)))

    @property
    def fit(self) -> Any:
        """What is recording, while the Trainer runs; otherwise None."""
        return self._hooks
