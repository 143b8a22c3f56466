"""The one driver of every request: plan, record, run, publish, purge.

Lightning, transformers, YOLO, a federation and an MPU server each hand it a :class:`Work`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from lightning_unlearn.requests.copies.remote import logger_notes
from lightning_unlearn.requests.life_cycle import LifeCycle, Unknown, open_request
from lightning_unlearn.requests.result import Service, UnlearnResult
from lightning_unlearn.store import Leftover, Model, Store

T = TypeVar("T")


class ModelUpdate(ABC):
    """What a request does to one model.

    Attributes:
        service: Its description for the result and the receipt. Planning fills in the estimated
            cost, and ``run`` the true one and ``weights_after``.
        model: The version that is replaced; None if the store does not know the model.
        needed: False if the model is rid of the samples already.
    """

    service: Service
    model: Model | None
    needed: bool = True

    @abstractmethod
    def run(self, request: int) -> Model | None:
        """Write the new weights as a draft, or return None if the method missed its goal."""

    def on_publish(self, draft: Model) -> None:  # noqa: B027
        """Append whatever else must take effect in the same atomic step as the new weights."""


class Work(ABC):
    """All that one call does, beyond what every request does."""

    @abstractmethod
    def planned(self, cycle: LifeCycle) -> AbstractContextManager[Sequence[ModelUpdate]]:
        """Check the request, write nothing, and give the updates with parents first.

        They run and are published inside the context. It is the place to undo changes in memory
        after an error, and to hand the published weights to the user's objects.
        """

    def leftovers(self, cycle: LifeCycle) -> Sequence[Leftover]:
        """Files that still hold the data, beyond the recorded artifacts of the updated models."""
        return ()


class Processes(Protocol):
    """The processes that serve a request together. Only the first writes to the store."""

    is_first: bool

    def lead(self, action: Callable[[], T]) -> T: ...

    def in_turn(self, action: Callable[[], T]) -> T: ...


@dataclass
class Erasure:
    """What the caller asked for. ``trainer.unlearn`` describes each field."""

    ids: Any = ()
    subjects: Any = ()
    unknown: Unknown = "raise"
    dry_run: bool = False
    purge: bool = False
    requests: Sequence[int] = ()
    receipts: bool = True
    purge_remote: bool = False


def serve(
    store: Store, erasure: Erasure, work: Work, processes: Processes | None = None
) -> UnlearnResult:
    """Serve one request. After a crash at any point, the same call finishes it."""
    processes = processes or _OneProcess()
    only_reads = erasure.dry_run or not processes.is_first
    opened = open_request(
        store,
        erasure.ids,
        erasure.subjects,
        requests=erasure.requests,
        unknown=erasure.unknown,
        dry_run=only_reads,
    )
    with ExitStack() as stack:
        cycle = processes.in_turn(partial(stack.enter_context, opened))
        with work.planned(cycle) as updates:
            for service in (update.service for update in updates):
                notes = logger_notes(store, cycle.own, service.name.partition("@")[0])
                service.notes += [note for note in notes if note not in service.notes]
            for update in (update for update in updates if update.needed):
                if erasure.dry_run:
                    update.service.weights_after = None
                    cycle.leave_unchanged(update.service, update.model)
                else:
                    draft = update.run(processes.lead(cycle.record))
                    processes.lead(partial(_publish, cycle, update, draft))
        idle = [update.service for update in updates if not update.needed]
        return processes.lead(
            lambda: cycle.finish(
                idle,
                purge=erasure.purge,
                purge_remote=erasure.purge_remote,
                leftovers=work.leftovers(cycle),
                receipts=erasure.receipts,
            )
        )


def _publish(cycle: LifeCycle, update: ModelUpdate, draft: Model | None) -> None:
    if draft is None:
        cycle.leave_unchanged(update.service, update.model)
        return
    with cycle.store.journal.transaction():
        cycle.publish(update.service, draft)
        update.on_publish(draft)


class _OneProcess:
    is_first = True

    def lead(self, action: Callable[[], T]) -> T:
        return action()

    in_turn = lead
