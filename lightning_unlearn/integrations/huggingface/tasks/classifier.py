"""Text and image classifiers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.scores import ABSOLUTE_ERROR, SampleScores
from lightning_unlearn.functional.gradients import widened
from lightning_unlearn.integrations.huggingface.batches import Batch, Row, encoded, pad_token_of
from lightning_unlearn.integrations.huggingface.models import (
    Processor,
    transformer_in,
)
from lightning_unlearn.integrations.huggingface.tasks.base import HFTask, labels_in
from lightning_unlearn.integrations.huggingface.tasks.text import text_in


class ClassifierTask(HFTask):
    """Predicts one class a row; or, as the model's config says, several labels or a number.

    Args:
        processor: A tokenizer or an image processor.
        max_length: Longer texts lose their end. By default, the tokenizer's limit.
    """

    def __init__(
        self, processor: Processor | None = None, *, max_length: int | None = None
    ) -> None:
        super().__init__(processor)
        self.max_length = max_length

    def encode(
        self,
        rows: Iterable[Row],
        *,
        text: str = "text",
        pair: str | None = None,
        image: str = "image",
        label: str = "label",
    ) -> Any:
        """Add the model's inputs and labels to each row of text or images.

        Args:
            rows: A list of dicts, or one split of a data set.
            text: The column of texts, for a tokenizer.
            pair: The column of a second text, for a model that takes pairs.
            image: The column of images, for an image processor. It is left out of the result.
            label: The column of targets. Classes are numbered from 0.

        Returns:
            The rows, with their ids and other columns. A ``datasets`` object stays one.

        Raises:
            UnlearnError: If a column is missing, or a row cannot be encoded.
        """
        processor = self._require_processor()
        if not hasattr(processor, "pad_token_id"):

            def encode_image(row: Row) -> Row:
                picture = (
                    row[image].convert("RGB") if hasattr(row[image], "convert") else row[image]
                )
                pixels = np.asarray(processor(picture, return_tensors="pt")["pixel_values"][0])
                return {"pixel_values": pixels, "labels": _label(row[label])}

            return encoded(rows, encode_image, [image, label], bulky=[image])
        pad_token_of(processor)
        columns = [text] if pair is None else [text, pair]

        def encode_text(row: Row) -> Row:
            texts = [text_in(row, column) for column in columns]
            tokens = processor(*texts, truncation=True, max_length=self.max_length)
            return {**tokens, "labels": _label(row[label])}

        return encoded(rows, encode_text, [*columns, label])

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.score(model, batch).loss.mean()

    def score(self, model: nn.Module, batch: Batch) -> SampleScores:
        config, labels = transformer_in(model).config, labels_in(batch)
        logits = widened(self.predict(model, batch))
        facts: dict[str, Any] = {"prediction": logits, "target": labels}
        if config.problem_type == "regression" or logits.shape[1] == 1:
            error = logits - labels.view(logits.shape)
            absolute = error.abs().mean(1)
            return SampleScores(
                error.square().mean(1), absolute, ABSOLUTE_ERROR, likelihood=False, **facts
            )
        if labels.ndim == 2:
            loss = F.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="none")
            return SampleScores(loss.mean(1), ((logits > 0) == labels).float().mean(1), **facts)
        if labels.min() < 0 or labels.max() >= logits.shape[1]:
            raise UnlearnError(
                f"The labels run from {int(labels.min())} to {int(labels.max())}, and the model "
                f"has {logits.shape[1]} classes. Number them from 0, or load it with num_labels=."
            )
        log_probs = logits.log_softmax(1)
        return SampleScores(
            F.nll_loss(log_probs, labels.long(), reduction="none"),
            (logits.argmax(1) == labels).float(),
            classes=labels,
            log_probs=log_probs,
            **facts,
        )


def _label(value: Any) -> Any:
    if isinstance(value, str):
        raise UnlearnError(
            f"Its label {value!r} is text. Number the classes first, as with "
            "dataset.class_encode_column()."
        )
    return value
