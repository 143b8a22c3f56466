"""Standing between a Trainer and its loaders, to leave erased rows out and log the rest."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar, cast

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.indexed_loader import capturing, own_reads
from lightning_unlearn._data.loaders import is_stream, loaders_in
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._data.streams import StreamReader
from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.randomness import global_state, isolated, restore_global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.records import Use

Hook = TypeVar("Hook", bound=Callable[..., Any])
Alter = Callable[[Any], Any]


def _as_own_reads(method: Hook) -> Hook:
    @wraps(method)
    def marked(*args: Any) -> Any:
        with own_reads:
            return method(*args)

    return cast(Hook, marked)


class LoaderInterceptor:
    """Loaders pass through it each time that Lightning asks for them.

    Args:
        admit: Given each new FitData, it checks and registers it, and says what to leave out.
        on_loader: Called with each of the user's loaders just before its first use.
        alter: Has the last word on a training loader, once the erased rows are out of it.
        arranged: Its loaders are used in place of the user's, which are still asked for.
    """

    def __init__(
        self,
        store: Store,
        id_columns: IdColumns,
        admit: Callable[[FitData], Erased],
        on_loader: Callable[[Use, Any], None] | None = None,
        arranged: FitData | None = None,
        alter: Alter | None = None,
    ) -> None:
        self._arranged, self._alter = arranged, alter
        self.log = BatchLog()
        self.reads: OutsideReads | None = None
        self.fit_data: FitData
        self.erased: Erased
        self._store, self._id_columns, self._admit, self._on_loader = (
            store,
            id_columns,
            admit,
            on_loader,
        )
        self._use: Use = "train"
        self._early: tuple[Any, dict[str, Any] | None] | None = None
        self._has_fit_data = False

    @contextmanager
    def attached(self, trainer: Trainer) -> Iterator[None]:
        if internals.training_loader_is_started(trainer):
            raise UnlearnError(
                "Batches cannot be attributed: the training loader was started before the "
                "callback's setup, usually by reading trainer.estimated_stepping_batches in a "
                "DataModule's setup. Read it in configure_optimizers instead."
            )
        ask_train, ask_val, process = internals.loader_hooks(trainer)
        with internals.loader_hooks_replaced(
            trainer,
            partial(self._train, ask_train),
            partial(self._validation, ask_train, ask_val),
            partial(self._process, trainer, process),
        ):
            yield

    @contextmanager
    def watching_reads(self, trainer: Trainer) -> Iterator[OutsideReads]:
        """Also notice hooks that read the data. A hook's own loaders are known once asked for."""
        sources, self.reads = Sources.of(trainer), OutsideReads()
        with self.reads.watching([*loaders_in(sources.train), *loaders_in(sources.val)]):
            yield self.reads

    def read_fit_data(self, trainer: Trainer) -> FitData:
        """Ask for the loaders as a fit would, without starting them."""
        internals.request_loaders(
            trainer, train=not self._has_fit_data, val=trainer.enable_validation
        )
        return self.fit_data

    @_as_own_reads
    def _train(self, ask: Callable[[], Any]) -> Any:
        self._use = "train"
        if self._early is None:
            return self._count(ask())
        (loaders, state), self._early = self._early, None
        if state is not None:
            restore_global_state(state)
        return loaders

    @_as_own_reads
    def _validation(self, ask_train: Callable[[], Any], ask: Callable[[], Any]) -> Any:
        if not self._has_fit_data:
            # The sanity check comes first, but validation rows take their ids from the training
            # set. Ask for it now, and hand over the same loaders and random state later.
            before = digest_of(global_state())
            with isolated():
                loaders, after = ask_train(), global_state()
            self._early = self._count(loaders), None if digest_of(after) == before else after
        self._use = "validate"
        loaders = ask()
        if self._arranged is None:
            self.fit_data.add_validation(loaders)
        self._let_in()
        return own_copy(self.fit_data.val_collection)

    def _count(self, loaders: Any) -> Any:
        val = self.fit_data.val_collection if self._has_fit_data else None
        self.fit_data = self._arranged or FitData(self._store, self._id_columns, loaders)
        self._has_fit_data = True
        if val is not None and self._arranged is None:
            self.fit_data.add_validation(val)
        self._let_in()
        return own_copy(self.fit_data.train_collection)

    def _let_in(self) -> None:
        self.erased = self._admit(self.fit_data)
        if self.reads:
            self.reads.follow(self.fit_data, self.erased)

    @_as_own_reads
    def _process(self, trainer: Trainer, process: Callable[[Any], Any], loader: Any) -> Any:
        if self._on_loader:
            self._on_loader(self._use, loader)
        alter = self._alter if self._use == "train" else None
        loader = watched(loader, self._use, self.fit_data, self.erased, self.log, trainer, alter)
        if self.erased.bars_anything and not is_stream(loader):
            # Counting the batches may run the sampler, whose reads are no hook's.
            steps = sized_len(loader)
            if self._use == "train":
                _require_equal_steps(self._store, steps)
        return process(loader)


def _require_equal_steps(store: Store, own: int | None) -> None:
    ranks = ranks_of(store)
    if ranks.together and len(set(steps := ranks.gather(own))) > 1:
        raise UnlearnError(
            f"Without the erased rows the ranks have {steps} batches, and would wait for each "
            "other for ever. Use torch's DistributedSampler, or delete those rows from the dataset."
        )


def watched(
    loader: Any,
    use: Use,
    fit_data: FitData,
    erased: Erased,
    log: BatchLog,
    trainer: Trainer,
    alter: Alter | None = None,
) -> Any:
    """``loader`` without the erased rows, reporting its batches to ``log``."""
    loader = fit_data.without_erased(loader, use, erased, internals.undivided_sampler)
    loader = alter(loader) if alter else loader
    if not is_stream(loader):
        return capturing(loader, partial(log.add_indices, use, fit_data.samples(loader)))
    gate = fit_data.gate(use, erased)
    if gate is None:
        return loader
    alone = use == "train" and len(fit_data.train) == 1
    return StreamReader(
        loader,
        gate,
        partial(log.add_rows, use),
        lambda: alone and internals.is_prefetching(trainer),
    )


def own_copy(loaders: Any) -> Any:
    """Lightning writes the processed loaders back into a CombinedLoader."""
    return (
        copy.copy(loaders) if isinstance(loaders, classes("utilities.CombinedLoader")) else loaders
    )
