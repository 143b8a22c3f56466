"""What the caller of a request or a replay says about how models are trained again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lightning_unlearn.integrations.yolo._runs.recipes import OWN_TRAINERS, YOLORecipe

if TYPE_CHECKING:
    from ultralytics.engine.trainer import BaseTrainer

Callback = Callable[["BaseTrainer"], None]
Callbacks = Mapping[str, Callback | Sequence[Callback]]


@dataclass(frozen=True)
class RerunOptions:
    """``YOLOProject.unlearn`` describes each field."""

    retrain_unknown: bool
    trainer: "type[BaseTrainer] | None"
    callbacks: Callbacks
    device: str | None

    def applied_to(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {**arguments, **({} if self.device is None else {"device": self.device})}

    def lacks_trainer(self, recipe: YOLORecipe) -> str | None:
        """Why the recipe cannot be run, if it needs a class of the user's that was not given."""
        if recipe.trainer and not recipe.trainer.startswith(OWN_TRAINERS):
            # A script's classes live in __main__ only while it runs, so the module is left out.
            trainer = recipe.trainer.rpartition(":")[2]
            if trainer != getattr(self.trainer, "__qualname__", None):
                return f"its trainer, {trainer}, was not given as trainer="
        return None
