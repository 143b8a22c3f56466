"""Which recorded requests one retraining serves."""

from collections.abc import Sequence

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.records import INPUTS, RequestRecord

READMITTED = (
    "some of its rows were readmitted since. Record a new request for what is still to be erased, "
    "and cancel this one or retire the models that hold its rows"
)


def named_requests(store: Store, numbers: Sequence[int]) -> list[RequestRecord]:
    """The records of requests that a caller names, oldest first. Each must be in force."""
    records = {record.id: record for record in map(store.queue.find, numbers)}
    for record in records.values():
        if record.cancelled or store.queue.was_readmitted(record):
            cause = "it is cancelled. Leave it out" if record.cancelled else READMITTED
            raise UnlearnError(f"Request {record.id} cannot be served: {cause}.")
    return [records[number] for number in sorted(records)]


def split_by_effect(
    store: Store, version: Model, named: Sequence[RequestRecord]
) -> tuple[list[RequestRecord], list[RequestRecord]]:
    """The requests that an exact ``version`` serves, and the named ones that it was not needed for.

    A retraining leaves out every erased row, so it also serves requests that nobody named.
    """
    if not version.replaces:
        return list(named), []
    queue, numbers = store.queue, {record.id for record in named}
    old, in_force = store.lineage.model(version.replaces), store.erasures.in_force()
    reached = in_force.on(store.lineage.held(old, in_force.erased, "exact"))
    others = [r for r in map(queue.find, sorted(reached - numbers)) if not queue.was_readmitted(r)]
    if len(named) == 1 and not others:
        return list(named), []
    claims = store.erasures.claims([*named, *others])
    before = queue.held_in(old, claims, "exact") | queue.in_doubt(old, named)
    after = queue.held_in(version, claims, "exact") | queue.in_doubt(version, others)
    # Only a recipe's fit knows all that it was given. Any row may have reached another's scaler.
    if INPUTS not in old.recipe or before.isdisjoint(numbers):
        before |= numbers
    served = [record for record in named if record.id in before]
    served += [record for record in others if record.id in before and record.id not in after]
    return served, [record for record in named if record.id not in before and record.pending]


def sharers_of(store: Store, requests: Sequence[RequestRecord]) -> list[RequestRecord]:
    """The other requests that still lack a receipt for weights that were published for these."""

    def versions(record: RequestRecord) -> set[int]:
        return {service["model"] for service in record.unreceipted if service["published"]}

    published = {version for request in requests for version in versions(request)}
    named = {request.id for request in requests}
    return [
        record
        for record in store.records.requests.values()
        if record.pending
        and record.id not in named
        and not published.isdisjoint(versions(record))
        and not store.queue.was_readmitted(record)
    ]
