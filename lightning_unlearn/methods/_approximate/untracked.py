"""An approximate request on a model that brings its own weights."""

from functools import cached_property
from typing import Any

from torch import nn

from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.children import without_setup
from lightning_unlearn._lightning.packages import from_package_of
from lightning_unlearn._runtime.internals import uncompiled
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.stored import Start, save_weights, sight, state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.methods._approximate.selection import Share, untracked_share
from lightning_unlearn.methods._approximate.update import ApproximateUpdate
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.sisa.ensemble import ShardEnsemble
from lightning_unlearn.store import Model

UNTRACKED = "untracked"
_GAP = "no callback recorded its training"


class UntrackedUpdate(ApproximateUpdate):
    """The store's model of this name counts only if it has these very weights."""

    _published = False

    def __init__(self, job: Job, method: GuidedMethod) -> None:
        job.given_module = job.given_module or job.trainer.lightning_module
        self._val_loaders = _attach(job)
        weights = weights_hash(job.module)
        if job.model is not None and job.model.weights != weights:
            job.model = None
        super().__init__(job, method)
        self.service.weights_before = self.service.weights_after = weights

    @cached_property
    def shares(self) -> list[Share]:
        return [untracked_share(self.job, self._val_loaders)]

    def weights_for(self, share: Share) -> None:
        return None

    def run(self, request: int) -> Model | None:
        draft = super().run(request)
        self._published = draft is not None
        return draft

    def execute(self, request: int) -> Model | None:
        job, store = self.job, self.job.store
        if job.model is None:
            # On record, without a copy of its weights, it keeps a request that misses open.
            with store.journal.transaction():
                self.model = job.model = store.recording.begin_model(
                    job.tracker.name, UNTRACKED, recipe={}, gap=_GAP
                )
                weights = sight(store, job.model, state_of(job.module), Start(), final=True)
                store.recording.publish(job.model, weights)
        return super().execute(request)

    def draft(self, request: int, states: dict[int | None, State]) -> Model:
        store, old = self.job.store, self.job.record
        draft = store.recording.begin_model(
            old.name, UNTRACKED, recipe={}, replaces=old, request=request, gap=_GAP
        )
        self.service.weights_after = save_weights(store, draft, states[None], Start())
        self.service.notes.append(
            "The model was not tracked, so copies of its earlier weights cannot be listed."
        )
        return draft

    def adopt(self, model: Model) -> nn.Module:
        module: nn.Module = super().adopt(model) if self._published else self.job.module
        return module


def _attach(job: Job) -> Any:
    """Make the job's module ready, and return its validation loaders."""
    module = uncompiled(job.given_module)
    if not isinstance(module, nn.Module) or isinstance(module, ShardEnsemble):
        got = "No model was given" if module is None else f"model= is a {type(module).__name__}"
        raise UnlearnError(
            f"{got}. Pass model=, the trained module. An ensemble is served through the store that "
            "recorded it: give the Trainer its SISACallback."
        )
    if not isinstance(module, from_package_of(job.trainer, "LightningModule")):
        job.module = module
        return job.sources.val
    # These hooks may build the layers anew, and the trained weights exist nowhere else.
    with without_setup(module), patched(module, configure_model=do_nothing):
        return job.val_loaders
