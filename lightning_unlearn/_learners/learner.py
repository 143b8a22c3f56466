"""The seam between the library and the ways in which a model can be trained.

Nothing outside a learner asks which one it is. Defining a subclass registers it.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.packages import require_whole_weights
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    put_weights,
    read_weights,
    save_weights,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import Numbers

Builder = Callable[[], nn.Module]


@dataclass
class LoadOptions:
    """The keywords of ``load``. A learner reads those that concern it."""

    aggregate: Any = None
    model_factory: Builder | None = None
    without_tainted: bool = False
    single: bool = False

    @classmethod
    def of(cls, tracker: Tracker) -> "LoadOptions":
        return cls(tracker.sharding and tracker.sharding.aggregate, tracker.model_factory)


@dataclass
class TrainedRun:
    """What training a run gave. ``file`` is what the next run of its chain resumes from."""

    file: bytes
    weights: str
    batches: list[Numbers]
    steps: int | None = None
    """Their number, where ``batches`` are whole passes over the rows."""


Chain = list[tuple[RunRecord, Callable[[bytes | None], TrainedRun]]]
"""Recorded runs that each resume the one before, with a function that trains each one again."""


class Learner:
    """How one kind of model trains, what it stores, what a deletion redoes and what that costs.

    The base class serves models that something else trained, such as a federation: they have one
    file of weights, which can be loaded and treated by an approximate method.

    Attributes:
        kind: Marks its models in the store.
        default_method: The exact method that serves a request which names none.
        plans_batches: It orders and seeds the batches itself, so that the sampler, the workers and
            validation's use of random numbers do not shape the weights.
        checkpoints_hold_model: Whether a checkpoint from its training can stand in for the model.
        redoes_earlier_fits: A request also trains again, from their recorded settings, the earlier
            fits of the same name that the model was started from.
        takes_split_weights: It trains under strategies such as FSDP.
    """

    kind: ClassVar[str] = ""
    default_method: ClassVar[str] = "retrain"
    plans_batches: ClassVar[bool] = False
    checkpoints_hold_model: ClassVar[bool] = True
    redoes_earlier_fits: ClassVar[bool] = False
    takes_split_weights: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        # The latest is asked first, so a subclass can take over some of its parent's models.
        _LEARNERS.insert(0, cls())

    def check_strategy(self, trainer: Trainer) -> None:
        if not self.takes_split_weights:
            require_whole_weights(trainer, "SISA, a probe or a model that was trained elsewhere")

    # How it trains

    def trains(self, tracker: Tracker, module: LightningModule) -> bool:
        """Whether it fits this module, under a callback with these settings."""
        return False

    def fit_hooks(self, tracker: Tracker) -> Callback:
        """Gets the hooks of one ``trainer.fit``, from ``setup`` on, and records the model."""
        raise UnlearnError(f"{type(self).__name__} defines no fit_hooks. Add that method.")

    def evaluation_hooks(self, tracker: Tracker) -> Callback:
        """Gets the hooks of one ``validate``, ``test`` or ``predict``."""
        return Callback()

    # What it stores

    def recorded(self, model: Model) -> bool:
        """Whether it wrote this record."""
        return model.kind == self.kind

    def load(
        self, store: Store, model: Model, module: nn.Module, options: LoadOptions
    ) -> nn.Module:
        """Give an unbound ``module`` the model's weights, and return what answers for it."""
        if options.without_tainted:
            raise nothing_left(model)
        state = read_weights(store, model, Start.of(store, model))
        check_architecture(module, state, model.label)
        put_weights(module, state)
        return module

    def members(self, model: Model) -> list[int | None]:
        """The shards whose weights an approximate method may change; None for the whole model."""
        return [None]

    def save_members(
        self, job: Job, draft: Model, states: Mapping[int | None, State], start: Start
    ) -> str:
        """Store the members that a method changed, and return the model's weights hash."""
        return save_weights(job.store, draft, states[None], start)

    def after_request(self, job: Job, model: Model) -> Path | str | None:
        """On every rank, once the module has the new weights. Returns any checkpoint it saves."""
        return None

    # What a deletion redoes

    def redo(self, job: Job, *, afresh: bool, everything: bool) -> Redo:
        """The training that rids the job's model of the erased rows. See :class:`Redo`."""
        raise _not_trained_here(job.record)

    # Training again as a check, which leaves no trace in the store

    def can_replay(self, store: Store, model: Model) -> bool:
        return True

    def chains(self, job: Job, wanted: Collection[int]) -> AbstractContextManager[Iterable[Chain]]:
        """For a replay: the chains that hold any of the ``wanted`` runs."""
        raise _not_trained_here(job.record)

    def changed_surroundings(self, job: Job, version: Model) -> str | None:
        """What else could have moved a replay's bits, where no Lightning Trainer trains."""
        return None

    def replay_derived(self, job: Job) -> str | None:
        """For a replay: make again what follows from the weights, and name it if it differs."""
        return None

    def solve(self, job: Job, start: Start, result_of: Callable[[RunRecord], Any]) -> str:
        """For a model that is computed from its runs' results: compute it, and return its hash."""
        raise _not_trained_here(job.record)

    def train_reference(
        self, job: Job, left_out: Erased, seed: int, start: Start, build: Builder | None
    ) -> nn.Module:
        """A new model from ``start`` without these rows, with ``seed`` for all chance."""
        raise _not_trained_here(job.record)


_LEARNERS: list[Learner] = []


def learner_for(tracker: Tracker, module: LightningModule) -> Learner:
    """The one that fits this module."""
    return next(learner for learner in _LEARNERS if learner.trains(tracker, module))


def learner_of(model: Model) -> Learner:
    """The one that recorded this model."""
    return next((learner for learner in _LEARNERS if learner.recorded(model)), Learner())


def nothing_left(model: Model) -> UnlearnError:
    return UnlearnError(
        f"without_tainted=True leaves nothing of {model.label!r}: all of it holds erased "
        "samples. Wait for the request, or finish it with trainer.unlearn."
    )


def _not_trained_here(model: Model) -> UnlearnError:
    return UnlearnError(
        f"{model.label!r} cannot be retrained here: no Trainer with our callback recorded its "
        "training. Use an approximate method, or fit it with the callback."
    )
