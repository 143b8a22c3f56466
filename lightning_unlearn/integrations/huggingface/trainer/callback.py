"""The callback for ``transformers.Trainer``."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.internals import calling_trainer, watch_preparations
from lightning_unlearn.integrations.huggingface.models import library
from lightning_unlearn.integrations.huggingface.trainer.attached import Attached
from lightning_unlearn.integrations.huggingface.trainer.source_rows import DocumentIds
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback
else:
    TrainerCallback = library("transformers").TrainerCallback


class HFLineageCallback(TrainerCallback):
    """Records what a ``transformers.Trainer`` trains on, and adds ``trainer.unlearn``.

    It leaves erased rows out of every fit, refuses weights that were exposed to them, and keeps
    track of the files that the Trainer saves. Pass it as ``Trainer(callbacks=[...])``.

    Args:
        store: The store's folder. By default, ``<output_dir>/unlearn``.
        name: The model's name in the store.
        ids: The training rows' ids, in any form that ``LineageCallback`` takes, such as a column.
            They name the rows as you pass them, before TRL shuffles or packs them. Rows that share
            an id are the chunks of one document.
        subjects: The people or other owners that the training rows belong to.
        val_ids: The ids of the rows in ``eval_dataset``.
        val_subjects: Their subjects.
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
        self._tracker = Tracker(store, name, IdColumns(ids, subjects, val_ids, val_subjects))
        self._training: Attached | None = None
        watch_preparations()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # The first release pickled it as "_tracking".
        self._tracker = vars(self).pop("_tracking", None) or self._tracker
        self._training = None
        watch_preparations()

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Its dataset alone still has the ids.
        if (trainer := calling_trainer()) is None:
            raise UnlearnError(
                "HFLineageCallback found no Trainer. Pass it as Trainer(callbacks=[...])."
            )
        if "unlearn" in vars(trainer):
            raise UnlearnError("This Trainer has two of HFLineageCallback. Keep one.")
        folder = self._tracker.folder or Path(args.output_dir) / "unlearn"
        id_columns = DocumentIds(**vars(self._tracker.id_columns))
        tracker = dataclasses.replace(self._tracker, folder=folder, id_columns=id_columns)
        vars(trainer).update(self._attach(trainer, tracker).methods())

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training is None or self._training.fit is None:
            raise UnlearnError(
                "HFLineageCallback was added after the Trainer was built, too late to leave erased "
                "rows out. Pass it as Trainer(callbacks=[...])."
            )
        self._training.fit.begin()

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training:
            self._training.saves.after_checkpoint()

    def _attach(self, trainer: Trainer, tracker: Tracker) -> Attached:
        return Attached(self, trainer, tracker)
