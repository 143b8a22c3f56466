"""Running a recorded training again, for a request or for a replay."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path

from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn.tasks import BaseModel
from ultralytics.utils import DEFAULT_CFG_DICT
from ultralytics.utils.callbacks import get_default_callbacks

from lightning_unlearn.integrations.yolo import internals
from lightning_unlearn.integrations.yolo._runs import library
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.recipes import (
    START,
    TEACHER,
    YOLORecipe,
    kept_checkpoint,
    replayable,
)
from lightning_unlearn.store import Model, Store


def kept_weights(store: Store, model: Model, role: str, name: str) -> BaseModel:
    """The store's copy of what a model started from, or was taught by."""
    with library.as_file(kept_checkpoint(store, model, role), role) as kept:
        return library.load_weights(kept, name)


@contextmanager
def trainer_for(
    recipe: YOLORecipe, data: Path, modules: Mapping[str, BaseModel], options: RerunOptions
) -> Iterator[BaseTrainer]:
    """A trainer whose ``train()`` repeats the recipe in its ``directory``."""
    known = DEFAULT_CFG_DICT.keys() | {"augmentations"}
    given = replayable(options.applied_to(recipe.arguments))
    arguments = {key: value for key, value in given.items() if key in known} | {
        "model": recipe.architecture.get("yaml_file") or "model.yaml",
        "data": str(data),
        "save_dir": recipe.directory,
    }
    callbacks = get_default_callbacks()
    for event, own in options.callbacks.items():
        callbacks[event] += [own] if callable(own) else own
    kind = library.own_trainer(recipe.task, recipe.trainer) or options.trainer
    assert kind is not None, "A model whose trainer was not given is refused earlier."
    with ExitStack() as files:
        if TEACHER in modules:
            teacher = library.as_file(library.as_checkpoint(modules[TEACHER]), TEACHER)
            arguments["distill_model"] = str(files.enter_context(teacher))
        with internals.without_downloads("trainer"):
            trainer = internals.new_trainer(kind, arguments, callbacks)
        # The same two ways as in model.train(), which draw the same random numbers.
        trainer.model = deepcopy(recipe.architecture)
        if START in modules:
            trainer.model = trainer.get_model(weights=modules[START], cfg=trainer.model)
        yield trainer
