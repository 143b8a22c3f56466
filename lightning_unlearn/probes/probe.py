"""What every probe shares: a frozen encoder, and batches of inputs and targets."""

from collections.abc import Mapping
from typing import Any, Self

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_unlearn._arguments import whole_number
from lightning_unlearn.errors import UnlearnError

SENTENCE = "sentence_embedding"
"""Where a ``SentenceTransformer`` puts its result."""


class Probe(LightningModule):
    """A head on a frozen encoder."""

    # The first release's pickles lack it.
    encode_batch: int | None = None

    def __init__(self, encoder: nn.Module, encode_batch: int | None) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise UnlearnError(f"encoder is a {type(encoder).__name__}. Pass a torch.nn.Module.")
        if encode_batch is not None:
            self.encode_batch = whole_number("encode_batch", encode_batch, 1)
        self.encoder = encoder.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Set the head's mode. The encoder stays in evaluation mode.

        Args:
            mode: Whether the head is training.

        Returns:
            This module.
        """
        super().train(mode)
        self.encoder.eval()
        return self

    def encode(self, inputs: Any) -> Tensor:
        """Run the encoder.

        Args:
            inputs: A batch's inputs, which the encoder gets as they are.

        Returns:
            The features of each row.

        Raises:
            UnlearnError: If the encoder returns no tensor.
        """
        features = self.encoder(inputs)
        if isinstance(features, Mapping) and SENTENCE in features:
            features = features[SENTENCE]
        if not isinstance(features, Tensor):
            raise UnlearnError(
                f"The encoder returned a {type(features).__name__}. Wrap it in a module that "
                "returns one tensor of features, such as PooledLayers."
            )
        return features

    def check_rows(self, features: Tensor, targets: Tensor) -> None:
        """Check rows before their features are stored.

        Args:
            features: What the encoder gave for them.
            targets: Their targets.

        Raises:
            UnlearnError: If the head cannot learn from them.
        """
        if not features.isfinite().all():
            raise UnlearnError(
                "The features are NaN or infinite, which would spoil the whole head. Mend or "
                "drop those rows."
            )


def pair_in(batch: Any) -> tuple[Any, Tensor]:
    """A batch's inputs and targets."""
    if not (isinstance(batch, list | tuple) and batch[1:] and isinstance(batch[1], Tensor)):
        raise UnlearnError(
            f"The probe got a batch that is a {type(batch).__name__} without targets. Have "
            "the loader yield (inputs, targets), with the targets in a tensor."
        )
    return batch[0], batch[1]
