"""The only place that touches Lightning's private parts: its loops, connectors and strategies.

``tests/lightning/test_internals.py`` names the part that an upgrade has changed.
"""

import copy
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from importlib import import_module, metadata
from types import MethodType
from typing import Any, ClassVar, TypeVar

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class
from lightning.pytorch.core.optimizer import _configure_optimizers
from lightning.pytorch.strategies import Strategy
from lightning_utilities.core.inheritance import get_all_subclasses
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader

from lightning_unlearn._lightning.packages import PACKAGES, classes, from_package_of
from lightning_unlearn._runtime.internals import uncompiled
from lightning_unlearn._runtime.patches import do_nothing, patched

T = TypeVar("T")
AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)
Ask = Callable[[], Any]
"""Returns loaders, as a ``train_dataloader`` or ``val_dataloader`` hook does."""

# Modules

TRAINER_ATTRIBUTE = "_trainer"
MODULE_ATTRIBUTES = frozenset({TRAINER_ATTRIBUTE, "_device", "_dtype", "_current_fx_name"})
"""The attributes that Lightning changes on a module while it runs it."""


def attached_trainer(module: object) -> Trainer | None:
    """The module's Trainer. The public property raises if there is none."""
    return getattr(module, TRAINER_ATTRIBUTE, None)


def compiled_in_place(given: Any) -> Any:
    """The module in what ``torch.compile`` returned, with its steps compiled, as in ``fit``."""
    module = uncompiled(given)
    for package in PACKAGES:
        is_wrapped = module is not given and isinstance(module, package.LightningModule)
        if is_wrapped and module._compiler_ctx is None:
            import_module(f"{package.__name__}.utilities.compile").from_compiled(given)
    return module


def optimizers_and_schedulers(module: LightningModule) -> tuple[list[Optimizer], list[Any]]:
    """New ones from ``configure_optimizers``, in whichever of its forms it returns them."""
    return _configure_optimizers(module.configure_optimizers())[:2]  # type: ignore[arg-type]


def attach(
    trainer: Trainer,
    module: LightningModule,
    train: Any,
    val: Any,
    datamodule: LightningDataModule | None,
) -> None:
    """Connect the module, its callbacks and the data, as ``fit`` does before it runs a hook."""
    trainer.strategy.connect(module)
    trainer._callback_connector._attach_model_callbacks()
    trainer._data_connector.attach_data(module, train, val, datamodule=datamodule)


# Building Trainers

_REGISTRIES = [
    import_module(f"{package}.utilities.registry")
    for package in ("lightning.fabric", "lightning_fabric")
]
# Each Trainer searches all installed packages for callbacks, which takes longer than a small fit.
_entry_points = cache(metadata.entry_points)

# Before Lightning 2.5.1 there is no such argument, and a Trainer always logs them.
NO_HYPERPARAMETER_LOG = dict.fromkeys(
    {"enable_autolog_hparams"} & inspect.signature(Trainer).parameters.keys(), False
)


def quickly_built(kind: type[AnyTrainer], **options: Any) -> AnyTrainer:
    first, second = (patched(registry, entry_points=_entry_points) for registry in _REGISTRIES)
    with first, second:
        return kind(**options)


def hidden_flags(trainer: Trainer) -> dict[str, Any]:
    """The Trainer's arguments that it keeps under no public name."""
    # Lightning 2.4 and the early 2.5 cannot validate by the clock.
    seconds = getattr(trainer, "_val_check_time_interval", None)
    timed = {} if seconds is None else {"val_check_interval": {"seconds": seconds}}
    return timed | {"detect_anomaly": trainer._detect_anomaly}


def has_time_limit(timer: object) -> bool:
    return bool(vars(timer)["_duration"])


def time_limit(timer: object) -> dict[str, Any]:
    """Its length, and whether it is looked at after each "step" or each "epoch"."""
    interval = "epoch" if vars(timer)["_interval"] == "epoch" else "step"
    return {"seconds": vars(timer)["_duration"], "interval": interval}


def skip_module_callbacks(trainer: Trainer) -> None:
    """Leave the module's ``configure_callbacks`` uncalled."""
    vars(trainer._callback_connector)["_attach_model_callbacks"] = do_nothing


def ignore_cluster(trainer: Trainer) -> None:
    """Neither write nor resume the checkpoints with which SLURM requeues a job."""
    choose_checkpoint_with(trainer, do_nothing)
    trainer._accelerator_connector.cluster_environment = LightningEnvironment()


# The fit loop


def before_fits(listener: Callable[[Any], None]) -> None:
    """Call ``listener(module)`` as any Trainer begins a fit, with or without our callback."""

    def listened_to(fit: Any) -> Any:
        @wraps(fit)
        def tell_and_fit(self: Trainer, model: Any, *args: Any, **kwargs: Any) -> Any:
            listener(model)
            return fit(self, model, *args, **kwargs)

        vars(tell_and_fit)["listener"] = listener
        return tell_and_fit

    for kind in classes("Trainer"):
        if getattr(fit := vars(kind)["_fit_impl"], "listener", None) is not listener:
            kind._fit_impl = listened_to(fit)  # type: ignore[attr-defined]


def fit_loop_replaced(trainer: Trainer, run: Callable[[], None]) -> AbstractContextManager[None]:
    return patched(trainer.fit_loop, run=run)


def sanity_check_skipped(trainer: Trainer) -> AbstractContextManager[None]:
    return patched(trainer, _run_sanity_check=do_nothing)


def set_max_epochs(trainer: Trainer, epochs: int | None) -> None:
    trainer.fit_loop.max_epochs = epochs


def resume_by_epochs(trainer: Trainer) -> None:
    """With ``max_steps``, Lightning would take any checkpoint for one from within an epoch."""
    vars(trainer.fit_loop)["_iteration_based_training"] = lambda: False


def epochs_processed(trainer: Trainer) -> int:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return int(epochs.processed)


def batches_processed(trainer: Trainer) -> int:
    """In all epochs, with those before a resumed checkpoint."""
    batches: Any = trainer.fit_loop.epoch_loop.batch_progress.total
    return int(batches.processed)


# Loaders


def _data_sources(trainer: Trainer) -> tuple[Any, Any]:
    return trainer.fit_loop._data_source, trainer.fit_loop.epoch_loop.val_loop._data_source


def given_data(trainer: Trainer) -> tuple[Any, Any]:
    """What the training and the validation loaders come from; None if from a module's hook."""
    train, val = (None if s.is_module() else s.instance for s in _data_sources(trainer))
    return train, val


def uses_datamodule(trainer: Trainer, datamodule: LightningDataModule) -> bool:
    return _data_sources(trainer)[0].instance is datamodule


def training_loader_is_started(trainer: Trainer) -> bool:
    return trainer.fit_loop._combined_loader is not None


def is_prefetching(trainer: Trainer) -> bool:
    """Whether the fit takes each training batch from its loader one step early."""
    fetcher: Any = trainer.fit_loop._data_fetcher
    return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None


def loader_hooks(trainer: Trainer) -> tuple[Ask, Ask, Callable[[Any], Any]]:
    """How a fit asks for its training and validation loaders, and then processes each one."""
    train, val = _data_sources(trainer)
    return train.dataloader, val.dataloader, trainer.strategy.process_dataloader


@contextmanager
def loader_hooks_replaced(
    trainer: Trainer, ask_train: Ask, ask_val: Ask, process: Callable[[Any], Any]
) -> Iterator[None]:
    train, val = _data_sources(trainer)
    with (
        patched(train, dataloader=_unpatching(ask_train)),
        patched(val, dataloader=_unpatching(ask_val)),
        patched(trainer.strategy, process_dataloader=process),
    ):
        yield


def _unpatching(ask: Ask) -> Ask:
    """Lightning patches DataLoader while it asks for loaders, and an error would leave that on."""
    patched_classes = (DataLoader, BatchSampler)

    def ask_or_unpatch() -> Any:
        try:
            return ask()
        except BaseException:
            for kind in set(patched_classes).union(*map(get_all_subclasses, patched_classes)):
                for name in ("__init__", "__setattr__", "__delattr__"):
                    if f"__old{name}" in vars(kind):
                        setattr(kind, name, vars(kind)[f"__old{name}"])
                        delattr(kind, f"__old{name}")
            raise

    return ask_or_unpatch


def supply_loaders(
    trainer: Trainer, ask_train: Ask, ask_val: Ask | None, process: Callable[[Any], Any]
) -> None:
    """Replace the hooks for good, whatever ``fit`` is given. No ``ask_val``, no validation."""
    train, val = _data_sources(trainer)
    vars(train).update(dataloader=ask_train)
    vars(val).update(dataloader=ask_val or do_nothing, is_defined=lambda: ask_val is not None)
    strategys_own = trainer.strategy.process_dataloader
    vars(trainer.strategy).update(process_dataloader=lambda loader: strategys_own(process(loader)))


def request_loaders(trainer: Trainer, *, train: bool, val: bool) -> None:
    """Ask for the loaders as a fit would, without starting them."""
    request = from_package_of(trainer, "trainer.connectors.data_connector._request_dataloader")
    for source, wanted in zip(_data_sources(trainer), (train, val), strict=True):
        if wanted:
            request(source)


def undivided_sampler(wrapper: Any) -> Any:
    """The user's sampler inside the ``DistributedSamplerWrapper`` that divides it among ranks."""
    return wrapper.dataset._sampler


# Checkpoints


def dump_checkpoint(trainer: Trainer) -> dict[str, Any]:
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def moment_of(checkpoint: Mapping[str, Any]) -> str:
    """Where a fit saved it: after a "batch", a "validation", an "epoch" or the whole "fit"."""
    loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = (loop[k]["current"] for k in ("epoch_progress", "epoch_loop.batch_progress"))
    if epochs["started"] == epochs["completed"]:
        return "fit"
    if epochs["processed"] > epochs["completed"]:
        return "epoch"
    return "batch" if batches["processed"] > batches["completed"] else "validation"


def fit_progress(trainer: Trainer) -> dict[str, Any]:
    return copy.deepcopy(trainer.fit_loop.state_dict())


def carry_progress_on(trainer: Trainer, progress: dict[str, Any]) -> None:
    """Leave it as a Trainer that has fitted before, which is not the same as one that resumes."""
    trainer.fit_loop.load_state_dict(copy.deepcopy(progress))
    trainer.fit_loop.restarting = False
    for loop in (
        trainer.fit_loop,
        trainer.fit_loop.epoch_loop,
        trainer.fit_loop.epoch_loop.val_loop,
    ):
        vars(loop).update(_loaded_from_state_dict=False, _resuming_from_checkpoint=False)


def choose_checkpoint_with(trainer: Trainer, choose: Callable[..., Any] | None) -> None:
    """``choose(stage, ckpt_path, **details)`` names what a run loads; None, as usual."""
    connector = vars(trainer._checkpoint_connector)
    connector.pop("_select_ckpt_path", None)
    if choose:
        connector["_select_ckpt_path"] = choose


def resume_from(trainer: Trainer, checkpoint: dict[str, Any] | None) -> None:
    """Resume the next fit from ``checkpoint``, and never from one that lies about."""
    path = None if checkpoint is None else "the store"
    choose_checkpoint_with(trainer, lambda *args, **kwargs: path)
    from_disk = trainer.strategy.load_checkpoint

    def load(source: Any, *args: Any, **kwargs: Any) -> Any:
        # A finder of the learning rate loads a checkpoint of its own.
        return checkpoint if str(source) == path else from_disk(source, *args, **kwargs)

    vars(trainer.strategy)["load_checkpoint"] = load


def checkpoint_diverted(
    trainer: Trainer, take: Callable[[Any, dict[str, Any]], None]
) -> AbstractContextManager[None]:
    """``take(path, checkpoint)`` gets what a fit would resume from, and nothing is restored."""
    connector, strategy = trainer._checkpoint_connector, trainer.strategy

    def read(path: Any = None, **options: Any) -> None:
        connector._ckpt_path = None
        if path:
            take(path, type(strategy).load_checkpoint(strategy, path, **options))

    return patched(connector, resume_start=read)


def route_checkpoints(
    trainer: Trainer,
    save: Callable[..., None],
    load: Callable[..., dict[str, Any]],
    remove: Callable[[Any], None],
) -> None:
    """Replace the strategy's three methods. Those of its class still reach the disk."""
    vars(trainer.strategy).update(
        save_checkpoint=save, load_checkpoint=load, remove_checkpoint=remove
    )


def after_background_saves(plugin: Any, action: Callable[[], T]) -> Future[T | None] | None:
    """Queue ``action`` behind an ``AsyncCheckpointIO``'s writes, to run unless one has failed."""
    while isinstance(plugin, classes("plugins.io.wrapper._WrappingCheckpointIO")):
        state = vars(plugin)
        if executor := state.get("_executor"):
            queued: Future[T | None] = executor.submit(_unless_failed, state, action)
            return queued
        plugin = state["_checkpoint_io"]
    return None


def _unless_failed(state: dict[str, Any], action: Callable[[], T]) -> T | None:
    return None if state["_error"] else action()


def has_just_saved(callback: Any, role: str, step: int) -> bool:
    """Whether a ``ModelCheckpoint`` has written its "best" or its "last" file at this step."""
    if callback._last_global_step_saved != step:
        return False
    return role == "last" or bool(callback.current_score == callback.best_model_score)


def checkpoint_folder(trainer: Trainer, callback: Any, dirpath: str | None) -> str:
    """Where a ``ModelCheckpoint`` that was built with ``dirpath`` saves."""
    with patched(callback, dirpath=dirpath):
        return str(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))


# Strategies

_REPLACED_METHODS = (
    "save_checkpoint",
    "load_checkpoint",
    "remove_checkpoint",
    "process_dataloader",
    "configure_ddp",
)
_STOCK_STRATEGIES = classes("strategies.SingleDeviceStrategy", "strategies.DDPStrategy")
_STOCK_ATTRIBUTES = {name for kind in _STOCK_STRATEGIES for name in vars(kind())}


def has_own_strategy(trainer: Trainer) -> bool:
    return type(trainer.strategy) not in _STOCK_STRATEGIES


def communication_hook(trainer: Trainer) -> Callable[..., Any] | None:
    return getattr(trainer.strategy, "_ddp_comm_hook", None)


def strategy_state(strategy: Strategy) -> dict[str, Any]:
    """The attributes that can remember a fit: those of a subclass, and a hook's state."""
    stock = {*_STOCK_ATTRIBUTES, *_REPLACED_METHODS} - {"_ddp_comm_state"}
    return {name: value for name, value in vars(strategy).items() if name not in stock}


def set_strategy_state(strategy: Strategy, state: dict[str, Any]) -> None:
    for name in strategy_state(strategy):
        del vars(strategy)[name]
    vars(strategy).update(state)


def unused_strategy(trainer: Trainer, state: dict[str, Any]) -> Strategy:
    """One like the Trainer's that another can take, with ``state`` for its own attributes."""
    twin = copy.copy(trainer.strategy)
    for name in _REPLACED_METHODS:
        vars(twin).pop(name, None)
    set_strategy_state(twin, state)
    vars(twin).update(
        _accelerator=None,
        _precision_plugin=None,
        _checkpoint_io=None,
        _lightning_module=None,
        _model=None,
        _optimizers=[],
        _lightning_optimizers=[],
        lr_scheduler_configs=[],
    )
    return twin


# Several processes

_SPAWNERS: tuple[Any, ...] = classes(
    "strategies.launchers.multiprocessing._MultiProcessingLauncher"
)


def spawns(trainer: Trainer) -> bool:
    """Whether the calling process only starts the ranks, and is none of them."""
    return isinstance(trainer.strategy.launcher, _SPAWNERS)


def after_spawned_fits(listener: Callable[..., None]) -> None:
    """Call ``listener(trainer, model, train, val, datamodule)`` in the process that spawned a fit.

    No hook runs there, and Lightning would leave a sharded module untrained without a word.
    """

    def listened_to(launch: Any) -> Any:
        @wraps(launch)
        def launch_and_tell(self: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
            results = launch(self, function, *args, **kwargs)
            if getattr(function, "__name__", None) == "_fit_impl":
                listener(kwargs["trainer"], *args[:4])
            return results

        vars(launch_and_tell)["listener"] = listener
        return launch_and_tell

    for spawner in _SPAWNERS:
        launch = vars(spawner)["launch"]
        if getattr(launch, "listener", None) is not listener:
            spawner.launch = listened_to(launch)


def ddp_only_synchronises(trainer: Trainer, module: nn.Module) -> AbstractContextManager[None]:
    """Give every rank the first one's weights, in place of wrapping the module for DDP."""
    synchronise = from_package_of(trainer, "overrides.distributed._sync_module_states")
    return patched(trainer.strategy, configure_ddp=partial(synchronise, module))


def data_parallel_flags(trainer: Trainer, state: dict[str, Any]) -> dict[str, Any]:
    """Arguments for another Trainer with the user's DDP arguments, hooks and cluster."""
    twin = unused_strategy(trainer, state)
    vars(twin).update(_parallel_devices=None)
    return {
        "strategy": twin,
        "sync_batchnorm": vars(twin)["_layer_sync"] is not None,
        "use_distributed_sampler": trainer._accelerator_connector.use_distributed_sampler,
    }


def join_running_processes(trainer: Trainer) -> None:
    """Start and connect no processes, since another Trainer has done so."""
    vars(trainer.strategy).update(_launcher=None, setup_distributed=do_nothing)


# Loggers


def logger_attributes_for(logger: Any, subfolder: str) -> dict[str, Any]:
    """With these, a CSV or TensorBoard logger starts new files in a subfolder of its own folder."""
    if isinstance(logger, classes("loggers.TensorBoardLogger")):
        return {
            "_experiment": None,
            "_sub_dir": os.path.join(vars(logger)["_sub_dir"] or "", subfolder),
        }
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return {"_experiment": None, "_version": os.path.join(version, subfolder)}


def uploads_checkpoints(logger: Any) -> bool:
    """Whether it acts on each saved checkpoint, and has no switch for that which is off."""
    idle = classes("loggers.Logger", "loggers.TensorBoardLogger")
    if type(logger).after_save_checkpoint in [vars(kind)["after_save_checkpoint"] for kind in idle]:
        return False
    # The names in Lightning's loggers for Weights & Biases, its own service and Neptune.
    return all(vars(logger).get(name, True) for name in ("_log_model", "_log_model_checkpoints"))


def mlflow_client(logger: Any) -> Any:
    """The public ``experiment`` would start a run, and is a dummy on other ranks."""
    return logger._mlflow_client


# LightningCLI


class ExtensibleCLI(LightningCLI):
    """A LightningCLI that can have subcommands which are no methods of the Trainer."""

    own_subcommands: ClassVar[dict[str, str]] = {}
    """Their names and descriptions."""

    def add_own_options(self, subcommand: str, parser: LightningArgumentParser) -> None:
        raise NotImplementedError

    def run_own_subcommand(self, subcommand: str) -> None:
        raise NotImplementedError

    def configured(self, key: str) -> Any:
        """An option of the chosen subcommand; None if the arguments were never parsed."""
        return self._get(self.config, key) if hasattr(self, "config") else None

    def _add_subcommands(self, parser: LightningArgumentParser, **kwargs: Any) -> None:
        # Lightning takes each subcommand's options from the Trainer's method of that name.
        own = self.own_subcommands
        theirs = {name: skip for name, skip in self.subcommands().items() if name not in own}
        with patched(self, subcommands=lambda: theirs):
            super()._add_subcommands(parser, **kwargs)
        assert parser._subcommands_action is not None
        for name, description in own.items():
            subparser = self.init_parser(**{"description": description, **kwargs.get(name, {})})
            self.add_own_options(name, subparser)
            self._add_arguments(subparser)
            self._subcommand_parsers[name] = subparser
            parser._subcommands_action.add_subcommand(name, subparser, help=description)

    def _run_subcommand(self, subcommand: str) -> None:
        if subcommand in self.own_subcommands:
            self.run_own_subcommand(subcommand)
        else:
            super()._run_subcommand(subcommand)

    def _add_configure_optimizers_method_to_model(self, subcommand: str | None) -> None:
        """Lightning builds ``--optimizer`` once, but every shard and replay needs a new one."""
        before = vars(self.model).get("configure_optimizers")
        super()._add_configure_optimizers_method_to_model(subcommand)
        if vars(self.model).get("configure_optimizers") is not before:
            parser = self._parser(subcommand)
            inits = map(self._automatic, (parser._optimizers, parser._lr_schedulers))
            build = partial(_build_optimizers, self.configure_optimizers, *inits)
            build.__code__ = _build_optimizers.__code__  # type: ignore[attr-defined]
            self.model.configure_optimizers = MethodType(build, self.model)

    def _automatic(self, register: dict[str, tuple[Any, str]]) -> Any:
        for key, (kind, link) in register.items():
            if link == "AUTOMATIC":
                init = self._get(self.config_init, key)
                if isinstance(kind, tuple):
                    return init
                path = f"{kind.__module__}.{kind.__name__}"
                return {"class_path": path, "init_args": init.as_dict() if init else {}}
        return None


def _build_optimizers(configure: Any, optimizer: Any, scheduler: Any, module: Any) -> Any:
    built = instantiate_class(module.parameters(), optimizer)
    return configure(module, built, instantiate_class(built, scheduler) if scheduler else None)
