"""A Trainer as it was before any training, which would otherwise bring erased rows back."""

from __future__ import annotations

import copy
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

from lightning_unlearn._lightning.snapshot import Snapshot
from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn.integrations.huggingface.internals import is_logger, is_users, package_of
from lightning_unlearn.integrations.huggingface.models import library, model_of
from lightning_unlearn.integrations.huggingface.trainer.references import modules_held_by

if TYPE_CHECKING:
    from transformers import Trainer

# A callback may be handed to a second Trainer with what it kept from the first.
_snapshots: Remembered[Snapshot] = Remembered()


class Pristine:
    """The optimiser, and the attributes of the user's callbacks, collator, layers and subclass."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._optimisers = trainer.optimizer, trainer.lr_scheduler
        learners = (*self._optimisers, trainer.accelerator.scaler)
        self._states = [(own, copy.deepcopy(own.state_dict())) for own in learners if own]
        self._layers: dict[int, tuple[Any, Snapshot]] = {}
        self._subclass: Snapshot | None = None

    def take(self) -> None:
        """Before training. Only an object's first snapshot counts."""
        shared = shared_objects(self._trainer)
        for owner in stateful_objects(self._trainer):
            if _snapshots.get(owner) is None:
                _snapshots.set(owner, Snapshot(owner, shared))
        for layer in filter(is_users, model_of(self._trainer).modules()):
            if id(layer) not in self._layers:
                self._layers[id(layer)] = layer, Snapshot(layer, shared)
        self._subclass = self._subclass or Snapshot(self._own_attributes(), shared)

    def restore(self) -> None:
        self.take()
        self.restore_optimiser()
        self.restore_subclass()
        shared = shared_objects(self._trainer)
        for owner in stateful_objects(self._trainer):
            if snapshot := _snapshots.get(owner):
                snapshot.restore(owner, shared)
        for layer, snapshot in self._layers.values():
            snapshot.restore(layer, shared)

    def restore_optimiser(self) -> None:
        self._trainer.optimizer, self._trainer.lr_scheduler = self._optimisers
        for learner, state in self._states:
            learner.load_state_dict(copy.deepcopy(state))

    def restore_subclass(self) -> None:
        if self._subclass:
            attributes, own = vars(self._trainer), self._own_attributes()
            names = set(vars(own))
            self._subclass.restore(own, shared_objects(self._trainer))
            for name in names - vars(own).keys():
                del attributes[name]
            attributes.update(vars(own))

    def _own_attributes(self) -> SimpleNamespace:
        kinds, attributes = type(self._trainer).__mro__, vars(self._trainer)
        own, theirs = (
            set().union(*(_names_used_by(kind) for kind in kinds if is_users(kind) == side))
            for side in (True, False)
        )
        names = (name for name in own - theirs if name in attributes)
        return SimpleNamespace(
            **{n: attributes[n] for n in names if package_of(attributes[n]) != "lightning_unlearn"}
        )


def stateful_objects(trainer: Trainer) -> list[Any]:
    """The callbacks and functions that can carry something from one training into the next."""
    exportable = library("transformers.trainer_callback").ExportableState
    callbacks = (c for c in trainer.callback_handler.callbacks if not is_logger(c))
    candidates = [*callbacks, trainer.data_collator, trainer.compute_loss_func]
    own = (c for c in candidates if is_users(c) or isinstance(c, exportable))
    return [owner for owner in own if hasattr(owner, "__dict__")]


def shared_objects(trainer: Trainer) -> list[Any]:
    """What a callback may refer to, and is no part of its state. Weights are restored apart."""
    shared = [trainer, trainer.args, trainer.state, trainer.accelerator, trainer.processing_class]
    shared += [trainer.optimizer, trainer.lr_scheduler, *trainer.callback_handler.callbacks]
    for module in (model_of(trainer), *(module for _, module in modules_held_by(trainer))):
        layers = list(module.modules())
        shared += [*layers, *module.parameters(), *module.buffers()]
        shared += [vars(layer).get(name) for layer in layers for name in ("config", "tokenizer")]
    return shared


@cache
def _names_used_by(kind: type) -> frozenset[str]:
    methods = (getattr(own, "__wrapped__", own) for own in vars(kind).values())
    return frozenset(
        name for own in methods if isinstance(own, FunctionType) for name in own.__code__.co_names
    )
