"""What one fit hands to the next in a chain, and taking that again at the same moment."""

import copy
import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import pytorch_lightning
from lightning.pytorch import LightningModule, Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import callbacks_of, classes
from lightning_unlearn._lightning.pre_fit_state import OwnCallback
from lightning_unlearn._lightning.split_fits import dumping_own_parts
from lightning_unlearn._weights.stored import copied, put_weights, state_of

_NOT_TRAINING_STATE = ("hyper_parameters", "hparams_name", "hparams_type", "datamodule_hyper")
_PROGRESS = "progress"

if TYPE_CHECKING:
    _LastCallback = lightning.pytorch.callbacks.Checkpoint
else:

    class _LastCallback(
        lightning.pytorch.callbacks.Checkpoint, pytorch_lightning.callbacks.Checkpoint
    ):
        """Lightning calls it when it calls a ``ModelCheckpoint``."""


@dataclass
class Handover:
    """How a fit took over from the one before.

    Attributes:
        moment: Where its checkpoint was saved; ``"trainer"`` if the same Trainer just went on.
        at_end: It was the last that the earlier fit could have saved in that way.
        interrupted: The earlier fit did not finish, so nothing after the checkpoint counts.
        same_module: The module was the earlier fit's own, with its attributes.
        chosen_by: If a ``ModelCheckpoint`` chose the checkpoint by a score, its ``state_key``, and
            whether the file was its ``"best"`` or its ``"last"``. A retraining chooses again.
    """

    moment: str
    epoch: int
    step: int
    at_end: bool
    interrupted: bool
    same_module: bool
    chosen_by: list[str] | None = None

    def as_taken(self, state: dict[str, Any]) -> "Handover":
        """With the moment that was chosen, since a replay has no ``ModelCheckpoint``."""
        if not self.chosen_by:
            return self
        moment, epoch, step = internals.moment_of(state), state["epoch"], state["global_step"]
        return replace(self, moment=moment, epoch=epoch, step=step, at_end=False)


def chooser_of(checkpoint: dict[str, Any], path: str) -> list[str] | None:
    """For ``Handover.chosen_by``."""
    for key, state in checkpoint.get("callbacks", {}).items():
        for role in ("best", "last") if isinstance(state, dict) and state.get("monitor") else ():
            if os.path.basename(state.get(f"{role}_model_path", "")) == os.path.basename(path):
                return [key, role]
    return None


def training_state(checkpoint: dict[str, Any], trainer: Trainer) -> dict[str, Any]:
    """A checkpoint with nothing that would differ in a replay, such as paths."""
    savers = tuple(
        {type(c).__qualname__ for c in trainer.checkpoint_callbacks} | {"ModelCheckpoint"}
    )
    callbacks = checkpoint.get("callbacks", {}).items()
    datamodule = type(vars(trainer).get("datamodule")).__qualname__
    return {
        key: value
        for key, value in checkpoint.items()
        if not key.startswith(_NOT_TRAINING_STATE) and key != datamodule
    } | {"callbacks": {k: v for k, v in callbacks if str(k).partition("{")[0] not in savers}}


def trainer_state(trainer: Trainer, module: LightningModule) -> dict[str, Any]:
    """What a second ``fit`` on the same Trainer finds. It makes new optimisers."""
    own = (c for c in callbacks_of(trainer) if not isinstance(c, classes("callbacks.Checkpoint")))
    return {
        _PROGRESS: internals.fit_progress(trainer),
        "callbacks": copy.deepcopy({c.state_key: state for c in own if (state := c.state_dict())}),
        "state_dict": copied(state_of(module)),
    }


def take_over(
    trainer: Trainer, module: LightningModule, state: dict[str, Any]
) -> dict[str, Any] | None:
    """Apply a :func:`trainer_state`. A checkpoint is returned instead, to resume from."""
    if _PROGRESS not in state:
        return copy.deepcopy(state)
    internals.carry_progress_on(trainer, state[_PROGRESS])
    put_weights(module, state["state_dict"])
    for callback in callbacks_of(trainer):
        if callback.state_key in state["callbacks"]:
            callback.load_state_dict(copy.deepcopy(state["callbacks"][callback.state_key]))
    return None


class HandoverTaker(_LastCallback, OwnCallback):
    """Takes, from a fit that is run again, the state that the next one began with."""

    def __init__(self, handover: Handover) -> None:
        self._handover = handover
        self._state: dict[str, Any] | None = None

    def state_after(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        """If the fit ended before that moment, the next one carries on from its end."""
        if self._handover.moment == "trainer":
            return trainer_state(trainer, module)
        return self._state or _dumped(trainer)

    def on_train_batch_end(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        self._consider(trainer, "batch")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self._consider(trainer, "validation")

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._consider(trainer, "epoch")

    def _consider(self, trainer: Trainer, moment: str) -> None:
        handover = self._handover
        key, role = handover.chosen_by or (None, "")
        is_new = not self._state or self._state["global_step"] != trainer.global_step
        if savers := [c for c in trainer.checkpoint_callbacks if c.state_key == key]:
            is_due = is_new and internals.has_just_saved(savers[0], role, trainer.global_step)
        elif handover.moment != moment:
            is_due = False
        elif moment == "batch":
            is_due = is_new and trainer.global_step == handover.step
        else:
            is_due = handover.at_end or trainer.current_epoch == handover.epoch
        if is_due:
            self._take(trainer)

    def _take(self, trainer: Trainer) -> None:
        self._state = _dumped(trainer)
        trainer.should_stop |= self._handover.interrupted


def _dumped(trainer: Trainer) -> dict[str, Any]:
    with dumping_own_parts(trainer):
        return copy.deepcopy(training_state(internals.dump_checkpoint(trainer), trainer))
