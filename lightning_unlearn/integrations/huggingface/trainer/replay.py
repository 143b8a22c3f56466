"""Replaying a receipt of a Trainer's fit: training again, with nothing recorded."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.settings import differences
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import isolated, restore_global_state
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import Start, put_weights, read_file, state_of
from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.replay import Replay
from lightning_unlearn.audit.replayed_runs import other_weights, require_determinism, threads_of
from lightning_unlearn.integrations.huggingface.trainer.checks import check_against_record
from lightning_unlearn.integrations.huggingface.trainer.data import fit_data_of, without_erased
from lightning_unlearn.integrations.huggingface.trainer.fit import KIND, describe_environment
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.roles import RANDOM


@dataclass
class TrainerReplay(Replay):
    """``trainer`` and ``module`` are Lightning's stand-ins for ``original`` and its model.

    Attributes:
        train: Runs ``original`` without our callback. Its argument is called as training begins.
    """

    compared = "weights"

    original: Any = field(kw_only=True)
    train: Callable[[Callable[[], None]], None] = field(kw_only=True)

    def replays(self, model: Model) -> bool:
        return model.kind == KIND and len(model.runs) == 1

    def check_setup(self, job: Job) -> None:
        check_against_record(job, self.original, Start.of(job.store, job.record))
        if refusals := list(dict.fromkeys(job.findings.refusals)):
            raise self._mismatch(job, " ".join(refusals))

    def train_again(self, job: Job, runs: list[RunRecord], drawn: set[int]) -> None:
        with threads_of(job.record):
            if (weights := self._weights(job)) != runs[0].weights:
                finding = self._mismatch(job, other_weights(runs[0], weights))
                raise require_determinism(finding, lambda: self._weights(job) == weights)

    def _weights(self, job: Job) -> str:
        store, trainer = job.store, self.original
        random = read_file(store, job.record, RANDOM)["global"]
        fit_data = fit_data_of(store, job.tracker.id_columns, trainer)
        datasets = without_erased(trainer, fit_data, job.erased, BatchLog())
        put_weights(job.module, Start.of(store, job.record).state)
        with isolated(), patched(trainer, **datasets):
            # The sampler takes its seed before training begins.
            restore_global_state(random)
            self.train(lambda: restore_global_state(random))
        return weights_hash(state_of(job.module))

    def _mismatch(self, job: Job, detail: str) -> Finding:
        with threads_of(job.record):
            now = describe_environment(self.original)
        return Finding.unless(detail, differences(job.record.recipe["environment"], now))
