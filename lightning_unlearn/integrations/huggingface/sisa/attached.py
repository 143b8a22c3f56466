"""What stands in for the methods of a Trainer that trains in shards."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.redo import Redo
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.sisa.adapters import KIND
from lightning_unlearn.integrations.huggingface.sisa.checks import check_trainer
from lightning_unlearn.integrations.huggingface.sisa.fit import ShardedTrainerFit
from lightning_unlearn.integrations.huggingface.sisa.redo import AdapterRedo
from lightning_unlearn.integrations.huggingface.sisa.replay import AdapterReplay
from lightning_unlearn.integrations.huggingface.trainer.attached import Attached
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.sisa.plan import Sharding

if TYPE_CHECKING:
    from transformers import Trainer

    from lightning_unlearn.integrations.huggingface.sisa.callback import HFSISACallback


class ShardedAttached(Attached):
    default_method = "sisa"
    replay_class = AdapterReplay

    def __init__(self, callback: HFSISACallback, trainer: Trainer, tracker: Tracker) -> None:
        super().__init__(callback, trainer, tracker)
        self.sharding: Sharding = replace(tracker.sharding, processes=trainer.args.world_size)
        self._has_own_scheduler = trainer.lr_scheduler is not None

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, **kwargs: Any) -> Any:
        if resume_from_checkpoint not in (None, False, True):
            raise UnlearnError(
                f"resume_from_checkpoint={resume_from_checkpoint!r} names a folder, and shards "
                "resume from the store. Pass True, or nothing."
            )
        if trial is not None:
            raise UnlearnError(
                "SISA cannot honour hyperparameter_search, which judges one training by its "
                "validation. Search without HFSISACallback, and pass the values that it found."
            )
        return ShardedTrainerFit(self, resumes=bool(resume_from_checkpoint)).run()

    def check(self, findings: Findings) -> None:
        check_trainer(self.trainer, findings, own_scheduler=self._has_own_scheduler)

    def redo(self, job: Job, *, afresh: bool, everything: bool) -> Redo:
        if job.record.kind != KIND:
            raise UnlearnError(
                f"{job.record.label!r} was not trained by HFSISACallback. Serve it with the "
                "callback that recorded it, or train a new model in shards."
            )
        return AdapterRedo(job, self, afresh=afresh, everything=everything)

    def train_plainly(self) -> None:
        self._train()

    def unrecorded(self) -> AbstractContextManager[None]:
        return patched(self.trainer, **self.saves.unrecorded)
