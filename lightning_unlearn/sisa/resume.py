"""``fit(ckpt_path=...)``: the checkpoint names a fit, whose finished stages the store has."""

from dataclasses import dataclass
from typing import Any

from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.taint import stamped_model
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.plan import KIND
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.urls import without_credentials


@dataclass
class Resumption:
    """Nothing of the checkpoint is kept but what identifies it."""

    path: str
    model: int | None
    weights: str

    @classmethod
    def of(cls, store: Store, path: Any, checkpoint: dict[str, Any]) -> "Resumption":
        weights = weights_hash(checkpoint.get("state_dict", {}))
        return cls(without_credentials(str(path)), stamped_model(store, checkpoint), weights)

    def require_from(self, store: Store, name: str, fit: Model | None) -> None:
        """``fit`` is the name's last one."""
        if fit is None:
            cause = f"the store at {store.location} has no fit in shards of {name!r}"
        elif self.weights == fit.recipe["start"]:
            # The user's Trainer saved it on an exception or a signal, with the untrained module.
            return
        elif self.model is None:
            cause = f"no fit in the store at {store.location} saved it"
        elif _plan_of(saver := store.lineage.model(self.model)) == _plan_of(fit):
            return
        else:
            cause = f"it is from {saver.label!r}, which had another plan than {fit.label!r}"
        raise UnlearnError(
            f"ckpt_path={self.path!r} cannot be resumed: {cause}. Give a checkpoint and the store "
            "of the interrupted fit, or leave ckpt_path out. To start every shard from a "
            "checkpoint's weights, load them into the module before the fit."
        )


def _plan_of(model: Model) -> Any:
    return model.kind == KIND and [model.name, model.recipe["sisa"], model.recipe["start"]]
