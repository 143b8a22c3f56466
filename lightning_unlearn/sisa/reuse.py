"""Sparing a fit the stages that an earlier one has trained: after a crash, or with new rows."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, ClassVar

from lightning.pytorch import Trainer

from lightning_unlearn._data.spot_check import check_rows
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.sisa.length import Length
from lightning_unlearn.sisa.plan import KIND, ShardPlan
from lightning_unlearn.sisa.restarts import Restart, clean_stages, stages_by_shard
from lightning_unlearn.sisa.sampling import SAMPLER
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.numbers import as_set, union, without

CODE = "code"
_MOST_MISSING = 0.1
_MUST_MATCH = {
    "start": "the starting weights",
    "trainer": "the Trainer's settings",
    "loaders": "the batch size",
    "sisa": "the sharding",
    SAMPLER: "the sampler",
    "module": "the module's settings",
}
_LIBRARIES = ("lightning", "pytorch_lightning", "lightning_fabric", "torch", "builtins")


def earlier_fit(store: Store, name: str, reuse: str, kind: str = KIND) -> Model | None:
    """The name's last fit, if ``reuse`` lets a new one build on it."""
    fits = [m for m in store.lineage.live() if m.name == name and m.state != "earlier"]
    last = max(fits, key=lambda model: model.fit, default=None)
    if last is None or last.kind != kind or reuse == "nothing":
        return None
    return last if reuse != "interrupted" or last.state == "unfinished" else None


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
    """Keeps each stage whose planned batches, and all before it, are those of the earlier fit.

    Args:
        asked_by: The argument that told the fit to build on the earlier one, if one did.
    """

    must_match: ClassVar[dict[str, str]] = _MUST_MATCH

    def __init__(self, shards: Shards, earlier: Model, asked_by: str | None) -> None:
        self._shards, self._earlier, self._asked_by = shards, earlier, asked_by

    def restarts(self, plans: list[ShardPlan]) -> list[Restart]:
        shards, earlier, findings = self._shards, self._earlier, Findings()
        if (before := Length.recorded(earlier.recipe)) != shards.length:
            warn(
                f"All shards are trained again: {earlier.label!r} had {before}, and today's rows "
                f"give {shards.length}."
            )
            return [Restart(plan) for plan in plans]
        recorded, restarts = stages_by_shard(shards.store, earlier), []
        for plan in plans:
            same = self._same_stages(plan, recorded.get(plan.shard, []))
            kept = clean_stages(shards.store, earlier, same, shards.erased, findings)
            restarts.append(Restart(plan, kept))
        findings.settle()
        if not self._asked_by and (count := sum(len(restart.kept) for restart in restarts)):
            warn(
                f"Resuming the interrupted fit {earlier.label!r} after {counted(count, 'stage')}. "
                "Pass reuse='nothing' to start again."
            )
        return restarts

    def require_old_rows(self) -> None:
        """Before appending. A table of the new rows alone must not undo all earlier training."""
        shards, earlier = self._shards, self._earlier
        last = (runs[-1] for runs in stages_by_shard(shards.store, earlier).values())
        old = without(union(map(shards.store.lineage.members, last)), shards.erased.samples)
        if len(missing := without(old, as_set(shards.samples))) > _MOST_MISSING * len(old):
            raise UnlearnError(
                f"reuse='append' cannot build on {earlier.label!r}: the data lacks "
                f"{len(missing):,} of its {counted(len(old), 'row')}, and no request erased them. "
                "Pass the old rows together with the new ones, or leave reuse= out to train all "
                "shards."
            )

    def warn_of_redone(self, restarts: list[Restart]) -> None:
        """After planning to append, which should train no finished stage again."""
        finished = {(r.shard, r.slice) for r in self._runs() if r.finished}
        if redone := sum((r.plan.shard, s) in finished for r in restarts for s in r.stages):
            warn(
                f"Appending also trains {counted(redone, 'stage')} of {self._earlier.label!r} "
                "again, since rows were erased or have gone, or the sampler's weights or the "
                "validation data that steered them have changed."
            )

    def _runs(self) -> list[RunRecord]:
        return self._shards.store.lineage.runs(self._earlier)

    def _same_stages(self, plan: ShardPlan, runs: list[RunRecord]) -> list[RunRecord]:
        shards = self._shards
        alike = shards.planned_alike(plan, runs)
        return [*takewhile(lambda run: not run.steered or shards.validates_as(run), alike)]

    def matches(self, recipe: Mapping[str, Any]) -> bool:
        """Whether the set-up is the earlier fit's. If it was asked to be, anything else raises."""
        shards, earlier, asked_by, rows = self._shards, self._earlier, self._asked_by, Findings()
        then, now = dict(earlier.recipe), dict(recipe)
        edited = then.get(CODE) != now[CODE]
        if asked_by == "ckpt_path":
            # Whatever ended the fit may have been mended, as before any other resume.
            edited |= then["trainer"]["callbacks"] != now["trainer"]["callbacks"]
            then["trainer"] = then["trainer"] | {"callbacks": now["trainer"]["callbacks"]}
        changed = [what for key, what in self.must_match.items() if then.get(key) != now[key]]
        changed += ["the module's code or optimiser"] * (edited and not asked_by)
        catalogue, recorded = shards.fit_data.catalogue, then["rows"]
        grown = recorded | {"count": max(recorded["count"], len(catalogue.rows))}
        check_rows(shards.store, catalogue, grown, shards.erased, rows)
        changed += ["the rows"] * bool(rows.refusals)
        if changed and asked_by:
            raise UnlearnError(
                f"{asked_by} cannot build on {earlier.label!r}, from which this fit differs in "
                f"{some(changed)}. Use the recorded ones, or leave {asked_by.partition('=')[0]}= "
                "out to train all shards."
            )
        if changed and any(run.finished for run in self._runs()):
            only_start = changed == [_MUST_MATCH["start"]]
            mend = " Pass reuse='unchanged' to carry on from its own." * only_start
            warn(
                f"The interrupted fit {earlier.label!r} is not resumed, since this one differs in "
                f"{some(changed)}.{mend}"
            )
        if edited and asked_by == "ckpt_path":
            warn(
                f"The module's code, its optimiser or the callbacks have changed since "
                f"{earlier.label!r}, whose finished stages are kept. If that changes the training, "
                "leave ckpt_path out and pass reuse='nothing', or requests cannot repeat it."
            )
        return not changed
