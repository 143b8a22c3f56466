"""Giving up the store's own files that hold erased samples."""

from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.feature_files import delete_features, feature_roles
from lightning_unlearn.store.numbers import union, within
from lightning_unlearn.store.roles import (
    START,
    SUMS,
    WEIGHTS,
    segment_role,
    stage_role,
)
from lightning_unlearn.store.row_digests import delete_digests


def sweep(store: Store) -> None:
    """Release tainted checkpoints, and the tainted weights of fits that are no longer current.

    A current model keeps its weights until a request replaces them, since it may be in service.
    """
    with store.journal.transaction():
        erased = store.erasures.all()
        for model in store.lineage.live():
            if roles := _tainted_roles(store, model, erased):
                store.recording.set_files(model, dict.fromkeys(roles))
            is_clean = not len(store.lineage.held(model, erased))
            if model.state == "earlier" or is_clean:
                _delete_digests(store, model, erased)
            if feature_roles(model) and (model.state != "current" or is_clean):
                _delete_features(store, model, erased)


def _delete_features(store: Store, model: Model, erased: Erased) -> None:
    """A current model keeps those of rows that it still holds, since its request subtracts them."""
    lineage, gone = store.lineage, erased.tainting(max(model.runs, default=0))
    if model.weights:
        # A finished model has features only of its members, which spares reading other files.
        runs = lineage.runs(model)
        members = [*map(lineage.members, runs), *(lineage.members(r, "validate") for r in runs)]
        gone = union(within(gone, numbers) for numbers in members)
    delete_features(store, model, gone, strict=False)


def _delete_digests(store: Store, model: Model, erased: Erased) -> None:
    """A current model keeps those of rows that it still holds, for the request that serves it."""
    delete_digests(store, model, erased.tainting(max(model.runs, default=0)))


def _tainted_roles(store: Store, model: Model, erased: Erased) -> list[str]:
    lineage = store.lineage
    inherited = len(lineage.inherited(model, erased, "approximate"))
    roles = [
        stage_role(run.id)
        for run in lineage.runs(model)
        if stage_role(run.id) in model.files
        and (inherited or len(lineage.held_by_run(run, erased)))
    ]
    is_clean = not inherited
    for run in lineage.runs(model):
        # A segment's starting state holds all that the segments before it saw.
        if not is_clean and segment_role("resume", run.id) in model.files:
            roles.append(segment_role("resume", run.id))
        is_clean = is_clean and not len(lineage.held_by_run(run, erased))
    if model.state == "earlier" and len(lineage.held(model, erased)):
        roles += [role for role in model.files if role.partition("/")[0] in (WEIGHTS, SUMS)]
        # A descendant can be rebuilt only after this fit, which then needs its own start.
        needed = any(model.id in other.parents for other in lineage.live())
        if inherited and not needed:
            roles += [role for role in model.files if role.partition("/")[0] == START]
    if inherited and model.state != "current":
        # Their encoder may be what was inherited.
        roles += feature_roles(model)
    return roles
