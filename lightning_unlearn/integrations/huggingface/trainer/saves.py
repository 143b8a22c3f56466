"""Keeping track of what a Trainer writes and uploads."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn.integrations.huggingface.exports import (
    models_behind,
    recorded_save,
    sight_as_loaded,
)
from lightning_unlearn.integrations.huggingface.models import is_peft, model_of

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached


class Saves:
    """``unrecorded`` holds the Trainer's own methods, which these stand in for."""

    def __init__(self, attached: Attached) -> None:
        self._attached, self._trainer = attached, attached.trainer
        self.unrecorded = {name: getattr(self._trainer, name) for name in self.methods()}
        self._last_folder = Path()

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {"save_model": self.save_model}

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not self._trainer.is_world_process_zero():
            self.unrecorded["save_model"](output_dir, *args, **kwargs)
            return
        fit, model = self._attached.fit, model_of(self._trainer)
        folder = self._last_folder = Path(output_dir or str(self._trainer.args.output_dir))
        if fit:
            fit.note_progress()
        store = fit.store if fit else self._attached.existing_store()
        origins = [fit.model] if fit else models_behind(store, model) if store else []
        with recorded_save(store, origins, model, folder):
            self.unrecorded["save_model"](output_dir, *args, **kwargs)
        if store and not (fit or is_peft(model)):
            sight_as_loaded(store, origins, model)

    def after_checkpoint(self) -> None:
        """An optimiser's moments are sums of the samples' gradients."""
        fit, file = self._attached.fit, self._last_folder / "optimizer.pt"
        # With save_only_model, the file would be an earlier fit's.
        is_written = (
            self._trainer.is_world_process_zero() and not self._trainer.args.save_only_model
        )
        if fit and is_written and file.is_file():
            fit.store.artifacts.add(file, fit.model)
