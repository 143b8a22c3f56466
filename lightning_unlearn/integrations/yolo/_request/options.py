"""What the caller of a request says about how its models are retrained."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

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
