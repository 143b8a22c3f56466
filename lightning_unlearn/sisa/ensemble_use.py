"""``validate``, ``test`` and ``predict`` after SISA: the current ensemble, or an error."""

from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from lightning_unlearn._learners.bound_module import ENSEMBLE, as_template, bound_ensemble
from lightning_unlearn._learners.learner import LoadOptions, learner_of
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.checkpoints import CheckpointWatch
from lightning_unlearn._runtime.internals import submodule
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.sisa.plan import KIND
from lightning_unlearn.sisa.saved_ensembles import unsaved_aggregate


class EnsembleUse(Callback):
    """Before the first fit there is no ensemble, and the module is evaluated as it is."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._store = store = self._tracker.existing_store(trainer)
        self._model = store.lineage.find(self._tracker.name) if store else None
        if store:
            watch = CheckpointWatch.on(trainer, store, sharded=self._model is not None)
            watch.check_loaded = partial(self._require_current, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bring_up_to_date(pl_module)

    on_validation_start = on_predict_start = on_test_start

    def _bring_up_to_date(self, module: LightningModule) -> None:
        store, model = self._store, self._model
        if store is None or model is None:
            return
        if model.kind != KIND or model.weights is None:
            raise UnlearnError(
                f"{model.label!r} has no ensemble to evaluate: its fit was not in shards or did "
                "not finish. Fit it with SISACallback first."
            )
        lacks_aggregate = getattr(bound_ensemble(module), "aggregate", None) is unsaved_aggregate
        # In a pickle of the first release the ensemble is a child, and steps cannot call layers.
        is_old = submodule(module, ENSEMBLE) is not None
        if lacks_aggregate or is_old or weights_hash(module) != model.weights:
            # The members outlive the Trainer's inference mode.
            with torch.inference_mode(False), as_template(module):
                learner_of(model).load(store, model, module, LoadOptions.of(self._tracker))

    def _require_current(
        self, module: LightningModule, path: str, checkpoint: dict[str, Any]
    ) -> None:
        """The store's ensemble is evaluated, so a checkpoint of anything else would mislead."""
        if (model := self._model) is None:
            return
        if weights_hash(checkpoint.get("state_dict", {})) == model.weights:
            # Lightning can then load it into a module that only a factory can build.
            self._bring_up_to_date(module)
            return
        holds = "a single model, such as one shard"
        if described := checkpoint.get(ENSEMBLE):
            holds = f"the {counted(len(described['shards']), 'member')} of another fit"
        raise UnlearnError(
            f"ckpt_path={path!r} cannot be used with SISA: it holds {holds}, and not the ensemble "
            f"of {model.label!r}. Leave ckpt_path out, or evaluate that file with a Trainer that "
            "has no SISACallback."
        )
