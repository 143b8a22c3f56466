"""What all Hugging Face tasks share."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn
from torch.utils.data import DataLoader

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.scores import SampleScores
from lightning_unlearn.integrations.huggingface.batches import Batch, Row, collate, pad_token_of
from lightning_unlearn.integrations.huggingface.logits import logits_of
from lightning_unlearn.integrations.huggingface.models import Processor

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class HFTask(ABC):
    """Turns rows into batches for one kind of model, and batches into a loss and scores.

    Args:
        processor: The tokenizer, image processor or processor. Batches that are already encoded
            need none.
    """

    def __init__(self, processor: Processor | None = None) -> None:
        self.processor = processor

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # It holds no state, and copying a tokenizer for every stage is slow.
        return self

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute the loss that training minimises.

        Args:
            model: A Hugging Face model, a module around one, or an ensemble of those.
            batch: A batch from ``loader``, or one in transformers' own format.

        Returns:
            The mean over the batch.

        Raises:
            UnlearnError: If the batch lacks the model's inputs or usable labels.
        """

    @abstractmethod
    def score(self, model: nn.Module, batch: Batch) -> SampleScores:
        """Score each row of a batch, for ``evaluate``.

        Args:
            model: A Hugging Face model, a module around one, or an ensemble of those.
            batch: A batch from ``loader``, or one in transformers' own format.

        Returns:
            Each row's loss, and how well the model did on it.

        Raises:
            UnlearnError: If the batch lacks the model's inputs or usable labels.
        """

    @abstractmethod
    def encode(self, rows: Iterable[Row]) -> Any:
        """Add the model's inputs and labels to each row.

        Args:
            rows: A list of dicts, or one split of a data set.

        Returns:
            The rows, with their ids and other columns. A ``datasets`` object stays one.

        Raises:
            UnlearnError: If a column is missing, or a row cannot be encoded.
        """

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        """Run the model on a batch.

        Args:
            model: A Hugging Face model, a module around one, or an ensemble of those.
            batch: A batch from ``loader``, or one in transformers' own format.

        Returns:
            The logits, a row a sample.

        Raises:
            UnlearnError: If the batch lacks the model's inputs.
        """
        return logits_of(model, batch)

    def collate(self, rows: Sequence[Row]) -> dict[str, Any]:
        """Pad encoded rows into a batch.

        Args:
            rows: Rows from ``encode``.

        Returns:
            The model's inputs as tensors, and every other column as a list.

        Raises:
            UnlearnError: If the rows hold tokens, and there is no tokenizer with a pad token.
        """
        has_tokens = "input_ids" in rows[0] or "decoder_input_ids" in rows[0]
        return collate(rows, pad_token_of(self.tokenizer) if has_tokens else 0)

    def loader(self, rows: Iterable[Row], batch_size: int = 8, **options: Any) -> DataLoader[Any]:
        """Encode raw rows, and batch them.

        Args:
            rows: A list of dicts, or one split of a data set.
            batch_size: The rows in a batch.
            **options: The names of columns for ``encode``, and options of ``DataLoader``.

        Returns:
            A loader whose batches keep the rows' other columns, such as their ids.

        Raises:
            UnlearnError: If a column is missing, or a row cannot be encoded.
        """
        own = inspect.signature(self.encode).parameters
        columns = {name: options.pop(name) for name in list(options) if name in own}
        dataset = self.encode(rows, **columns)
        return DataLoader(dataset, batch_size, collate_fn=self.collate, **options)

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The processor's tokenizer, or the processor itself if it is one.

        Raises:
            UnlearnError: If the task was given no processor.
        """
        processor = self._require_processor()
        return getattr(processor, "tokenizer", processor)

    def _require_processor(self) -> Any:
        if self.processor is None:
            raise UnlearnError(
                f"This {type(self).__name__} has no tokenizer or processor, so it cannot read or "
                f"write raw data. Pass one: HFModule(model, tokenizer) or "
                f"{type(self).__name__}(tokenizer)."
            )
        return self.processor


def labels_in(batch: Batch) -> Tensor:
    if "labels" not in batch:
        raise UnlearnError(
            "A batch has no 'labels', so it has no loss. Build the loader with the task's "
            "loader(), or name the column of targets 'labels'."
        )
    labels: Tensor = batch["labels"]
    return labels
