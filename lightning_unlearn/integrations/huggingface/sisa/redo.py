"""Retraining the adapters that held erased samples, and merging all of them again."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

from lightning_unlearn._learners.redo import Cost, Retrained
from lightning_unlearn._lightning.settings import refuse_changed
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.ancestry import read_quantised
from lightning_unlearn._weights.inheritance import reference_role
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.integrations.huggingface.sisa.checks import check_rows
from lightning_unlearn.integrations.huggingface.sisa.fit import (
    REFERENCE_STARTS,
    add_references,
    describe_shards,
)
from lightning_unlearn.integrations.huggingface.sisa.shards import TrainerShards
from lightning_unlearn.integrations.huggingface.trainer.checks import CheckedSetUp
from lightning_unlearn.integrations.huggingface.trainer.references import put_states
from lightning_unlearn.integrations.huggingface.trainer.settings import (
    describe_environment,
    describe_set_up,
)
from lightning_unlearn.sisa.layout import Layout
from lightning_unlearn.sisa.plan import ShardPlan
from lightning_unlearn.sisa.redo import ShardRedo
from lightning_unlearn.sisa.step_check import Witness
from lightning_unlearn.store import Model

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.sisa.attached import ShardedAttached


class AdapterRedo(CheckedSetUp, ShardRedo):
    plans_batches = replays_together = True
    attached: ShardedAttached
    _shards: TrainerShards

    def check_own_limits(self) -> None:
        super().check_own_limits()
        self.attached.check(self.job.findings)
        check_rows(self.job.fit_data, self.job.findings)

    def check_same_settings(self) -> None:
        super().check_same_settings()
        recorded = self.job.record.recipe["sisa"]
        # The Trainer's settings have told of the processes.
        given = self.attached.sharding.shaping | {"processes": recorded["processes"]}
        refuse_changed("HFSISACallback", recorded, given, self.job.findings)

    def plan(self) -> Cost:
        # Every shard has learned from the references.
        self.everything |= self._reference_starts != self.job.record.recipe[REFERENCE_STARTS]
        return super().plan()

    def train(self, request: int) -> Retrained:
        retrained = super().train(request)
        adopt_adapter = retrained.adopt

        def adopt() -> nn.Module:
            assert adopt_adapter is not None
            put_states(self.attached.trainer, self._reference_states)
            adopt_adapter()
            self._shards.progress.finish()
            return self.job.module

        retrained.adopt = adopt
        return retrained

    @property
    def _reference_starts(self) -> dict[str, str]:
        return {name: own.start.hash for name, own in self.references.items()}

    @property
    def _reference_states(self) -> dict[str, Any]:
        return {name: own.start.state for name, own in self.references.items()}

    def _new_shards(self) -> TrainerShards:
        read_quantised(self.origin.start, model_of(self.attached.trainer))
        return TrainerShards(
            self.attached,
            self.origin.start,
            self._reference_states,
            sharding=self._sharding,
            fit_data=self.job.fit_data,
            erased=self.job.erased,
            label="",
        )

    def _new_plans(self, layout: Layout) -> list[ShardPlan]:
        return layout.plans()

    def _measure_length(self) -> None:
        """No stage's length depends on the rows of another."""

    def _replay(self, shares: list[Witness]) -> None:
        # A check runs on each process by itself, and the Trainer trains on all of them.
        ranks = ranks_of(self.job.store)
        with patched(ranks, together=ranks.size > 1):
            super()._replay(shares)

    def _describe_environment(self) -> dict[str, Any]:
        return describe_environment(self.attached.trainer)

    def _describe_shards(self) -> dict[str, Any]:
        return describe_shards(self._shards, self.references)

    def _describe_set_up(self) -> dict[str, Any]:
        described = describe_set_up(self.rows, self.job.fit_data, self.job.erased)
        # The module may have been trained since it was described.
        return described | {"module": self.job.record.recipe["module"]}

    def _begin(self, request: int) -> Model:
        draft, store, old = super()._begin(request), self.job.store, self.job.record
        if self._reference_starts == old.recipe[REFERENCE_STARTS]:
            roles = map(reference_role, self.references)
            store.recording.set_files(draft, {role: old.files[role] for role in roles})
        else:
            add_references(store, draft, self.references)
        return draft
