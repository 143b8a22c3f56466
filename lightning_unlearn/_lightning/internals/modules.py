"""What Lightning keeps on a module, and attaching one to a Trainer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from typing import Any

from lightning.pytorch import LightningDataModule, LightningModule, Trainer
from lightning.pytorch.core.optimizer import _configure_optimizers
from torch.optim import Optimizer

from lightning_unlearn._lightning.packages import PACKAGES, classes
from lightning_unlearn._runtime.internals import uncompiled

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


def share_hyperparameters(module: object, source: object) -> None:
    """A later change to the ``hparams`` of either is then a change to both."""
    if "_hparams" in vars(source):
        vars(module)["_hparams"] = vars(source)["_hparams"]


def divert_module_loads(
    before_state: Callable[[Any, Mapping[str, Any], bool], None],
    before_checkpoint: Callable[[dict[str, Any]], None],
) -> None:
    """Hear of each ``load_state_dict`` and ``load_from_checkpoint`` of any LightningModule."""

    def load_state_dict(
        self: Any, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        before_state(self, state_dict, strict)
        base = next(kind for kind in classes("LightningModule") if isinstance(self, kind))
        return super(base, self).load_state_dict(state_dict, strict, assign)  # type: ignore[arg-type]

    def heard(load: Any, kind: type, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        before_checkpoint(checkpoint)
        return load(kind, checkpoint, *args, **kwargs)

    for package in PACKAGES:
        package.LightningModule.load_state_dict = load_state_dict
        saving = vars(import_module(f"{package.__name__}.core.saving"))
        saving["_load_state"] = partial(heard, saving["_load_state"])


@contextmanager
def scripting_modules() -> Iterator[None]:
    """TorchScript reads every property of a module, and ``trainer`` raises if there is none."""
    kinds: Any = classes("LightningModule")
    before = [kind._jit_is_scripting for kind in kinds]
    try:
        for kind in kinds:
            kind._jit_is_scripting = True
        yield
    finally:
        for kind, value in zip(kinds, before, strict=True):
            kind._jit_is_scripting = value
