"""Standing between a Trainer and its loaders, to leave erased rows out and log the rest."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.fabric.utilities.data import sized_len

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.weights import digest_of
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.records import Use
from lightning_unlearn.training.batch_log import BatchLog
from lightning_unlearn.training.capture import capturing
from lightning_unlearn.training.census import Census, Naming
from lightning_unlearn.training.loaders import is_stream
from lightning_unlearn.training.packages import classes, from_package_of
from lightning_unlearn.training.patching import patched
from lightning_unlearn.training.randomness import global_state, isolated, restore_global_state
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.streams import StreamReader


class Feed:
    """Loaders pass through it each time that Lightning asks for them.

    Args:
        admit: Given each new census, it checks and registers it, and says what to leave out.
        on_loader: Called with each of the user's loaders just before its first use.
    """

    def __init__(
        self,
        store: Store,
        naming: Naming,
        admit: Callable[[Census], Erased],
        on_loader: Callable[[Use, Any], None] | None = None,
    ) -> None:
        self.log = BatchLog()
        self.census: Census
        self.erased: Erased
        self._store, self._naming, self._admit, self._on_loader = store, naming, admit, on_loader
        self._use: Use = "train"
        self._early: tuple[Any, dict[str, Any] | None] | None = None
        self._has_census = False

    @contextmanager
    def attached(self, trainer: Any) -> Iterator[None]:
        fit_loop = trainer.fit_loop
        if fit_loop._combined_loader is not None:
            raise UnlearnError(
                "Batches cannot be attributed: the training loader was started before the "
                "callback's setup, usually by reading trainer.estimated_stepping_batches in a "
                "DataModule's setup. Read it in configure_optimizers instead."
            )
        train, val = fit_loop._data_source, fit_loop.epoch_loop.val_loop._data_source
        ask_train, strategy = train.dataloader, trainer.strategy
        with ExitStack() as stack:
            stack.enter_context(patched(train, dataloader=partial(self._train, ask_train)))
            ask_val = partial(self._validation, ask_train, val.dataloader)
            stack.enter_context(patched(val, dataloader=ask_val))
            process = partial(self._process, trainer, strategy.process_dataloader)
            stack.enter_context(patched(strategy, process_dataloader=process))
            yield

    def take_census(self, trainer: Any) -> Census:
        """Ask for the loaders as a fit would, without starting them."""
        request = from_package_of(trainer, "trainer.connectors.data_connector._request_dataloader")
        if not self._has_census:
            request(trainer.fit_loop._data_source)
        if trainer.enable_validation:
            request(trainer.fit_loop.epoch_loop.val_loop._data_source)
        return self.census

    def _train(self, ask: Callable[[], Any]) -> Any:
        self._use = "train"
        if self._early is None:
            return self._count(ask())
        (loaders, state), self._early = self._early, None
        if state is not None:
            restore_global_state(state)
        return loaders

    def _validation(self, ask_train: Callable[[], Any], ask: Callable[[], Any]) -> Any:
        if not self._has_census:
            # The sanity check comes first, but validation rows take their ids from the training
            # set. Ask for it now, and hand over the same loaders and random state later.
            before = digest_of(global_state())
            with isolated():
                loaders, after = ask_train(), global_state()
            self._early = self._count(loaders), None if digest_of(after) == before else after
        self._use = "validate"
        self.census.add_validation(ask())
        self.erased = self._admit(self.census)
        return own_copy(self.census.val_collection)

    def _count(self, loaders: Any) -> Any:
        val = self.census.val_collection if self._has_census else None
        self.census, self._has_census = Census(self._store, self._naming, loaders), True
        if val is not None:
            self.census.add_validation(val)
        self.erased = self._admit(self.census)
        return own_copy(loaders)

    def _process(self, trainer: Any, process: Callable[[Any], Any], loader: Any) -> Any:
        if self._on_loader:
            self._on_loader(self._use, loader)
        loader = watched(loader, self._use, self.census, self.erased, self.log, trainer)
        if self._use == "train" and self.erased.bars_anything and not is_stream(loader):
            _require_equal_steps(self._store, loader)
        return process(loader)


def _require_equal_steps(store: Store, loader: Any) -> None:
    ranks = ranks_of(store)
    if ranks.together and len(set(steps := ranks.gather(sized_len(loader)))) > 1:
        raise UnlearnError(
            f"Without the erased rows the ranks have {steps} batches, and would wait for each "
            "other for ever. Use torch's DistributedSampler, or delete those rows from the dataset."
        )


def watched(
    loader: Any, use: Use, census: Census, erased: Erased, log: BatchLog, trainer: Any
) -> Any:
    """``loader`` without the erased rows, reporting its batches to ``log``."""
    loader = census.without_erased(loader, use, erased)
    if not is_stream(loader):
        return capturing(loader, partial(log.add_indices, use, census.samples(loader)))
    gate = census.gate(use, erased)
    if gate is None:
        return loader
    alone = use == "train" and len(census.train) == 1
    return StreamReader(
        loader, gate, partial(log.add_rows, use), lambda: alone and _is_prefetching(trainer)
    )


def _is_prefetching(trainer: Any) -> bool:
    fetcher = trainer.fit_loop._data_fetcher
    return bool(getattr(fetcher, "prefetch_batches", 0)) and fetcher.length is None


def own_copy(loaders: Any) -> Any:
    """Lightning writes the processed loaders back into a CombinedLoader."""
    return (
        copy.copy(loaders) if isinstance(loaders, classes("utilities.CombinedLoader")) else loaders
    )
