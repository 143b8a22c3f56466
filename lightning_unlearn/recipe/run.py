"""What a recipe is given, and what it returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_unlearn._data.rows import as_column
from lightning_unlearn._learners.recipe_inputs import RecipeInputs
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.recipe.row_choice import RowChoice
from lightning_unlearn.store.columns import Ids, Subjects
from lightning_unlearn.store.records import Use


@dataclass
class Setup:
    """All that a script hands to ``trainer.fit``.

    Attributes:
        trainer: A Trainer with a ``LineageCallback`` or a ``SISACallback`` on ``run.store``. One of
            transformers or TRL has ``HFLineageCallback`` or ``HFSISACallback``, and brings its own
            model and datasets, so ``Setup(trainer)`` is enough.
        model: The untrained module.
        train_dataloaders: The training data, unless a DataModule or the module supplies it.
        val_dataloaders: The validation data, likewise.
        datamodule: The data as a ``LightningDataModule``, in place of loaders.
    """

    trainer: Any
    model: Any = None
    train_dataloaders: Any = None
    val_dataloaders: Any = None
    datamodule: Any = None

    def arguments(self) -> dict[str, Any]:
        """The module and the data, as keywords for ``fit``, ``unlearn`` and ``verify``."""
        names = ("model", "train_dataloaders", "val_dataloaders", "datamodule")
        return {name: getattr(self, name) for name in names}


class Run:
    """The one argument of a recipe. The library makes it.

    Attributes:
        store: The folder to give the callback.
        segment: In a chain of fits made with ``warm_start=True``, which one is being built,
            from 0. A request builds each one that it trains again.
    """

    def __init__(self, store: Path, choice: RowChoice, inputs: RecipeInputs) -> None:
        self.store, self.segment = store, choice.segment
        self._choice, self._inputs = choice, inputs

    def keeps(self, ids: Any, subjects: Any = None) -> NDArray[np.bool_]:
        """Say which rows the set-up may use. Drop the others before anything is computed.

        Every id that a fit keeps counts as an input of the model, even if no batch holds it.

        Args:
            ids: The id of each row.
            subjects: The person or source, or several, behind each row.

        Returns:
            A mask with one value a row. It is false for erased rows and, during a request or a
            replay, for rows that the recorded fit never had.

        Raises:
            UnlearnError: If an id is neither an integer nor text, or the two lengths differ.
        """
        named = Ids(as_column(ids, "ids"))
        owners = Subjects(() if subjects is None else as_column(subjects, "subjects"))
        if subjects is not None and len(owners) != len(named):
            raise UnlearnError(
                f"run.keeps got {len(named):,} ids and {len(owners):,} subjects. Give one of each "
                "for every row."
            )
        kept = self._choice.keeps(named, owners)
        self._inputs.calls.append((named, owners, kept))
        return kept.copy()

    def order(self, ids: Any) -> NDArray[np.int64]:
        """Put the rows back in the order that the recorded fit gave to ``keeps``.

        Args:
            ids: The id of each row.

        Returns:
            Indices to take the rows by, with new rows last. In a fit they leave the order alone.

        Raises:
            UnlearnError: If an id is neither an integer nor text.
        """
        self._inputs.is_in_order = True
        return self._choice.order(Ids(as_column(ids, "ids")))

    def trains(self, ids: Any, proposed: Any) -> NDArray[np.bool_]:
        """Keep the recorded split, which a seeded one leaves as soon as a row is gone.

        Args:
            ids: The id of each row.
            proposed: The training rows by your own split, as a mask or as indices.

        Returns:
            A mask of the rows to train on: in a fit the proposed ones, else the recorded ones.

        Raises:
            UnlearnError: If ``proposed`` is neither a mask over the ids nor indices into them.
        """
        return self._side("train", ids, proposed)

    def validates(self, ids: Any, proposed: Any) -> NDArray[np.bool_]:
        """As ``trains``, for the validation rows of a split that also sets test rows aside.

        Args:
            ids: The id of each row.
            proposed: The validation rows by your own split, as a mask or as indices.

        Returns:
            A mask of the rows to validate on.

        Raises:
            UnlearnError: If ``proposed`` is neither a mask over the ids nor indices into them.
        """
        return self._side("validate", ids, proposed)

    def _side(self, use: Use, ids: Any, proposed: Any) -> NDArray[np.bool_]:
        named = Ids(as_column(ids, "ids"))
        mask = np.zeros(len(named), bool)
        try:
            mask[np.asarray(proposed)] = True
        except IndexError as error:
            raise UnlearnError(
                f"The proposed rows do not fit the {len(named):,} ids: {error}. Give a mask with "
                "one value for each id, or indices into the ids."
            ) from error
        return self._choice.side(use, named, mask)
