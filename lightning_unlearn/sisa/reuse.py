"""Sparing a fit the stages that an earlier one has trained: after a crash, or with new rows."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._data.spot_check import check_rows
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.sisa.plan import KIND, ShardPlan
from lightning_unlearn.sisa.restarts import Restart, clean_stages, stages_by_shard
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model, RunRecord, Store

CODE = "code"
_MUST_MATCH = {
    "start": "the starting weights",
    "trainer": "the Trainer's settings",
    "loaders": "the batch size",
    "sisa": "the sharding",
    "module": "the module's settings",
}
_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins")


def earlier_fit(store: Store, name: str, reuse: str) -> Model | None:
    """The name's last fit, if ``reuse`` lets a new one build on it."""
    fits = [m for m in store.lineage.live() if m.name == name and m.state != "earlier"]
    last = max(fits, key=lambda model: model.fit, default=None)
    if last is None or last.kind != KIND or reuse == "nothing":
        return None
    return last if reuse == "unchanged" or last.state == "unfinished" else None


def describe_code(trainer: Trainer, module: Any) -> str:
    """A script is often edited after it was interrupted, and its old stages must then go."""
    sources = []
    kinds = dict.fromkeys(kind for part in module.modules() for kind in type(part).__mro__)
    for kind in kinds:
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            for function in filter(inspect.isfunction, vars(kind).values()):
                with suppress(OSError):
                    sources.append(inspect.getsource(function))
    settings = [
        [type(optimizer).__name__, {k: v for k, v in group.items() if k != "params"}]
        for optimizer in trainer.optimizers
        for group in optimizer.param_groups
    ]
    return digest_of([sources, plain(settings)])


class Reuse:
    """Keeps each stage whose planned batches, and all before it, are those of the earlier fit."""

    def __init__(self, shards: Shards, earlier: Model | None, *, asked: bool) -> None:
        self._shards, self.earlier, self._asked = shards, earlier, asked

    def restarts(self, plans: list[ShardPlan], recipe: Mapping[str, Any]) -> list[Restart]:
        shards, earlier, findings = self._shards, self.earlier, Findings()
        if earlier is None or not self._matches(earlier, recipe):
            self.earlier = None
            return [Restart(plan) for plan in plans]
        recorded, restarts = stages_by_shard(shards.store, earlier), []
        for plan in plans:
            same = self._same_stages(plan, recorded.get(plan.shard, []))
            kept = clean_stages(shards.store, earlier, same, shards.erased, findings)
            restarts.append(Restart(plan, kept))
        findings.settle()
        if not self._asked and (count := sum(len(restart.kept) for restart in restarts)):
            warn(
                f"Resuming the interrupted fit {earlier.label!r} after {counted(count, 'stage')}. "
                "Pass reuse='nothing' to start again."
            )
        return restarts

    def _same_stages(self, plan: ShardPlan, runs: list[RunRecord]) -> list[RunRecord]:
        same = []
        for stage, run in zip(plan.stages, runs, strict=False):
            if not self._is_same(plan, stage, run):
                break
            same.append(run)
        return same

    def _is_same(self, plan: ShardPlan, stage: int, run: RunRecord) -> bool:
        shards = self._shards
        return (run.slice, run.plan) == (stage, shards.commitment(plan, stage)) and (
            not run.steered or shards.validates_as(run)
        )

    def _matches(self, earlier: Model, recipe: Mapping[str, Any]) -> bool:
        shards, rows = self._shards, Findings()
        parts = _MUST_MATCH | ({} if self._asked else {CODE: "the module's code or optimiser"})
        changed = [what for key, what in parts.items() if earlier.recipe.get(key) != recipe[key]]
        catalogue = shards.fit_data.catalogue
        recorded = earlier.recipe["rows"]
        grown = recorded | {"count": max(recorded["count"], len(catalogue.rows))}
        check_rows(shards.store, catalogue, grown, shards.erased, rows)
        changed += ["the rows"] * bool(rows.refusals)
        if changed and self._asked:
            raise UnlearnError(
                f"reuse='unchanged' cannot build on {earlier.label!r}, from which this fit differs "
                f"in {some(changed)}. Use the recorded ones, or leave reuse= out to train "
                "all shards."
            )
        if changed and any(run.finished for run in shards.store.lineage.runs(earlier)):
            only_start = changed == [_MUST_MATCH["start"]]
            mend = " Pass reuse='unchanged' to carry on from its own." * only_start
            warn(
                f"The interrupted fit {earlier.label!r} is not resumed, since this one differs in "
                f"{some(changed)}.{mend}"
            )
        return not changed
