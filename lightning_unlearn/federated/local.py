"""A client's own work: training a copy of the module on its loader, with a real Trainer."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader, Dataset

from lightning_unlearn._data.loaders import altered, batch_size_of, is_stream, offered_indices
from lightning_unlearn._lightning.lone_trainers import lone_trainer
from lightning_unlearn._lightning.module_copies import built_by, copy_of
from lightning_unlearn._lightning.packages import PACKAGES, Callback, classes, require_one_process
from lightning_unlearn._lightning.placement import Placement
from lightning_unlearn._lightning.pre_fit_state import OwnCallback
from lightning_unlearn._lightning.routine_messages import quiet
from lightning_unlearn._lightning.settings import describe_environment
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import (
    isolated,
    owned_generators,
    seed_generators,
    seed_globals,
)
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.module_state import set_modes
from lightning_unlearn._weights.stored import copied, put_weights, state_of
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.client_task import ClientCopy, ClientTask
from lightning_unlearn.federated.rounds import Order, Update
from lightning_unlearn.federated.weighted_mean import Dropout
from lightning_unlearn.functional.batches import count_rows
from lightning_unlearn.requests.plain import plain

# A client's checkpoints would be unrecorded copies of the model, and there is no validation.
_FIXED = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "limit_val_batches": 0,
    "num_sanity_val_steps": 0,
}
_LEFT_OUT = (OwnCallback, *classes("callbacks.Checkpoint", "callbacks.EarlyStopping"))


class LocalTraining:
    """Each piece of work gets a new module and Trainer, so nothing passes between clients.

    Args:
        build: Gives a module that this class may change.
        options: Arguments for the ``Trainer``.
    """

    def __init__(
        self, build: Callable[[], LightningModule], options: Mapping[str, Any] | None
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise UnlearnError(
                f"trainer_options is a {type(options).__name__}. Give the Trainer's arguments as "
                "a dict, such as {'gradient_clip_val': 1.0}."
            )
        self._build, self.options = build, dict(options or {})
        self._said: set[str] = set()
        if taken := sorted(self.options.keys() & {*_FIXED, "max_epochs"}):
            raise UnlearnError(
                f"trainer_options sets {some(taken)}, which the federation decides. Leave that "
                "out; local_epochs= sets the epochs, and on_round= can log and validate."
            )

    def environment(self, module: LightningModule) -> dict[str, Any]:
        """Also checks the module and the options."""
        with quiet():
            return describe_environment(self._trainer(module))

    def _trainer(self, module: LightningModule, epochs: int = 1, *own: Callback) -> Trainer:
        package = next((p for p in PACKAGES if isinstance(module, p.LightningModule)), None)
        if package is None:
            raise UnlearnError(
                f"The model is a {type(module).__name__}. Pass a LightningModule, with its "
                "training_step and configure_optimizers."
            )
        options: dict[str, Any] = {"devices": 1, **copy.deepcopy(self.options), **_FIXED}
        options["max_epochs"] = epochs
        options["callbacks"] = [*own, *_kept(options.get("callbacks"))]
        try:
            trainer = lone_trainer(package, options)
        except Exception as error:
            raise UnlearnError(f"trainer_options do not make a Trainer: {error}") from error
        require_one_process(trainer)
        return trainer

    def train(self, loader: Iterable[Any], state: State, epochs: int, seed: int) -> Update:
        counter = _Counter(is_stream(loader))
        with self._seeded(loader, state, seed) as (module, own_loader):
            configured = _kept(module.configure_callbacks())
            vars(module)["configure_callbacks"] = lambda: configured
            trainer = self._trainer(module, epochs, counter)
            trainer.fit(module, own_loader)
        if not counter.batches:
            raise UnlearnError("its loader yields no batch; check its length against drop_last")
        return Update(copied(state_of(module)), rows_of(loader) or counter.rows, _logged(trainer))

    def validate(self, loader: Iterable[Any], state: State) -> Update:
        """What ``validation_step`` logs. The update has no weights."""
        counter = _Counter(is_stream(loader))
        with self._seeded(loader, state, 0) as (module, own_loader):
            trainer = self._trainer(module, 1, counter)
            trainer.limit_val_batches = 1.0
            trainer.validate(module, own_loader, verbose=False)
        return Update({}, rows_of(loader) or counter.rows, _logged(trainer))

    def perform(self, loader: Iterable[Any], state: State, task: ClientTask) -> Update:
        with self._seeded(loader, state, task.seed) as (module, own_loader):
            placement = Placement(self._trainer(module), module)
            client = ClientCopy(module, own_loader, placement)
            with placement.active(), torch.enable_grad():
                task.run(client)
        buffers = dict(module.named_buffers(remove_duplicate=False))
        fixed = {} if task.learns_statistics else buffers
        changed = {name: value for name, value in state_of(module).items() if name not in fixed}
        return Update(state | copied(changed), client.rows)

    @contextmanager
    def _seeded(
        self, loader: Iterable[Any], state: State, seed: int
    ) -> Iterator[tuple[LightningModule, Iterable[Any]]]:
        with isolated(loader), self._warning_once(), quiet():
            module = self._build()
            put_weights(module, state)
            seed_globals(seed)
            seed_generators(owned_generators(loader), seed)
            # A copy has no persistent workers left over from an earlier round.
            yield module, altered(loader) if isinstance(loader, DataLoader) else loader

    @contextmanager
    def _warning_once(self) -> Iterator[None]:
        """Each Trainer would repeat the last one's warnings, for every client in every round."""
        show = warnings.showwarning

        def show_if_new(message: Warning | str, *details: Any, **more: Any) -> None:
            if str(message) not in self._said:
                self._said.add(str(message))
                show(message, *details, **more)

        with patched(warnings, showwarning=show_if_new):
            yield


class LocalClients:
    """Clients that are loaders in this process."""

    def __init__(
        self,
        loaders: Mapping[str, Iterable[Any]],
        model: LightningModule,
        factory: Callable[[], LightningModule] | None,
        options: Mapping[str, Any] | None,
        described: Mapping[str, Any],
    ) -> None:
        """``described`` is what ``describe_module`` gives, with the modes to train in."""
        self._loaders, self._model, self._factory = loaders, model, factory
        self.described = described
        self.training = LocalTraining(self.new_module, options)

    def new_module(self) -> LightningModule:
        with isolated():
            module = built_by(self._factory, self._model) if self._factory else copy_of(self._model)
        set_modes(module, self.described)
        return module

    def present(self, enough: Callable[[list[str]], bool] | None = None) -> list[str]:
        return list(self._loaders)

    def rows(self, name: str) -> int | None:
        return rows_of(self._loaders[name])

    def setup(self, name: str) -> dict[str, Any]:
        loader = self._loaders[name]
        batching = {
            "batch_size": batch_size_of(loader),
            "drop_last": getattr(loader, "drop_last", None),
        }
        return self._shared_setup | batching

    def train(
        self, order: Order, names: list[str], state: State
    ) -> Iterator[tuple[str, Update | Dropout]]:
        for name in names:
            arguments = (self._loaders[name], state, order.epochs, order.seed_of(name))
            yield name, _answer(self.training.train, *arguments)

    def can_perform(self, name: str, task: ClientTask) -> bool:
        return name in self._loaders

    def perform(
        self, tasks: Mapping[str, ClientTask], state: State
    ) -> Iterator[tuple[str, Update | Dropout]]:
        for name, task in tasks.items():
            yield name, _answer(self.training.perform, self._loaders[name], state, task)

    @cached_property
    def _shared_setup(self) -> dict[str, Any]:
        options = {k: v for k, v in self.training.options.items() if k != "default_root_dir"}
        frozen = {"frozen parameters": self.described["frozen"]}
        return {**plain(options), **self.described["constants"], **frozen}


def checked_loader(name: str, loader: object) -> Iterable[Any]:
    if isinstance(loader, Iterator | Dataset | str | Mapping) or not isinstance(loader, Iterable):
        raise UnlearnError(
            f"Client {name!r} has a {type(loader).__name__}, not batches that can be read in "
            "every round. Wrap its dataset in a DataLoader."
        )
    return loader


def rows_of(loader: Iterable[Any]) -> int | None:
    if isinstance(loader, DataLoader) and not is_stream(loader):
        return len(offered_indices(loader))
    return None


def _answer(work: Callable[..., Update], *arguments: Any) -> Update | Dropout:
    try:
        return work(*arguments)
    except Exception as error:
        dropout = Dropout(f"{type(error).__name__}: {error}")
        dropout.__cause__ = error
        return dropout


def _logged(trainer: Trainer) -> dict[str, float]:
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def _kept(callbacks: object) -> list[object]:
    listed = callbacks if isinstance(callbacks, list | tuple) else [callbacks]
    return [c for c in listed if c is not None and not isinstance(c, _LEFT_OUT)]


class _Counter(Callback):
    """A stream has no length, so its weight in the mean is the rows of its first epoch."""

    def __init__(self, counts_rows: bool) -> None:
        self._counts_rows = counts_rows
        self.batches = self.rows = 0

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, *_: int
    ) -> None:
        self.batches += 1
        if self._counts_rows and not trainer.current_epoch:
            self.rows += count_rows(batch)

    def on_validation_batch_start(self, *arguments: Any) -> None:
        self.on_train_batch_start(*arguments)
