"""The server's model in the store: finding its record, or making the first."""

from torch import nn

from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import (
    Start,
    published_state,
    put_weights,
    sight,
    state_of,
)
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods._approximate.untracked import UNTRACKED
from lightning_unlearn.store import Model, Store


def catch_up(store: Store, name: str, module: nn.Module) -> Model | None:
    """The record of ``module``. If it has weights from before a request, it gets the current ones.

    So a server that restarts from its first checkpoint never publishes what was unlearned since.
    """
    current = store.lineage.find(name)
    if current is None:
        return None
    weights, version = weights_hash(module), current
    while version.weights != weights:
        if version.replaces is None:
            raise UnlearnError(
                f"The store at {store.location} has a model named {name!r}, and this "
                f"{type(module).__name__} has neither its weights nor earlier ones of it. Load it "
                "as before, in the same dtype, or through lightning_unlearn.load. For another "
                "model, give another name=."
            )
        version = store.lineage.model(version.replaces)
    if version is not current:
        put_weights(module, published_state(store, current))
    return current


def enrol(store: Store, name: str, module: nn.Module) -> Model:
    """Put an untracked model on record, without a copy of its weights."""
    with store.journal.transaction():
        gap = "no callback recorded its training"
        model = store.recording.begin_model(name, UNTRACKED, recipe={}, gap=gap)
        store.recording.publish(model, sight(store, model, state_of(module), Start(), final=True))
    return model
