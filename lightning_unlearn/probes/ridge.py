"""A ridge regression on a frozen encoder."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn._arguments import whole_number
from lightning_unlearn._runtime.internals import ResizableBuffers
from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.exact_sums import LARGEST
from lightning_unlearn.functional.random_layer import expand, largest_input, random_weights
from lightning_unlearn.functional.ridge import Penalty, RidgeSums
from lightning_unlearn.probes.probe import Probe, pair_in

_NO_HEAD = "This RidgeProbe has no head yet. Fit it, or call load(store, it)."


class RidgeProbe(Probe):
    """A linear head on a frozen encoder, solved in closed form.

    Under ``LineageCallback`` the store keeps each row's features and their exact sums, so a
    deletion is a subtraction and one solve, and needs no data. Under ``SISACallback`` each shard
    keeps its sums, and a deletion sums one shard again. Batches are ``(inputs, targets, ...)``:
    an integer a row is a class, several are labels that are 0 or 1, and floats are regressed.

    Args:
        encoder: Turns a batch of inputs into features. It is frozen and kept in evaluation mode.
        outputs: The number of classes, labels or values to regress.
        ridge: The penalty on the squared weights, against the summed squared error. ``"auto"``
            takes it from the variance of the kept rows' features.
        features: The width of a random ReLU layer before the head. By default there is none.
        seed: Decides that layer's weights.
        encode_batch: How many rows the encoder gets at once in a fit. By default it follows from
            the encoder's size and the device.

    Raises:
        UnlearnError: If the encoder is no module, or a number is not valid.
    """

    # The first release's pickles lack it.
    features: int | None = None

    def __init__(
        self,
        encoder: nn.Module,
        outputs: int,
        ridge: Penalty = 1.0,
        *,
        features: int | None = None,
        seed: int = 0,
        encode_batch: int | None = None,
    ) -> None:
        super().__init__(encoder, encode_batch)
        if not isinstance(outputs, int | np.integer) or outputs < 1:
            raise UnlearnError(f"outputs={outputs!r} is not valid. Give an integer from 1 up.")
        is_number = isinstance(ridge, int | float | np.floating)
        if not (0 < float(ridge) < float("inf") if is_number else ridge == "auto"):
            raise UnlearnError(f"ridge={ridge!r} is not valid. Give a number above 0, or 'auto'.")
        if features is not None:
            self.features = whole_number("features", features, 1)
            self.layer = _RandomLayer(self.features, whole_number("seed", seed, 0))
        self.head = _Head()
        self.outputs = int(outputs)
        self.ridge: Penalty = float(ridge) if is_number else "auto"
        self.automatic_optimization = False
        self._sums: RidgeSums | None = None
        self._is_one_shard = False

    def forward(self, inputs: Any) -> Tensor:
        features = self.encode(inputs)
        outputs: Tensor = self.head(self.layer(features) if self.features else features)
        return outputs

    def encode(self, inputs: Any) -> Tensor:
        """Run the encoder.

        Args:
            inputs: A batch's inputs, which the encoder gets as they are.

        Returns:
            The features of each row, flattened.
        """
        features = super().encode(inputs)
        return features.reshape(features.shape[0], -1)

    def check_rows(self, features: Tensor, targets: Tensor) -> None:
        """Check rows before their features are stored.

        Args:
            features: What the encoder gave for them.
            targets: Their targets.

        Raises:
            UnlearnError: If a value is not finite or too large, or a target does not fit.
        """
        super().check_rows(features, targets)
        largest = min(largest_input(features.shape[1]), LARGEST) if self.features else LARGEST
        limits = ("feature", features, largest), ("target", self.as_values(targets), LARGEST)
        for what, values, limit in limits:
            if len(strange := values[~(values.double().abs() < limit)]):
                raise UnlearnError(
                    f"The {what} {strange[0].item():g} is NaN or infinite, or out of the range "
                    f"±{limit:,.0f} that can be summed exactly. Mend it, or scale all {what}s "
                    "down by a constant."
                )

    def training_step(self, batch: Any, batch_idx: int = 0) -> Tensor | None:
        inputs, targets = pair_in(batch)
        if self._sums is None:
            return self._loss(self(inputs), targets)
        features = self.encode(inputs)
        if self.features:
            self.layer.build(features.shape[1])
            features = self.layer(features)
        self._sums.add(features, self.as_values(targets))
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
        width = {"inputs": torch.tensor(self.layer.inputs)} if self.features else {}
        return self._sums.packed() | width

    def solve(self, shards: Iterable[Mapping[str, Tensor]]) -> None:
        """Set the head from the shards' sums, which are added in the order given."""
        shards = iter(shards)
        if "inputs" in (first := next(shards)):
            self.layer.build(int(first["inputs"]))
        weight, bias = RidgeSums.total(chain([first], shards)).solve(self.ridge)
        self.head.load_state_dict({"weight": weight, "bias": bias})

    def unsolve(self) -> None:
        self.head.load_state_dict(_Head().state_dict())
        if self.features:
            self.layer.load_state_dict({"weight": torch.empty(0)})

    def as_values(self, targets: Tensor) -> Tensor:
        """Turn targets into what the head is to predict.

        Args:
            targets: Those of a batch.

        Returns:
            ``outputs`` values a row. A class becomes a 1 among zeros.

        Raises:
            UnlearnError: If they do not fit ``outputs``.
        """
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

    def _loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(outputs, self.as_values(targets).to(outputs.dtype))

    def _score(self, batch: Any, prefix: str) -> None:
        inputs, targets = pair_in(batch)
        outputs = self(inputs)
        scores = {f"{prefix}_loss": self._loss(outputs, targets)}
        if not targets.is_floating_point() and targets.numel() == len(targets):
            scores[f"{prefix}_accuracy"] = (outputs.argmax(1) == targets.flatten()).float().mean()
        self.log_dict(scores, batch_size=len(targets), sync_dist=True)


class _Head(ResizableBuffers):
    """A linear layer that is empty until it is given weights, whose size it then takes."""

    weight: Tensor
    bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(0))
        self.register_buffer("bias", torch.empty(0))

    def forward(self, features: Tensor) -> Tensor:
        if not self.weight.numel():
            raise UnlearnError(_NO_HEAD)
        return nn.functional.linear(features.to(self.weight.dtype), self.weight, self.bias)


class _RandomLayer(ResizableBuffers):
    """It is empty until the width of its inputs is known."""

    weight: Tensor

    def __init__(self, features: int, seed: int) -> None:
        super().__init__()
        self.features, self.seed = features, seed
        self.register_buffer("weight", torch.empty(0, dtype=torch.int8))

    @property
    def inputs(self) -> int:
        return self.weight.shape[-1] - 1

    def build(self, inputs: int) -> None:
        if inputs != self.inputs:
            self.load_state_dict({"weight": random_weights(self.seed, inputs, self.features)})

    def forward(self, inputs: Tensor) -> Tensor:
        if not self.weight.numel():
            raise UnlearnError(_NO_HEAD)
        return expand(inputs if inputs.is_floating_point() else inputs.float(), self.weight)
