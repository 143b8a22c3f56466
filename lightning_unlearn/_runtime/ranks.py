"""The processes of one Trainer. All of them read the store, and only the first writes to it."""

import io
import pickle
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed
from lightning.pytorch import Trainer

from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.reopening import reopened
from lightning_unlearn.store.store import has_store

T = TypeVar("T")

# One rank may work for hours while the others wait. A rank that dies closes its connections.
_PATIENCE = timedelta(days=20)
SAME_DATA = (
    "The ranks were given different rows, ids or subjects, so their batches cannot be attributed. "
    "Give every rank the whole dataset, built the same way, and let the sampler divide it."
)


class Ranks:
    """Every rank must call the same methods in the same order, ``record`` excepted.

    Values pass only between the job's own processes, as in ``torch.distributed``. The store, its
    models and runs and the Trainer's loggers arrive as the receiver's own.
    """

    def __init__(self, rank: int = 0, size: int = 1, loggers: Any = ()) -> None:
        self.rank, self.size, self.is_first = rank, size, rank == 0
        self.together = size > 1
        """False while this rank does work of its own, in which it waits for no other."""
        self.store: Store | None = None
        self._loggers = list(loggers)
        self._outbox: list[tuple[Callable[..., Any], tuple[Any, ...]]] = []

    def gather(self, value: T) -> list[T]:
        """Each rank's value. Afterwards all know what the first has written."""
        if not self.together:
            return [value]
        packed, sent = [b""] * self.size, io.BytesIO()
        pickler = pickle.Pickler(sent)
        pickler.persistent_id = self._reference  # type: ignore[method-assign]
        pickler.dump(value)
        group = _patient_group(torch.distributed.group.WORLD)
        torch.distributed.all_gather_object(packed, sent.getvalue(), group)
        if self.store:
            self.store.journal.refresh()
        return [_Receiver(data, self._referent).load() for data in packed]

    def each(self, action: Callable[[], T]) -> T:
        """Run ``action`` on every rank by itself. If it fails on one, it fails on all."""
        if not self.together:
            return action()
        try:
            with patched(self, together=False):
                value = action()
        except Exception as error:
            told = isinstance(error, UnlearnError)
            self.gather(str(error) if told else f"Rank {self.rank} failed with {error!r}.")
            raise
        for failure in filter(None, self.gather("")):
            raise UnlearnError(failure)
        return value

    def lead(self, action: Callable[[], T]) -> T:
        """Run ``action`` on the first rank, and give all ranks its value or its error."""
        value: Any = self.each(action if self.is_first else do_nothing)
        shared: T = self.gather(value)[0]
        return value if self.is_first else shared

    def in_turn(self, action: Callable[[], T]) -> T:
        """Run ``action`` on the first rank, and then on the others, which see what it wrote."""
        early: Any = self.each(action if self.is_first else do_nothing)
        late: Any = self.each(do_nothing if self.is_first else action)
        value: T = early if self.is_first else late
        return value

    def record(self, action: Callable[..., Any], *arguments: Any) -> None:
        """Have the first rank call ``action``. Of ranks that work together, only its call counts.

        Another rank's own work waits for the next ``deliver``, and so must be picklable.
        """
        if self.is_first:
            action(*arguments)
        elif not self.together:
            self._outbox.append((action, arguments))

    def deliver(self) -> None:
        if self.together:
            outboxes, self._outbox = self.gather(self._outbox), []
            self.lead(lambda: [action(*arguments) for box in outboxes for action, arguments in box])

    def transaction(self, store: Store) -> AbstractContextManager[None]:
        """Fewer commits, where no rank can be kept waiting on the ledger's lock."""
        return store.journal.transaction() if self.is_first and not self.together else nullcontext()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hide the other ranks, so that metrics and SyncBatchNorm do not wait for them."""
        hidden = {"is_initialized": lambda: False} if self.size > 1 else {}
        with patched(torch.distributed, **hidden), patched(self, together=False):
            yield

    def _reference(self, value: Any) -> tuple[str, int] | None:
        if isinstance(value, Model | RunRecord):
            return type(value).__name__, value.id
        if isinstance(value, Store):
            return "Store", 0
        return next((("Logger", n) for n, own in enumerate(self._loggers) if own is value), None)

    def _referent(self, reference: tuple[str, int]) -> Any:
        assert self.store is not None
        kind, number = reference
        records = self.store.records
        homes: dict[str, Any] = {
            "Model": records.models,
            "RunRecord": records.runs,
            "Store": [self.store],
            "Logger": self._loggers,
        }
        return homes[kind][number]


class _Receiver(pickle.Unpickler):
    def __init__(self, data: bytes, referent: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._referent = referent

    def persistent_load(self, pid: Any) -> Any:
        return self._referent(pid)


_ALONE = Ranks()
_ranks: Remembered[Ranks] = Remembered()


def ranks_of(store: Store) -> Ranks:
    return _ranks.get(store) or _ALONE


def open_on_every_rank(trainer: Trainer, path: Path, *, create: bool) -> Store:
    """The Trainer's processes must be connected already."""
    ranks = Ranks(trainer.global_rank, trainer.world_size)
    if not ranks.together:
        return Store(path, create=True) if create else reopened(path)
    identity = ranks.lead(lambda: Store(path, create=create).records.identity)

    def open_the_same() -> Store:
        if has_store(path) and (store := Store(path)).records.identity == identity:
            return store
        raise UnlearnError(
            f"Rank {ranks.rank} does not find the first rank's store at {path}. Give every rank "
            "the same folder, on a file system that all nodes share."
        )

    return share_among_ranks(trainer, ranks.each(open_the_same))


def share_among_ranks(trainer: Trainer, store: Store) -> Store:
    ranks = Ranks(trainer.global_rank, trainer.world_size, trainer.loggers)
    if not ranks.is_first:
        store.journal.ledger.forbid_writes(SAME_DATA)
    # The copy keeps ``_ranks`` from holding the store alive, and shares all its state.
    ranks.store = Store.__new__(Store)
    vars(ranks.store).update(vars(store))
    _ranks.set(store, ranks)
    return store


@cache
def _patient_group(world: Any) -> Any:
    return torch.distributed.new_group(backend="gloo", timeout=_PATIENCE)
