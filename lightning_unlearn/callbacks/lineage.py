"""Recording which samples a model saw."""

import os
from typing import Any

from lightning_unlearn.callbacks.base import TrackingCallback
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.sisa.binding import bound_ensemble
from lightning_unlearn.store import Store
from lightning_unlearn.training.census import Naming
from lightning_unlearn.training.checkpoints import CheckpointWatch
from lightning_unlearn.training.guard import refuse_tainted, sources_of
from lightning_unlearn.training.recorded_fit import RecordedFit, RecordedFitCallback
from lightning_unlearn.training.settings import note_fit_end
from lightning_unlearn.training.stored_weights import state_of
from lightning_unlearn.training.tracking import Tracking


class LineageCallback(TrackingCallback, RecordedFitCallback):
    """Records every batch of a fit, and adds ``trainer.unlearn``.

    While nothing is erased, training gives the same weights with it as without it. Afterwards it
    leaves erased rows out of every fit, and refuses weights that were exposed to them.

    Args:
        store: The store's folder; by default ``<default_root_dir>/unlearn``.
        name: Tells this model from others in the store.
        ids: Each training row's id: a sequence, a column's name or a function of the dataset. By
            default the row's position. For an ``IterableDataset``, the name of a batch's field.
        subjects: The person or source, or several, behind each row. Given like ``ids``.
        val_ids, val_subjects: The same for validation rows from another dataset.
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
        super().__init__(Tracking(store, name, Naming(ids, subjects, val_ids, val_subjects)))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            if store := self.existing_store(trainer):
                CheckpointWatch.on(trainer, store)
            return
        if bound_ensemble(pl_module) is not None:
            raise UnlearnError(
                f"This {type(pl_module).__name__} answers with a SISA ensemble, which a plain fit "
                "cannot train. Fit a newly built module, or use SISACallback."
            )
        store = self.begin_fit(trainer, pl_module)
        self.fit = RecordedFit(store, self.tracking, trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        super().on_validation_start(trainer, pl_module)
        if self.fit is None:
            self._warn_if_tainted(trainer, pl_module)

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        self._warn_if_tainted(trainer, pl_module)

    def on_predict_start(self, trainer: Any, pl_module: Any) -> None:
        self._warn_if_tainted(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        note_fit_end(trainer)
        super().teardown(trainer, pl_module, stage)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        note_fit_end(trainer)
        super().on_exception(trainer, pl_module, exception)

    def _warn_if_tainted(self, trainer: Any, module: Any) -> None:
        # Only a warning: comparing the old model with the new one is a fair use of it.
        store = self.existing_store(trainer)
        if store and store.records.requests:
            models = {source.model for source in sources_of(store, state_of(module)).values()}
            try:
                refuse_tainted(store, models, "These weights")
            except UnlearnError as error:
                warn(str(error))
