"""Running a recorded plain fit again, from its starting weights and random state."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.functional.weights import State
from lightning_unlearn.store import Erased, Model
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.store.records import Use
from lightning_unlearn.training.children import Children, require_own_optimizers
from lightning_unlearn.training.feed import Feed
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.packages import Callback
from lightning_unlearn.training.pristine import OwnCallback, restore_module, snapshot_module
from lightning_unlearn.training.randomness import (
    isolated,
    owned_generators,
    restore_global_state,
    restore_states,
    seed_generators,
    seed_globals,
)
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.recorded_fit import (
    RecordedFit,
    RecordedFitCallback,
    Retraining,
    recorded_random,
)
from lightning_unlearn.training.starting_state import describe_modes, set_modes
from lightning_unlearn.training.stored_weights import (
    Start,
    copied,
    put_weights,
    state_of,
)


@dataclass
class Trained:
    """The outcome of training that was not recorded."""

    state: State
    batches: list[Numbers]


class Rewind(Callback, OwnCallback):
    """Restores each thing at the hook where it was recorded.

    Args:
        random: The recorded random state, a seed to use instead, or None to leave it alone.
    """

    def __init__(
        self, job: Job, start: Start, modes: dict[str, Any], random: dict[str, Any] | int | None
    ) -> None:
        self._job, self._start, self._modes, self._random = job, start, modes, random
        recorded = random if isinstance(random, dict) else {}
        self._loaders = {use: deque(recorded.get(use, ())) for use in ("train", "validate")}
        self._seeded: set[int] = set()

    def prepare(self) -> None:
        """Before the fit, since callbacks copy the module in their ``setup``."""
        job = self._job
        restore_module(job.trainer, job.module)
        put_weights(job.module, self._start.state)
        set_modes(job.module, self._modes)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if isinstance(self._random, dict):
            restore_global_state(self._random["global"])
        elif self._random is not None:
            seed_globals(self._random)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        require_own_optimizers(trainer, pl_module, self._job.trainer)
        put_weights(pl_module, self._start.state)

    def on_loader(self, use: Use, loader: Any) -> None:
        generators = owned_generators(loader)
        if isinstance(self._random, int):
            seed_generators([g for g in generators if id(g) not in self._seeded], self._random)
            self._seeded.update(map(id, generators))
        elif self._loaders[use] and not restore_states(generators, self._loaders[use].popleft()):
            warn(
                "The loader's generators differ from the recorded ones; the bits may not reproduce."
            )


def recorded_rewind(job: Job, start: Start, seed: int | None = None) -> Rewind:
    rank = ranks_of(job.store).rank
    random = recorded_random(job.store, job.record) if seed is None else seed + rank
    return Rewind(job, start, job.record.recipe["module"], random)


class _Retrain(RecordedFitCallback):
    def __init__(self, job: Job, retraining: Retraining) -> None:
        self._job, self._retraining = job, retraining

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        job = self._job
        self.fit = self.last = RecordedFit(
            job.store, job.tracking, trainer, pl_module, self._retraining
        )


def retrain(job: Job, rewind: Rewind, retraining: Retraining) -> tuple[Model, str] | None:
    """Train the user's module in place as a draft, and return that with its weights hash."""
    parent, recorder = job.trainer, _Retrain(job, retraining)
    display = [bar] if (bar := parent.progress_bar_callback) else []
    children = _children(job, f"request-{retraining.request}")
    with _rolled_back(job, only_on_failure=True), _lone_row_explained():
        child = children.build([rewind, recorder, *display], place=job.record.recipe["place"])
        rewind.prepare()
        children.fit(child, job.module, job.sources)
    # From here on the user's Trainer saves and carries on the retrained state.
    parent.optimizers = child.optimizers
    parent.strategy.lr_scheduler_configs = child.lr_scheduler_configs
    parent.precision_plugin.load_state_dict(child.precision_plugin.state_dict())
    fit = recorder.last
    return None if fit.weights is None else (fit.model, fit.weights)


def train_unrecorded(
    job: Job, erased: Erased, *, seed: int | None = None, start: Start | None = None
) -> Trained:
    """Train a plain model again without ``erased``, leaving no trace in the store or the module.

    Args:
        seed: For shuffles, augmentation and dropout, in place of the recorded random state.
        start: In place of the recorded starting weights.
    """
    rewind = recorded_rewind(job, start or Start.of(job.store, job.record), seed)
    feed = Feed(job.store, job.tracking.naming, lambda census: erased, rewind.on_loader)
    children = _children(job, None)
    with _rolled_back(job, only_on_failure=False), ExitStack() as stack:
        stack.enter_context(children.borrowing_callbacks())
        child = children.build([rewind], place=job.record.recipe["place"])
        stack.enter_context(feed.attached(child))
        rewind.prepare()
        children.fit(child, job.module, job.sources)
        state = ranks_of(job.store).lead(lambda: copied(state_of(job.module)))
        return Trained(state, feed.log.training_batches(job.store))


def _children(job: Job, label: str | None) -> Children:
    ranks = ranks_of(job.store)
    return Children(job.trainer, label, ranks, together=ranks.size > 1)


@contextmanager
def _lone_row_explained() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if not str(error).startswith("Expected more than 1 value per channel"):
            raise
        raise UnlearnError(
            "The remaining rows leave a batch of one, on which BatchNorm cannot train, so the "
            "request stays pending. Repeat it with a loader that has drop_last=True, and "
            "waive=['settings']."
        ) from error


@contextmanager
def _rolled_back(job: Job, *, only_on_failure: bool) -> Iterator[None]:
    module, trainer = job.module, job.trainer
    state, modes = copied(state_of(module)), describe_modes(module)
    attributes, device, failed = snapshot_module(trainer, module), module.device, True
    try:
        with isolated():
            yield
        failed = False
    finally:
        if failed or not only_on_failure:
            restore_module(trainer, module, attributes)
            put_weights(module, state)
            set_modes(module, modes)
        for name, part in module.named_modules():
            part.training = name not in modes["eval"]
        module.to(device).trainer = trainer
