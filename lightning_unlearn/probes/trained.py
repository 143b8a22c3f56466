"""Any LightningModule as the head on a frozen encoder."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import nn

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.probes.probe import Probe, pair_in

HEAD_ONLY = "probe_head"
"""Marks a checkpoint that was saved while the head trained alone."""


def _heads(hook: str) -> Callable[..., Any]:
    def forward(self: "TrainedProbe", *args: Any, **kwargs: Any) -> Any:
        # Lightning lets only the module that it runs log.
        with patched(self.head, log=self.log, log_dict=self.log_dict):
            return getattr(self.head, hook)(*args, **kwargs)

    return forward


def _heads_step(hook: str) -> Callable[..., Any]:
    def step(self: "TrainedProbe", batch: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_overridden(hook, self.head):
            raise UnlearnError(f"The head, a {type(self.head).__name__}, has no {hook}. Add one.")
        inputs, targets = pair_in(batch)
        return _call_step(self, hook, [self.encode(inputs), targets], args, kwargs)

    return step


def _call_step(probe: "TrainedProbe", hook: str, batch: Any, args: Any, kwargs: Any) -> Any:
    """As in Lightning, a step may leave the batch's index out."""
    takes_index = is_param_in_hook_signature(getattr(probe.head, hook), "batch_idx", min_args=2)
    return _heads(hook)(probe, batch, *args[0 if takes_index else 1 :], **kwargs)


class TrainedProbe(Probe):
    """A head that is trained on the features of a frozen encoder.

    Under ``LineageCallback`` each row is encoded once, and the store keeps its features. The head
    then trains on those with the Trainer's settings, callbacks and loggers. A deletion trains it
    again, and needs neither the data nor a pass through the encoder. Batches are
    ``(inputs, targets, ...)``, with the targets in a tensor.

    Args:
        encoder: Turns a batch of inputs into features. It is frozen and kept in evaluation mode.
        head: A module with its own steps and optimisers. Its batches are ``(features, targets)``.
        encode_batch: How many rows the encoder gets at once in a fit. By default it follows from
            the encoder's size and the device.

    Raises:
        UnlearnError: If the encoder is no module, or the head is no ``LightningModule``.
    """

    def __init__(
        self, encoder: nn.Module, head: LightningModule, *, encode_batch: int | None = None
    ) -> None:
        super().__init__(encoder, encode_batch)
        if not isinstance(head, LightningModule):
            raise UnlearnError(
                f"head is a {type(head).__name__}. Pass a lightning.pytorch.LightningModule with "
                "a training_step and configure_optimizers."
            )
        self.head = head
        self.automatic_optimization = head.automatic_optimization

    def forward(self, inputs: Any) -> Any:
        return self.head(self.encode(inputs))

    def predict_step(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        is_pair = isinstance(batch, list | tuple)
        if not is_overridden("predict_step", self.head):
            return self(batch[0] if is_pair else batch)
        encoded = [self.encode(batch[0]), *batch[1:2]] if is_pair else self.encode(batch)
        return _call_step(self, "predict_step", encoded, args, kwargs)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint.get(HEAD_ONLY):
            own = {f"encoder.{name}": value for name, value in self.encoder.state_dict().items()}
            saved = {f"head.{name}": value for name, value in checkpoint["state_dict"].items()}
            checkpoint["state_dict"] = own | saved
        self.head.on_load_checkpoint(checkpoint)

    training_step = _heads_step("training_step")
    validation_step = _heads_step("validation_step")
    test_step = _heads_step("test_step")


for _hook in (
    *("setup", "teardown", "configure_model", "configure_callbacks", "configure_optimizers"),
    *("on_fit_start", "on_fit_end", "on_save_checkpoint"),
    *(
        f"on_{stage}{part}_{moment}"
        for stage in ("train", "validation", "test", "predict")
        for part in ("", "_epoch", "_batch")
        for moment in ("start", "end")
    ),
):
    setattr(TrainedProbe, _hook, _heads(_hook))
