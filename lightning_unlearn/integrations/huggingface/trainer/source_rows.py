"""A Trainer's datasets as the user gave them, before TRL tokenised, shuffled and packed them.

Ids name these rows. To leave one out, it is dropped here, and the rest are prepared again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.internals import Preparation, preparations_of
from lightning_unlearn.store import Model

if TYPE_CHECKING:
    from transformers import Trainer

KIND = "transformers"
SOURCE_ROWS = "source_rows"
"""In a model's ``recipe``. The first release recorded the rows as TRL had prepared them."""
_PLACE = "lightning_unlearn_place"


class DocumentIds(IdColumns):
    may_repeat = True


def has_prepared_ids(model: Model | None) -> bool:
    return model is not None and model.kind == KIND and not model.recipe.get(SOURCE_ROWS)


@dataclass
class Split:
    """One dataset: ``source`` as it was given, and ``held`` as the Trainer has it."""

    trainer: Trainer
    source: Any
    held: Any
    steps: list[Preparation] = field(default_factory=list)

    def prepared(self, rows: Any, *, other_weights: bool = False) -> Any:
        """What the Trainer would hold if it had been built with ``rows``.

        Args:
            other_weights: The reference model may no longer be the one that it was built with.
        """
        is_stale = other_weights and any(step.reads_weights for step in self.steps)
        if rows is self.source and not is_stale:
            return self.held
        for step in self.steps:
            rows = step.repeat(self.trainer, rows)
        return rows

    def each_prepared(self, rows: list[Any]) -> list[Any]:
        """Some source rows, each tokenised alone. TRL drops one that has nothing to learn from."""
        if not self.steps:
            return rows
        dataset, places = self._one_to_one
        return [dataset[places[key]] for key in map(_key, rows) if key in places]

    @cached_property
    def _one_to_one(self) -> tuple[Any, dict[bytes, int]]:
        keys = [*map(_key, self.source)]
        # Caches beside the dataset's files would be new copies of the erased rows.
        in_memory = {"keep_in_memory": True} if hasattr(self.source, "cache_files") else {}
        dataset = self.source.map(lambda _, place: {_PLACE: place}, with_indices=True, **in_memory)
        for step in self.steps:
            dataset = step.repeat(self.trainer, dataset, one_to_one=True)
        found = {keys[int(row[_PLACE])]: place for place, row in enumerate(dataset)}
        dataset = dataset.remove_columns(_PLACE)
        return dataset if hasattr(dataset, "__len__") else list(dataset), found


class SourceRows:
    """``as_prepared`` takes the Trainer's own datasets for the sources."""

    def __init__(self, trainer: Trainer, *, as_prepared: bool = False) -> None:
        self.trainer, self.as_prepared = trainer, as_prepared
        if trainer.train_dataset is None:
            raise UnlearnError(
                "The Trainer has no train_dataset. Give it one, with or without the erased rows."
            )
        if isinstance(trainer.train_dataset, Mapping) and hasattr(trainer.train_dataset, "map"):
            raise UnlearnError(
                f"train_dataset is a {type(trainer.train_dataset).__name__} of several datasets, "
                "whose rows cannot be given ids. Pass one split, or concatenate them."
            )
        self._steps = preparations_of(trainer)
        evaluated = trainer.eval_dataset
        held = evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]
        self.train = self._split(trainer.train_dataset)
        self.validation = [self._split(dataset) for dataset in held if dataset is not None]

    @property
    def is_packed(self) -> bool:
        return bool(self._steps and getattr(self.trainer.args, "packing", False))

    def require_aligned(self, ids: Any) -> None:
        """Where the source is lost, only a column that TRL carried along still names its rows."""
        if self.train.steps or not self._steps:
            return
        is_shuffled = getattr(self.trainer.args, "shuffle_dataset", False)
        columns = getattr(self.train.held, "column_names", None) or ()
        is_named = isinstance(ids, str) and ids in columns
        if not is_named and (self.is_packed or (is_shuffled and not callable(ids))):
            cause = (
                "an earlier release recorded this model's ids against the result"
                if self.as_prepared
                else "train_dataset was replaced after the Trainer was built"
            )
            raise UnlearnError(
                f"With {'packing' if self.is_packed else 'shuffle_dataset'}=True, TRL moved the "
                f"rows, and {cause}, so ids= does not line up with them. Pass the final dataset "
                "to the Trainer's constructor, and train a new model."
            )

    def _split(self, held: Any) -> Split:
        split = Split(self.trainer, held, held)
        for step in () if self.as_prepared else reversed(self._steps):
            if step.result is split.source:
                split.source = step.dataset
                split.steps.insert(0, step)
        return split


def _key(row: Any) -> bytes:
    return hashlib.sha256(repr(row).encode(errors="backslashreplace")).digest()
