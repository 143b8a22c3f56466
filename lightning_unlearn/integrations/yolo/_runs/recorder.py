"""The callbacks that write one training into the store."""

import os
from dataclasses import dataclass
from pathlib import Path

from torch.utils.data import Dataset
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.utils.torch_utils import unwrap_model

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.yolo import internals
from lightning_unlearn.integrations.yolo._datasets.barred import among, barred_tokens
from lightning_unlearn.integrations.yolo._datasets.images import CorruptImageError, image_id
from lightning_unlearn.integrations.yolo._runs import library
from lightning_unlearn.integrations.yolo._runs.environment import describe_environment
from lightning_unlearn.integrations.yolo._runs.metrics import scores_of
from lightning_unlearn.integrations.yolo._runs.origins import (
    ancestors,
    marks_of,
    origins,
    record_weights,
    tensors_of,
)
from lightning_unlearn.integrations.yolo._runs.parents import refuse_tainted
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe
from lightning_unlearn.integrations.yolo._runs.run_records import begin_run, record_checkpoints
from lightning_unlearn.store import Model, Store


def images_of(dataset: Dataset, known: dict[str, str]) -> dict[str, str]:
    """The hash of each image that an Ultralytics dataset really serves, by path."""
    here, images = os.getcwd(), {}
    for path in (os.path.join(here, path) for path in internals.image_paths(dataset)):
        try:
            images[path] = known.get(path) or image_id(Path(path).read_bytes())
        except (OSError, CorruptImageError) as error:
            raise UnlearnError(
                f"Ultralytics would use {path!r}, which cannot be read ({error}). Restore or "
                "remove it, and delete the dataset's .cache files."
            ) from error
    return images


@dataclass
class YOLORecorder:
    """Plain data, since training on several devices pickles its callbacks."""

    store: Store
    number: int
    known: dict[str, str]

    @property
    def model(self) -> Model:
        self.store.journal.refresh()
        return self.store.lineage.model(self.number)

    def attach(self, trainer: BaseTrainer) -> None:
        # After the user's callbacks, which may set weights; before those that may stop the run.
        trainer.callbacks["on_train_start"].append(self.on_start)
        trainer.callbacks["on_model_save"].insert(0, self.on_save)
        trainer.callbacks["on_train_end"].insert(0, self.on_end)

    def on_start(self, trainer: BaseTrainer) -> None:
        if not library.is_first_process():
            return
        store, model = self.store, self.model
        trained = images_of(trainer.train_loader.dataset, self.known)
        validated = images_of(trainer.test_loader.dataset, self.known)
        self._refuse_erased(trained | validated)
        library.refuse_stale_caches(trainer.train_loader.dataset, trainer.test_loader.dataset)
        recipe = YOLORecipe.of(store, model)
        # A resumed run goes on from its own weights, and a request's draft starts afresh.
        resumed = bool(model.replaces) and model.request is None
        if not resumed:
            recipe.began_with = marks_of(tensors_of(unwrap_model(trainer.model)))
            self._record_hidden_parents(model, recipe)
        recipe.arguments["batch"] = trainer.batch_size
        recipe.notes += [
            f"Its training logged to {name}, which may keep the old weights and plots of the "
            "images. Those copies are not listed: delete that run there."
            for name in library.uploading_loggers(trainer)
        ]
        with store.journal.transaction():
            recipe.save(store, model)
            environment = describe_environment(trainer.device, trainer.world_size)
            store.recording.amend_model(model, recipe={"environment": environment})
            begin_run(store, model, trained.values(), validated.values())

    def on_save(self, trainer: BaseTrainer) -> None:
        model = self.model
        tensors = tensors_of(library.student_of(trainer.ema.ema))
        record_weights(self.store, model, tensors, YOLORecipe.of(self.store, model), final=False)

    def on_end(self, trainer: BaseTrainer) -> None:
        store, model = self.store, self.model
        recipe = YOLORecipe.of(store, model)
        recipe.metrics = scores_of(trainer.validator)
        recipe.arguments["batch"] = trainer.batch_size
        if recipe.arguments.get("time"):
            recipe.fix_epochs(trainer.epoch + 1)
        with store.journal.transaction():
            recipe.save(store, model)
            digest = record_checkpoints(store, model, recipe)
            if model.request is None:
                store.recording.publish(model, digest)

    def _refuse_erased(self, images: dict[str, str]) -> None:
        barred = barred_tokens(self.store, self.store.erasures.all())
        if places := among(self.store, list(images.values()), barred):
            paths = list(images)
            raise UnlearnError(
                f"Ultralytics would use erased images: {some([paths[at] for at in places])}. "
                "Delete them, or repeat their request with purge=True."
            )

    def _record_hidden_parents(self, model: Model, recipe: YOLORecipe) -> None:
        """Those whose tensors a callback or a trainer of the user's put in."""
        declared = {mark for weights in recipe.weights.values() for mark in weights.fingerprints}
        family = ancestors(self.store, model)
        found = origins(self.store, set(recipe.began_with) - declared)
        if hidden := [parent for parent in found if parent.id not in family]:
            refuse_tainted(self.store, hidden)
            self.store.recording.amend_model(model, parents=[parent.id for parent in hidden])
            recipe.obstacle = (
                f"your own code gave it tensors of {some([parent.name for parent in hidden])}"
            )
