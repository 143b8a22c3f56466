"""A store's current weights, as a model."""

import os
from typing import Any

from torch import nn

from lightning_unlearn._learners.bound_module import as_template, unbind
from lightning_unlearn._learners.layers import build_layers
from lightning_unlearn._learners.learner import Builder, LoadOptions, learner_of
from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.store import Store


def load(
    store: str | os.PathLike[str] | Store,
    model: nn.Module,
    name: str = "model",
    *,
    aggregate: Any = None,
    model_factory: Builder | None = None,
    without_tainted: bool = False,
    single: bool = False,
) -> nn.Module:
    """Load a model's current weights from a store.

    It is safe to call while a request runs: it gives all of the old weights or all of the new.

    Args:
        store: The store, or its folder.
        model: A module of the trained class. It is updated in place.
        name: The model's name in the store.
        aggregate: How an ensemble combines its members, in place of the recorded way. A function
            is not stored, so pass it again.
        model_factory: Builds each member of an ensemble, for a module that cannot be copied.
        without_tainted: Leave out the shards that hold erased samples, while they retrain.
        single: Load the one model that ``SISACallback(single=...)`` made from the members.

    Returns:
        The model, in evaluation mode. After SISA that is a ``ShardEnsemble``, which ``model`` then
        answers with too.

    Raises:
        UnlearnError: If the store or the name does not exist, or the architecture is another.
    """
    if not isinstance(model, nn.Module):
        raise UnlearnError(
            f"model is a {type(model).__name__}. Pass a newly built module of the trained class."
        )
    opened = Store(store)
    with as_template(model):
        build_layers(opened, opened.lineage.require(name), model)
        while True:
            record = opened.lineage.require(name)
            files, held = record.files, len(opened.lineage.held(record, opened.erasures.all()))
            options = LoadOptions(aggregate, model_factory, bool(held and without_tainted), single)
            try:
                loaded = learner_of(record).load(opened, record, model, options)
                break
            except UnlearnError:
                # Readers take no lock, so a request may have deleted these files meanwhile.
                opened.journal.refresh()
                if record.files == files:
                    raise
    if loaded is model:
        # It may have answered with an ensemble before.
        unbind(model)
    if held and not without_tainted:
        warn(
            f"{record.label!r} still holds {counted(held, 'erased sample')}. Unlearn or retire it."
        )
    model.eval()
    return loaded.eval()
