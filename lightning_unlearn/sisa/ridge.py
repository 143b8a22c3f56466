"""A ridge regression on a frozen encoder, which loses nothing to sharding."""

from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.ridge import RidgeSums
from lightning_unlearn.functional.weights import State


class RidgeProbe(LightningModule):
    """A linear head, solved in closed form after one pass over the data.

    Under ``SISACallback`` each shard keeps its sums, and a deletion sums one shard again. Batches
    are ``(inputs, targets, ...)``: integer targets are classes, and floats are regressed.

    Args:
        encoder: Turns a batch of inputs into features. It is frozen and kept in evaluation mode.
        outputs: The number of classes, or of values to regress.
        ridge: The penalty on the squared weights, against the summed squared error.
    """

    def __init__(self, encoder: nn.Module, outputs: int, ridge: float = 1.0) -> None:
        super().__init__()
        if not isinstance(encoder, nn.Module):
            raise UnlearnError(f"encoder is a {type(encoder).__name__}. Pass a torch.nn.Module.")
        if not isinstance(outputs, int | np.integer) or outputs < 1:
            raise UnlearnError(f"outputs={outputs!r} is not valid. Give an integer from 1 up.")
        if not isinstance(ridge, int | float | np.floating) or not 0 < ridge < float("inf"):
            raise UnlearnError(f"ridge={ridge!r} is not valid. Give a number above 0.")
        self.encoder = encoder.requires_grad_(False).eval()
        self.head = _Head()
        self.outputs = int(outputs)
        self.ridge = float(ridge)
        self.automatic_optimization = False
        self._sums: RidgeSums | None = None
        self._is_one_shard = False

    def forward(self, inputs: Any) -> Tensor:
        outputs: Tensor = self.head(self._features(inputs))
        return outputs

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        if self._sums is None:
            return self._loss(self(self._pair(batch)[0]), batch)
        self._sums.add(self._features(self._pair(batch)[0]), self._targets(batch))
        return None

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        if not self.trainer.sanity_checking:
            self._score(batch, "val")

    def test_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        self._score(batch, "test")

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        outputs: Tensor = self(batch[0] if isinstance(batch, list | tuple) else batch)
        return outputs

    def configure_optimizers(self) -> Any:
        return []

    def on_train_start(self) -> None:
        self._sums = RidgeSums()

    def on_validation_start(self) -> None:
        if self._sums is not None and self._sums.rows:
            self.solve([self._sums.packed()])

    def on_train_epoch_end(self) -> None:
        if self._sums is not None and not self._is_one_shard:
            sums, self._sums = self._sums, None
            self.solve([sums.packed()])
        self.trainer.should_stop = True

    def as_one_shard(self) -> Self:
        """Make a fit keep its ``sums`` instead of solving."""
        self._is_one_shard = True
        return self

    def sums(self) -> State:
        assert self._sums is not None
        return self._sums.packed()

    def solve(self, shards: Iterable[Mapping[str, Tensor]]) -> None:
        """Set the head from the shards' sums, which are added in the order given."""
        weight, bias = RidgeSums.total(shards).solve(self.ridge)
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def unsolve(self) -> None:
        self.head.load_state_dict(_Head().state_dict())

    def _features(self, inputs: Any) -> Tensor:
        features = self.encoder(inputs)
        if not isinstance(features, Tensor):
            raise UnlearnError(
                f"The encoder returned a {type(features).__name__}. Wrap it in a module that "
                "returns one tensor of features."
            )
        return features.reshape(len(features), -1)

    @staticmethod
    def _pair(batch: Any) -> tuple[Any, Tensor]:
        if not (isinstance(batch, list | tuple) and batch[1:] and isinstance(batch[1], Tensor)):
            raise UnlearnError(
                f"RidgeProbe got a batch that is a {type(batch).__name__} without targets. Have "
                "the loader yield (inputs, targets), with the targets in a tensor."
            )
        return batch[0], batch[1]

    def _targets(self, batch: Any) -> Tensor:
        targets = self._pair(batch)[1]
        targets = targets.reshape(len(targets), -1)
        if targets.is_floating_point() or targets.shape[1] > 1:
            if targets.shape[1] != self.outputs:
                raise UnlearnError(
                    f"A row has {targets.shape[1]} target values, but outputs={self.outputs}. "
                    "Correct outputs=, or give classes as integers."
                )
            return targets
        if len(strange := targets[(targets < 0) | (targets >= self.outputs)]):
            raise UnlearnError(
                f"The class {strange[0].item()} does not fit outputs={self.outputs}. Number the "
                "classes from 0, or give targets to regress as floats."
            )
        return nn.functional.one_hot(targets[:, 0].long(), self.outputs)

    def _loss(self, outputs: Tensor, batch: Any) -> Tensor:
        return nn.functional.mse_loss(outputs, self._targets(batch).to(outputs.dtype))

    def _score(self, batch: Any, prefix: str) -> None:
        inputs, targets = self._pair(batch)
        outputs = self(inputs)
        scores = {f"{prefix}_loss": self._loss(outputs, batch)}
        if not targets.is_floating_point() and targets.numel() == len(targets):
            scores[f"{prefix}_accuracy"] = (outputs.argmax(1) == targets.flatten()).float().mean()
        self.log_dict(scores, batch_size=len(targets), sync_dist=True)


class _Head(nn.Module):
    """A linear layer that is empty until it is given weights, whose size it then takes."""

    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(0))
        self.register_buffer("bias", torch.empty(0))

    def forward(self, features: Tensor) -> Tensor:
        if not self.weight.numel():
            raise UnlearnError("This RidgeProbe has no head yet. Fit it, or call load(store, it).")
        return nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix = args[:2]
        for name, own in list(self.named_buffers()):
            if prefix + name in state:
                setattr(self, name, own.new_empty(state[prefix + name].shape))
        super()._load_from_state_dict(*args, **kwargs)
