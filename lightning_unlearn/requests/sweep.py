"""Giving up the store's own files that hold erased samples."""

from lightning_unlearn.store import Erased, Model, Store

START = "start"
WEIGHTS = "weights"
MERGED = "merged"
"""In a recipe: the shards hold sums, from which one model's weights are solved."""


def stage_role(run: int) -> str:
    return f"stage/{run}"


def member_role(shard: int) -> str:
    return f"{WEIGHTS}/{shard}"


def sweep(store: Store) -> None:
    """Release tainted checkpoints, and the tainted weights of fits that are no longer current.

    A current model keeps its weights until a request replaces them, since it may be in service.
    """
    with store.journal.transaction():
        erased = store.erasures.all()
        for model in store.lineage.live():
            if roles := _tainted_roles(store, model, erased):
                store.recording.set_files(model, dict.fromkeys(roles))


def _tainted_roles(store: Store, model: Model, erased: Erased) -> list[str]:
    lineage = store.lineage
    inherited = len(lineage.inherited(model, erased, "approximate"))
    roles = [
        stage_role(run.id)
        for run in lineage.runs(model)
        if stage_role(run.id) in model.files
        and (inherited or len(lineage.held_by_run(run, erased)))
    ]
    if model.state == "earlier" and len(lineage.held(model, erased)):
        roles += [role for role in model.files if role.partition("/")[0] == WEIGHTS]
        # A descendant can be rebuilt only after this fit, which then needs its own start.
        needed = any(model.id in other.parents for other in lineage.live())
        if inherited and not needed and START in model.files:
            roles.append(START)
    return roles
