"""``validate``, ``test`` and ``predict`` after SISA: the current ensemble, or an error."""

from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.weights import weights_hash
from lightning_unlearn.sisa.binding import BYPASSED, as_template, bound_ensemble
from lightning_unlearn.sisa.loading import load_version
from lightning_unlearn.store import Store
from lightning_unlearn.training.checkpoints import CheckpointWatch
from lightning_unlearn.training.tracking import Tracking


class EnsembleUse:
    """Before the first fit there is no ensemble, and the module is evaluated as it is."""

    def __init__(self, store: Store | None, tracking: Tracking, trainer: Any) -> None:
        self._store, self._tracking = store, tracking
        self._model = store.lineage.find(tracking.name) if store else None
        self._reached = False
        self._hook: Any = None
        if store:
            CheckpointWatch.on(trainer, store, sharded=self._model is not None)

    def begin(self, module: Any) -> None:
        store, model, tracking = self._store, self._model, self._tracking
        if store is None or model is None:
            return
        if model.kind != "sisa" or model.weights is None:
            raise UnlearnError(
                f"{model.label!r} has no ensemble to evaluate: its fit was not in shards or did "
                "not finish. Fit it with SISACallback first."
            )
        if weights_hash(module) != model.weights:
            with as_template(module):
                load_version(
                    store, model, module, tracking.sharding.aggregate, tracking.model_factory
                )
        ensemble = bound_ensemble(module)
        if ensemble is not None:
            ensemble.eval()
            self._hook = ensemble.members[0].register_forward_pre_hook(self._note_use)

    def check_step(self) -> None:
        """A step can read the module's own parameters without calling any layer."""
        if self._hook and not self._reached:
            raise UnlearnError(f"A step ran without calling the ensemble. {BYPASSED}")
        self._reached = False

    def close(self) -> None:
        if self._hook:
            self._hook.remove()

    def _note_use(self, *args: Any) -> None:
        self._reached = True
