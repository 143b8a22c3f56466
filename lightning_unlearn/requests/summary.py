"""One result, from all that a call did."""

from lightning_unlearn.requests.copies.remote import is_purgeable
from lightning_unlearn.requests.isolation import isolation_of
from lightning_unlearn.requests.result import Service, Status, UnlearnResult
from lightning_unlearn.requests.scope import Scope
from lightning_unlearn.store import Leftover
from lightning_unlearn.store.other_machines import notes_on_other_machines


def summarise(
    scope: Scope,
    status: Status,
    services: list[Service],
    found: list[Leftover],
    purged: list[Leftover],
    notes: list[str],
) -> UnlearnResult:
    """``found`` are the leftovers, of which ``purged`` were deleted."""
    store = scope.store
    served = {model.id for s in services if (model := store.lineage.find(s.name))}
    holders = scope.holders()
    receipts = store.receipts(scope.request) if scope.request else []
    approximate = any(service.guarantee == "approximate" for service in services)
    gone = set(purged)
    left = [leftover for leftover in found if leftover not in gone]
    result = UnlearnResult(
        status,
        "approximate" if approximate else "exact",
        method=", ".join(dict.fromkeys(service.method for service in services)),
        request=scope.request.id if scope.request else None,
        samples_erased=len(scope.own.samples),
        samples_retrained=sum(service.samples_retrained for service in services),
        samples_full=sum(service.samples_full for service in services),
        receipt=receipts[-1] if receipts and status == "nothing_to_do" else None,
        leftovers=[leftover.path for leftover in left],
        unpurgeable=[leftover.path for leftover in left if leftover.digest is None],
        remote=[str(leftover.path) for leftover in left if is_purgeable(leftover)],
        purged=[leftover.path for leftover in purged],
        outstanding=[model.label for model in holders if model.id not in served],
        unknown=scope.unknown,
        notes=[*dict.fromkeys(note for service in services for note in service.notes), *notes],
    )
    result.notes += notes_on_other_machines(left)
    if not approximate:
        result.isolation = isolation_of(map(vars, services))
    if len({service.name.partition("@")[0] for service in services}) == 1:
        # The earlier fits of one model are served on the way to its current one.
        only = min(services, key=lambda service: "@" in service.name)
        result.shards, result.metrics, result.details = only.shards, only.metrics, only.details
        result.compared = only.compared
        result.weights_best, result.best_checkpoint = only.weights_best, only.best_checkpoint
        result.weights_before, result.weights_after = only.weights_before, only.weights_after
    return result
