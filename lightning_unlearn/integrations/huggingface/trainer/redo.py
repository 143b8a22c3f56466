"""Training a Trainer's model again, whole, for a request."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_unlearn._learners.plain.redo import WholeRedo
from lightning_unlearn._learners.random_state import FIT_START, recorded_random
from lightning_unlearn._learners.redo import Cost, Retrained
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import deterministic_kernels, isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.stored import copied
from lightning_unlearn.integrations.huggingface.internals import batch_size_attributes, drop_wrapper
from lightning_unlearn.integrations.huggingface.trainer.checks import CheckedSetUp
from lightning_unlearn.integrations.huggingface.trainer.fit import (
    FOUND_BATCH_SIZE,
    RequestedTraining,
)
from lightning_unlearn.integrations.huggingface.trainer.references import (
    MODEL,
    put_states,
    states_in_place,
    weights_of,
)
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.numbers import without

if TYPE_CHECKING:
    from transformers import Trainer


class TrainerRedo(CheckedSetUp, WholeRedo):
    """It reuses only the start: the weights of the model and its references, and the generators."""

    def plan(self) -> Cost:
        job = self.job
        self._draws_are_given = self.afresh or self.recipe is not None
        if self.reads_rows and not self.afresh:
            self._compare_rows()
        if self.compares:
            self._compare()
        self._batch_size = None if self.afresh else job.record.recipe.get(FOUND_BATCH_SIZE)
        self._note_batch_size(self._batch_size)
        job.findings.settle()
        used = job.store.lineage.used(job.trained_runs[-1])
        kept = without(without(used, job.erased.samples), job.vanished)
        return Cost(round(job.visits * len(kept) / max(len(used), 1)))

    def train(self, request: int) -> Retrained:
        job, attached, trainer = self.job, self.attached, self.attached.trainer
        origins = self.references | {MODEL: self.origin}
        # After a restart with smaller batches, only the record knows where the generators stood.
        is_given = self._draws_are_given and not self._was_lowered(self._batch_size)
        random = (
            {"global": job.random["global"]} if is_given else starting_random(job.store, job.record)
        )
        requested = RequestedTraining(
            request,
            job.record,
            self.rows,
            job.fit_data,
            origins,
            random,
            lambda: self.describe_version(request) | {FOUND_BATCH_SIZE: self._batch_size},
        )
        # The Trainer would overwrite the user's checkpoints, and delete the older ones.
        folder = _unused(Path(str(trainer.args.output_dir)) / f"request-{request}")
        attached.pristine.restore()
        with (
            # The modules get the new weights only when they are published.
            states_in_place(trainer, {name: own.start.state for name, own in origins.items()}),
            repeating(trainer, folder, self._batch_size),
        ):
            fit = attached.train_for_request(job.store, requested)
            states = {name: copied(own.state()) for name, own in weights_of(trainer).items()}
        self._note_batch_size(fit.model.recipe[FOUND_BATCH_SIZE])

        def adopt() -> nn.Module:
            put_states(trainer, states)
            return job.module

        # Other processes' running statistics differ from the published ones.
        return Retrained(fit.model, fit.weights, adopt if ranks_of(job.store).is_first else None)

    def _was_lowered(self, size: int | None) -> bool:
        return size not in (None, self.attached.trainer.args.train_batch_size)

    def _note_batch_size(self, size: int | None) -> None:
        if self._was_lowered(size):
            findings = self.job.findings
            findings.note(f"The batch size is {size}, which auto_find_batch_size found.")
            findings.doubt(
                "The training cannot be repeated to the bit: running out of memory made it start "
                "again with a smaller batch size."
            )


def starting_random(store: Store, model: Model) -> dict[str, Any]:
    """The first release kept one state, which stands for both moments."""
    recorded = recorded_random(store, model)
    return {FIT_START: recorded["global"]} | recorded


@contextmanager
def repeating(trainer: Trainer, folder: Path, batch_size: int | None) -> Iterator[None]:
    """For training again from weights that are in place. It writes only to ``folder``."""
    args: dict[str, Any] = {"output_dir": str(folder), "push_to_hub": False}
    own: dict[str, Any] = {"model_init": None}
    if batch_size:
        args["auto_find_batch_size"] = False
        own |= batch_size_attributes(batch_size)
    drop_wrapper(trainer)
    with (
        isolated(),
        deterministic_kernels(trainer.args.device),
        patched(trainer.args, **args),
        patched(trainer, **own),
    ):
        yield


def _unused(folder: Path) -> Path:
    numbered = (folder.with_name(f"{folder.name}-{number}") for number in count(2))
    return next(path for path in chain([folder], numbered) if not path.exists())
