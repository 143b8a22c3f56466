"""Copying a strategy for another Trainer, and the processes that it starts."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import Strategy
from torch import nn

from lightning_unlearn._lightning.packages import classes, from_package_of
from lightning_unlearn._runtime.patches import do_nothing, patched

_REPLACED_METHODS = (
    "save_checkpoint",
    "load_checkpoint",
    "remove_checkpoint",
    "process_dataloader",
    "configure_ddp",
    "setup_environment",
    "setup_optimizers",
    "_setup_model",
)
_STOCK_STRATEGIES = classes("strategies.SingleDeviceStrategy", "strategies.DDPStrategy")
_STOCK_ATTRIBUTES = {name for kind in _STOCK_STRATEGIES for name in vars(kind())}
_SPLITTING_STRATEGIES = classes("strategies.FSDPStrategy", "strategies.ModelParallelStrategy")


def has_own_strategy(trainer: Trainer) -> bool:
    return type(trainer.strategy) not in (*_STOCK_STRATEGIES, *_SPLITTING_STRATEGIES)


def communication_hook(trainer: Trainer) -> Callable[..., Any] | None:
    return getattr(trainer.strategy, "_ddp_comm_hook", None)


def strategy_state(strategy: Strategy) -> dict[str, Any]:
    """The attributes that can remember a fit: those of a subclass, and a hook's state."""
    stock = {*_STOCK_ATTRIBUTES, *_REPLACED_METHODS} - {"_ddp_comm_state"}
    for kind in (kind for kind in _SPLITTING_STRATEGIES if isinstance(strategy, kind)):
        stock |= vars(kind()).keys()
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


def accelerator_for_child(trainer: Trainer) -> Any:
    """Older versions admit ``FSDPStrategy`` only if the accelerator is given by its name."""
    is_fsdp1 = type(trainer.strategy) in classes("strategies.FSDPStrategy")
    return "cuda" if is_fsdp1 else trainer.accelerator


def join_running_processes(trainer: Trainer) -> None:
    """Start and connect no processes, since another Trainer has done so."""
    vars(trainer.strategy).update(_launcher=None, setup_distributed=do_nothing)
    if isinstance(trainer.strategy, _SPLITTING_STRATEGIES):
        vars(trainer.strategy).update(setup_environment=do_nothing)


def connect_processes(trainer: Trainer) -> None:
    """As a fit does first. ``ModelParallelStrategy`` wants a module to hand its mesh to."""
    with patched(trainer.strategy, _lightning_module=LightningModule()):
        trainer.strategy.setup_environment()


@contextmanager
def before_optimizers(trainer: Trainer, listener: Callable[[], None]) -> Iterator[None]:
    """Call ``listener`` once the module is built and placed, and after any earlier listeners."""
    earlier = vars(trainer.strategy).get("setup_optimizers")
    listeners = [*getattr(earlier, "listeners", ()), listener]
    set_up = getattr(earlier, "set_up", trainer.strategy.setup_optimizers)

    def tell_and_set_up(trainer: Trainer) -> None:
        for listener in listeners:
            listener()
        set_up(trainer)

    vars(tell_and_set_up).update(listeners=listeners, set_up=set_up)
    with patched(trainer.strategy, setup_optimizers=tell_and_set_up):
        yield


def build_and_split(trainer: Trainer) -> None:
    """Do to the attached module what a fit does between ``setup`` and the optimisers."""
    trainer.lightning_module._device_mesh = getattr(trainer.strategy, "_device_mesh", None)
    from_package_of(trainer, "trainer.call._call_configure_model")(trainer)
    fitting = from_package_of(trainer, "trainer.states.TrainerFn").FITTING
    with patched(trainer.state, fn=fitting), patched(trainer.strategy, setup_optimizers=do_nothing):
        trainer.strategy.setup(trainer)


def wrap_no_further(trainer: Trainer, outermost: nn.Module) -> None:
    """``FSDPStrategy`` would flatten the parts of parameters a second time."""
    vars(trainer.strategy).update(_setup_model=lambda model: outermost)


def describe_splitting(trainer: Trainer) -> dict[str, Any]:
    """The arguments of a splitting strategy that change the arithmetic."""
    names = ("sharding_strategy", "mixed_precision", "_data_parallel_size", "_tensor_parallel_size")
    state = vars(trainer.strategy) if isinstance(trainer.strategy, _SPLITTING_STRATEGIES) else {}
    return {name.lstrip("_"): str(state[name]) for name in names if name in state}


def own_parts_saved(
    trainer: Trainer, weights: Callable[[], Any], optimizer_state: Callable[[Any], Any]
) -> AbstractContextManager[None]:
    """Have a dumped checkpoint hold what these give, in place of what the strategy gathers."""
    return patched(
        trainer.strategy, lightning_module_state_dict=weights, optimizer_state=optimizer_state
    )
