"""``validate``, ``test`` and ``predict`` after SISA: the current ensemble, or an error."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._learners.bound_module import BYPASSED, as_template, bound_ensemble
from lightning_unlearn._learners.learner import LoadOptions, learner_of
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.checkpoints import CheckpointWatch
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.plan import KIND


class EnsembleUse(Callback):
    """Before the first fit there is no ensemble, and the module is evaluated as it is."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._reached = False
        self._hook: Any = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._store = store = self._tracker.existing_store(trainer)
        self._model = store.lineage.find(self._tracker.name) if store else None
        if store:
            CheckpointWatch.on(trainer, store, sharded=self._model is not None)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        store, model = self._store, self._model
        if store is None or model is None:
            return
        if model.kind != KIND or model.weights is None:
            raise UnlearnError(
                f"{model.label!r} has no ensemble to evaluate: its fit was not in shards or did "
                "not finish. Fit it with SISACallback first."
            )
        if weights_hash(pl_module) != model.weights:
            with as_template(pl_module):
                learner_of(model).load(store, model, pl_module, LoadOptions.of(self._tracker))
        if (ensemble := bound_ensemble(pl_module)) is not None:
            first = ensemble.eval().get_submodule("members.0")
            self._hook = first.register_forward_pre_hook(self._note_use)

    def on_test_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """A step can read the module's own parameters without calling any layer."""
        if self._hook and not self._reached:
            raise UnlearnError(f"A step ran without calling the ensemble. {BYPASSED}")
        self._reached = False

    def teardown(self, *args: Any, **kwargs: Any) -> None:
        if self._hook:
            self._hook.remove()

    on_validation_start = on_predict_start = on_test_start
    on_validation_batch_end = on_predict_batch_end = on_test_batch_end
    on_exception = teardown

    def _note_use(self, *args: Any) -> None:
        self._reached = True
