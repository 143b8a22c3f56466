"""What all Hugging Face tasks share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor
from torch.utils.data import DataLoader

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.scores import SampleScores
from lightning_unlearn.integrations.huggingface.encoding import Row, collate, pad_token_of
from lightning_unlearn.integrations.huggingface.logits import logits_of


class HFTask(ABC):
    """``model`` may be a Hugging Face model, any module around one, or an ensemble of those.

    Args:
        processor: The tokenizer, image processor or processor. Batches that are already encoded
            need none.
    """

    def __init__(self, processor: Any = None) -> None:
        self.processor = processor

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # It holds no state, and copying a tokenizer for every stage is slow.
        return self

    @abstractmethod
    def loss(self, model: Any, batch: Any) -> Tensor: ...

    @abstractmethod
    def score(self, model: Any, batch: Any) -> SampleScores: ...

    @abstractmethod
    def encode(self, rows: Any) -> Any:
        """``rows`` with the model's inputs and labels added. Ids and other columns are kept."""

    def predict(self, model: Any, batch: Any) -> Tensor:
        return logits_of(model, batch)

    def collate(self, rows: Sequence[Row]) -> dict[str, Any]:
        has_tokens = "input_ids" in rows[0] or "decoder_input_ids" in rows[0]
        return collate(rows, pad_token_of(self.tokenizer) if has_tokens else 0)

    def loader(self, rows: Any, batch_size: int = 8, **options: Any) -> DataLoader[Any]:
        """Encode ``rows`` and batch them. ``options`` go to ``encode`` and ``DataLoader``."""
        own = inspect.signature(self.encode).parameters
        columns = {name: options.pop(name) for name in list(options) if name in own}
        dataset = self.encode(rows, **columns)
        return DataLoader(dataset, batch_size, collate_fn=self.collate, **options)

    @property
    def tokenizer(self) -> Any:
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


def labels_in(batch: Any) -> Tensor:
    if "labels" not in batch:
        raise UnlearnError(
            "A batch has no 'labels', so it has no loss. Build the loader with the task's "
            "loader(), or name the column of targets 'labels'."
        )
    labels: Tensor = batch["labels"]
    return labels
