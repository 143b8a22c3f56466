"""Where a fit's loaders come from."""

from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn.errors import UnlearnError


@dataclass
class Sources:
    """Where a fit's loaders come from. With none of these, from the module."""

    train: Any = None
    val: Any = None
    datamodule: Any = None

    @classmethod
    def of(cls, trainer: Trainer) -> "Sources":
        datamodule = vars(trainer).get("datamodule")
        if datamodule is not None and internals.uses_datamodule(trainer, datamodule):
            return cls(datamodule=datamodule)
        return cls(*internals.given_data(trainer))

    def filled_from(self, last: "Sources") -> "Sources":
        """What a call gives, and for the rest what the last one had."""
        given = self
        if isinstance(given.train, classes("LightningDataModule")):
            given = Sources(None, given.val, given.train)
        if given.datamodule is not None and (given.train is not None or given.val is not None):
            raise UnlearnError("Got both a datamodule and loaders. Pass one or the other.")
        if given.datamodule is not None or (
            given.train is not None and last.datamodule is not None
        ):
            return given
        return Sources(
            last.train if given.train is None else given.train,
            last.val if given.val is None else given.val,
            last.datamodule,
        )
