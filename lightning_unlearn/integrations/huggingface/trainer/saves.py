"""Keeping track of what a Trainer writes and uploads."""

from __future__ import annotations

import filecmp
import glob
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface import model_cards
from lightning_unlearn.integrations.huggingface.internals import ignoring_in_uploads
from lightning_unlearn.integrations.huggingface.models import is_peft, model_of
from lightning_unlearn.integrations.huggingface.saved_files import (
    Origins,
    origins_of,
    record_file,
    recorded_save,
    sight_as_loaded,
)
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SourceRows
from lightning_unlearn.methods._approximate.pretrained import weight_files
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached

_HUB = "hf://"
_HUB_NOTE = (
    "Weights that saw the samples were pushed to the Hugging Face Hub, where no purge reaches. A "
    "later push leaves them in the history, so delete the repository, or push and then squash it."
)
_ARROW_NOTE = (
    "The dataset is read from Arrow files, which keep erased rows even after filter or select, as "
    "do the caches of map beside them. save_without_erased finds and purges those."
)


class Saves:
    """``unrecorded`` holds the Trainer's own methods, which these stand in for."""

    def __init__(self, attached: Attached) -> None:
        self._attached, self._trainer = attached, attached.trainer
        self.unrecorded = {name: getattr(self._trainer, name) for name in self.methods()}
        self._last_folder = Path()
        self._last: tuple[Store, Origins] | None = None

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {"save_model": self.save_model, "push_to_hub": self.push_to_hub}

    def before_training(self, store: Store) -> None:
        model_cards.drop_quotes(model_of(self._trainer), store)

    def save_model(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        if not self._trainer.is_world_process_zero():
            self.unrecorded["save_model"](output_dir, *args, **kwargs)
            return
        fit, model = self._attached.fit, model_of(self._trainer)
        folder = self._last_folder = Path(output_dir or str(self._trainer.args.output_dir))
        if fit:
            fit.note_progress()
        origins = Origins([])
        if store := fit.store if fit else self._attached.existing_store():
            origins = Origins([fit.model]) if fit else origins_of(store, model)
            model_cards.drop_quotes(model, store)
            self._last = store, origins
        with recorded_save(store, origins, model, folder):
            self.unrecorded["save_model"](output_dir, *args, **kwargs)
        if store and not (fit or is_peft(model)):
            sight_as_loaded(store, origins, model)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        """It saves through ``save_model``, and then uploads all of ``output_dir``."""
        with self.keeping_store_private():
            try:
                return self.unrecorded["push_to_hub"](*args, **kwargs)
            finally:
                # An upload that failed may have sent some of the files.
                self._record_push()

    def keeping_store_private(self) -> AbstractContextManager[None]:
        """By default the store lies in ``output_dir``, and its keys must stay secret."""
        store = self._attached.folder.resolve()
        output = Path(str(self._trainer.args.output_dir)).resolve()
        if store == output:
            raise UnlearnError(
                f"Pushing to the Hub uploads all of {output}, which is the store, whose keys must "
                "stay secret. Give output_dir or store= a folder of its own."
            )
        if not store.is_relative_to(output):
            return nullcontext()
        return ignoring_in_uploads(f"{glob.escape(store.relative_to(output).as_posix())}/*")

    def after_checkpoint(self) -> None:
        args, fit = self._trainer.args, self._attached.fit
        if not (fit and self._trainer.is_world_process_zero()):
            return
        # An optimiser's moments are sums of the samples' gradients. With save_only_model, the
        # file would be an earlier fit's.
        if not args.save_only_model and (file := self._last_folder / "optimizer.pt").is_file():
            fit.store.artifacts.add(file, fit.model)
        if args.push_to_hub and args.hub_strategy != "end":
            self._record_push()
            # It uploads from copies in output_dir.
            for file in (
                f for own in (False, True) for f in weight_files(self._last_folder, adapter=own)
            ):
                copy = Path(str(args.output_dir), file.name)
                if copy.is_file() and filecmp.cmp(file, copy, shallow=False):
                    record_file(fit.store, Origins([fit.model]), copy)

    def after_request(self, result: UnlearnResult) -> None:
        """Tell of the copies that the list of leftovers does not speak for."""
        model, rows = model_of(self._trainer), SourceRows(self._trainer)
        if result.status != "planned" and (store := self._attached.existing_store()):
            model_cards.drop_quotes(model, store)
        sources = [split.source for split in (rows.train, *rows.validation)]
        notes = {
            _HUB_NOTE: any(str(path).startswith(_HUB) for path in result.leftovers),
            _ARROW_NOTE: any(getattr(source, "cache_files", None) for source in sources),
            model_cards.NOTE: model_cards.quotes_rows(model),
        }
        result.notes += [note for note, applies in notes.items() if applies]

    def _record_push(self) -> None:
        if self._last and (repository := self._trainer.hub_model_id):
            store, origins = self._last
            place = {"remote": f"{_HUB}{repository}"}
            known = {own.model for own, at in store.artifacts.located() if at == place}
            for origin in (*origins.proven, *origins.likely):
                if origin.id not in known:
                    store.artifacts.add_location(place, origin.id)
