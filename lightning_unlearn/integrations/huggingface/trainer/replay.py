"""Replaying a receipt of a Trainer's fit: training again, with nothing recorded."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.random_state import FIT_START
from lightning_unlearn._learners.record_checks import check_ids, check_rows_on_offer
from lightning_unlearn._learners.todays_data import last_runs, recorded_rows
from lightning_unlearn._lightning.settings import differences
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import restore_global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.inheritance import REFERENCES, reference_role
from lightning_unlearn._weights.stored import Start, check_architecture, read_file, state_of
from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.replay import Replay
from lightning_unlearn.audit.replayed_runs import other_weights, require_determinism, threads_of
from lightning_unlearn.integrations.huggingface.trainer.checks import give_data
from lightning_unlearn.integrations.huggingface.trainer.data import without_erased
from lightning_unlearn.integrations.huggingface.trainer.fit import FOUND_BATCH_SIZE
from lightning_unlearn.integrations.huggingface.trainer.redo import repeating, starting_random
from lightning_unlearn.integrations.huggingface.trainer.references import (
    MODEL,
    references_of,
    states_in_place,
)
from lightning_unlearn.integrations.huggingface.trainer.settings import (
    PROCESSES,
    SETTINGS,
    as_recorded,
    check_settings,
    describe_environment,
)
from lightning_unlearn.integrations.huggingface.trainer.source_rows import KIND
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.files import scratch_folder

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.trainer.attached import Attached


@dataclass
class TrainerReplay(Replay):
    """``trainer`` and ``module`` are Lightning's stand-ins for the Trainer and its model."""

    compared = "weights"

    attached: Attached = field(kw_only=True)

    def replays(self, model: Model) -> bool:
        return model.kind == KIND and len(model.runs) == 1

    def check_setup(self, job: Job) -> None:
        trainer, record = self.attached.trainer, job.record
        if (needed := record.recipe.get(SETTINGS, {}).get(PROCESSES, 1)) != trainer.args.world_size:
            detail = f"The number of processes that trained {record.label!r} was {needed}."
            raise Finding(f"{detail} Launch the replay with as many.", "inconclusive")
        with job.findings.collecting():
            check_architecture(job.module, Start.of(job.store, record).state, record.label)
            check_settings(trainer, record.recipe, job.findings)
            give_data(job, self.attached.rows_as_for(record))
            check_ids(job)
            job.fit_data = recorded_rows(job, last_runs(job)).data
            check_rows_on_offer(job, plans_batches=False)
            self._check_references(job)
        if refusals := list(dict.fromkeys(job.findings.refusals)):
            raise self._mismatch(job, " ".join(refusals))

    def train_again(self, job: Job, runs: list[RunRecord], drawn: set[int]) -> None:
        with threads_of(job.record):
            if (weights := self._weights(job)) != runs[0].weights:
                finding = self._mismatch(job, other_weights(runs[0], weights))
                raise require_determinism(finding, lambda: self._weights(job) == weights)

    def _check_references(self, job: Job) -> None:
        given = references_of(self.attached.trainer)
        for name, state in recorded_references(job).items():
            if name not in given:
                job.findings.refuse(f"The Trainer lacks the reference {name!r} of the fit.")
            elif weights_hash(given[name].state()) != weights_hash(state):
                self.notes.append(
                    f"The weights of the reference {name!r} are the store's, taken on trust. To "
                    "check them, build the Trainer with the reference that the training had."
                )

    def _weights(self, job: Job) -> str:
        attached, trainer, record = self.attached, self.attached.trainer, job.record
        random = starting_random(job.store, record)
        states = recorded_references(job) | {MODEL: Start.of(job.store, record).state}
        data = attached.rows_as_for(record), job.fit_data, job.erased, BatchLog()
        ranks = ranks_of(job.store)
        attached.pristine.restore()
        with (
            scratch_folder() as folder,
            states_in_place(trainer, states),
            repeating(trainer, ranks.gather(folder)[0], record.recipe.get(FOUND_BATCH_SIZE)),
            patched(trainer, **without_erased(*data, other_weights=True)),
        ):
            # The sampler takes its seed before training begins.
            restore_global_state(random["global"])
            attached.train_unrecorded(lambda: restore_global_state(random[FIT_START]))
            return ranks.gather(weights_hash(state_of(job.module)))[0]

    def _mismatch(self, job: Job, detail: str) -> Finding:
        recorded = job.record.recipe["environment"]
        with threads_of(job.record):
            now = as_recorded(describe_environment(self.attached.trainer), recorded)
        return Finding.unless(detail, differences(recorded, now))


def recorded_references(job: Job) -> dict[str, State]:
    names = job.record.recipe.get(REFERENCES, ())
    return {name: read_file(job.store, job.record, reference_role(name)) for name in names}
