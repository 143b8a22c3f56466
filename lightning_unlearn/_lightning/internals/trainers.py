"""Building a Trainer, and steering its fit loop."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from importlib import import_module, metadata
from typing import Any, TypeVar

from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer

from lightning_unlearn._lightning.internals.checkpoints import choose_checkpoint_with
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._runtime.patches import do_nothing, patched

AnyTrainer = TypeVar("AnyTrainer", bound=Trainer)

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
