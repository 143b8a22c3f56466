"""Replaying some kept stages under the given objects, to see that they come out the same."""

from collections.abc import Collection
from dataclasses import dataclass

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.sisa.recorded import recorded_plan
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.sisa.stage import FIRST_STEPS
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.roles import stage_role

_SHORT_SHARD = 64
"""A shard of at most this many steps is replayed whole, since that costs next to nothing."""


@dataclass
class Witness:
    """One shard's recorded ``runs``, of which ``kept`` are replayed."""

    runs: list[RunRecord]
    kept: list[RunRecord]


def choose_witnesses(
    shards: Shards, candidates: list[Witness], unchecked: Collection[int]
) -> list[Witness]:
    """One of the oldest training, and one from each request in ``unchecked``.

    A shard that is kept whole reaches the hooks at the end of training. A late one shows state
    that passed from shard to shard.
    """
    models = shards.store.records.models
    groups: dict[int | None, list[Witness]] = {}
    for witness in (witness for witness in candidates if witness.kept):
        request = models[witness.kept[-1].model].request
        groups.setdefault(request if request in unchecked else None, []).append(witness)
    return [
        max(group, key=lambda w: (len(w.kept) == len(w.runs), -w.kept[-1].model, w.kept[-1].id))
        for group in groups.values()
    ]


@dataclass
class StepReplay:
    """``thorough`` replays every step of a witness, as against the first of two of its stages."""

    shards: Shards
    model: Model
    thorough: bool
    steps: int = 0

    def run(self, witnesses: list[Witness]) -> tuple[RunRecord, str | None] | None:
        """The first stage that comes out otherwise, with the hash that it gave."""
        shards = self.shards
        visits = sum(run.samples_trained for witness in witnesses for run in witness.kept)
        with patched(shards.children, label=None), shards.training(visits, "Checking"):
            return next(filter(None, map(self._replay, witnesses)), None)

    def _replay(self, witness: Witness) -> tuple[RunRecord, str | None] | None:
        shards, kept = self.shards, witness.kept
        plan = recorded_plan(shards, witness.runs)
        stages = list(zip(kept, plan.stages, strict=False))
        steps = {run.id: -(-run.samples_trained // shards.batch_size) for run in kept}
        is_short = sum(steps.values()) <= _SHORT_SHARD
        ends = sorted({0, len(kept) - 1})
        is_partial_enough = all(kept[place].first_steps for place in ends) and not any(
            run.hooks_acted or run.reads for run in kept
        )
        has_checkpoint = len(kept) == 1 or stage_role(kept[-2].id) in self.model.files
        if self.thorough or is_short or not (is_partial_enough and has_checkpoint):
            previous = None
            for run, stage in stages:
                trained = shards.train_unrecorded(plan, stage, previous)
                self.steps += len(trained.batches) if trained.steps is None else trained.steps
                previous = trained.file
                if trained.weights != run.weights:
                    return run, trained.weights
            return None
        for place in ends:
            run, stage = stages[place]
            objects = shards.store.journal.objects
            previous = objects.get(str(kept[place - 1].checkpoint)) if place else None
            self.steps += FIRST_STEPS
            if (reached := shards.first_steps(plan, stage, previous)) != run.first_steps:
                return run, reached
        return None
