"""How a fit asks for its loaders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import LightningDataModule, Trainer
from lightning_utilities.core.inheritance import get_all_subclasses
from torch.utils.data import BatchSampler, DataLoader

from lightning_unlearn._lightning.packages import from_package_of
from lightning_unlearn._runtime.patches import do_nothing, patched

Ask = Callable[[], Any]
"""Returns loaders, as a ``train_dataloader`` or ``val_dataloader`` hook does."""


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
