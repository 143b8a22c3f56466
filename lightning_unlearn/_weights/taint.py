"""Recognising recorded weights in a module or a checkpoint, and refusing tainted ones."""

from collections.abc import Iterable, Mapping
from typing import Any

from lightning_unlearn._weights.hashes import digests_of
from lightning_unlearn._weights.split.tensors import split_names
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.sightings import Source

STAMP = "lightning_unlearn"
STATE_KEYS = ("state_dict", "current_model_state")


def sources_of(store: Store, state: Mapping[str, Any]) -> dict[str, Source]:
    # Every rank must help to hash split weights, whatever it has read of the store so far.
    is_worth_hashing = store.records.sightings or split_names(state)
    return store.sightings.sources(digests_of(state)) if is_worth_hashing else {}


def stamped_model(store: Store, checkpoint: Mapping[str, Any]) -> int | None:
    """The model whose training wrote the checkpoint, if this store recorded it."""
    stamp = checkpoint.get(STAMP)
    if isinstance(stamp, dict) and stamp.get("store") == store.records.identity["id"]:
        return stamp["model"] if stamp.get("model") in store.records.models else None
    return None


def models_in(store: Store, checkpoint: Mapping[str, Any]) -> set[int]:
    states = [checkpoint[key] for key in STATE_KEYS if key in checkpoint]
    models = {source.model for state in states for source in sources_of(store, state).values()}
    stamped = stamped_model(store, checkpoint)
    return models if stamped is None else models | {stamped}


def refuse_tainted(
    store: Store,
    models: Iterable[int],
    what: str,
    erased: Erased | None = None,
    *,
    exact: bool = False,
) -> None:
    """``exact`` also refuses weights that were only approximately rid of a sample."""
    lineage, erased = store.lineage, erased or store.erasures.all()
    for model in map(lineage.model, sorted(models)):
        if count := len(
            lineage.held(model, erased, "exact") if exact else lineage.tainted(model, erased)
        ):
            latest = lineage.latest(model)
            mend = (
                f"Use the unlearned weights: load(store, model, name={latest.label!r})."
                if latest.live and not len(lineage.held(latest, erased))
                else f"Unlearn {latest.label!r} first, or start from a newly built module."
            )
            raise UnlearnError(
                f"{what} came from the model {model.name!r} while it was exposed to "
                f"{counted(count, 'erased sample')}, which would come back. {mend}"
            )
