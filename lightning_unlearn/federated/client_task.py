"""Work that a method asks of a client, other than its usual training."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from lightning_unlearn._lightning.placement import Placement
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.functional.gradients import Vector, trainable

GRADIENT_CLIP = 5.0


class ClientCopy:
    """A client's copy of the module, with its data. ``rows`` counts the rows that were read."""

    def __init__(self, module: nn.Module, loader: Iterable[Any], placement: Placement) -> None:
        self.module, self._loader, self._placement = module, loader, placement
        self._task = ModuleTask()
        self.rows = 0

    @property
    def weights(self) -> Vector:
        return trainable(self.module)

    def batches(self, epochs: int = 1) -> Iterator[Batch]:
        for _ in range(epochs):
            for batch in self._loader:
                self.rows += count_rows(batch)
                yield self._placement.place(batch)

    def loss(self, batch: Batch) -> Tensor:
        with self._placement.precision():
            return self._task.loss(self.module, batch)

    def classified(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A classifier's scores, and the labels."""
        with self._placement.precision():
            scores = self._task.predict(self.module, batch)
        labels = batch[1] if isinstance(batch, list | tuple) and len(batch) > 1 else None
        if not (
            isinstance(scores, Tensor)
            and isinstance(labels, Tensor)
            and scores.ndim == 2
            and scores.shape[1] > 1
            and labels.shape == scores.shape[:1]
            and not labels.is_floating_point()
        ):
            raise UnlearnError(
                "it needs a classifier, with batches of (inputs, labels) and one score a class"
            )
        return scores.float(), labels.long()


@dataclass(frozen=True, kw_only=True)
class ClientTask(ABC):
    """Its fields are plain numbers and text, since Flower sends them as a config.

    With ``epochs=0`` a task only checks that it fits the module and the data.
    """

    action: ClassVar[str]
    """Its name in messages."""
    counted_as: ClassVar[str] = "leaving"
    """A leaving client's sample visits are in the result's details, as ``<this>_visits``."""
    learns_statistics: ClassVar[bool] = False
    """Whether buffers change too. On a leaving client they would learn the data that is to go."""

    epochs: int
    seed: int = 0

    @abstractmethod
    def run(self, client: ClientCopy) -> None:
        """Change the module's weights."""
