"""Which recorded stages a new version keeps, and where each shard's training carries on."""

from dataclasses import dataclass, field

from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.sisa.plan import ShardPlan
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.roles import is_solved, member_role, stage_role


@dataclass
class Restart:
    """A shard, with the stages that it keeps and, once they are begun, the runs of the rest."""

    plan: ShardPlan
    kept: list[RunRecord] = field(default_factory=list)
    runs: list[RunRecord] = field(default_factory=list)

    @property
    def stages(self) -> list[int]:
        last = self.kept[-1].slice if self.kept else None
        return [stage for stage in self.plan.stages if last is None or stage > last]

    @property
    def visits(self) -> int:
        return sum(map(self.plan.visits, self.stages))


def stages_by_shard(store: Store, model: Model) -> dict[int, list[RunRecord]]:
    """Each shard's stages in order, without the runs of approximate methods."""
    grouped: dict[int, list[RunRecord]] = {}
    planned = (run for run in store.lineage.runs(model) if run.plan)
    for run in sorted(planned, key=lambda run: (run.shard, run.slice)):
        assert run.shard is not None
        grouped.setdefault(run.shard, []).append(run)
    return grouped


def clean_stages(
    store: Store, model: Model, runs: list[RunRecord], erased: Erased, findings: Findings
) -> list[RunRecord]:
    """The first of one shard's ``runs``, up to the last clean one whose file is whole."""
    kept = []
    for run in runs:
        if not run.finished or len(store.lineage.held_by_run(run, erased)):
            break
        kept.append(run)
    while kept:
        if digest := model.files.get(stage_role(kept[-1].id)):
            if store.journal.objects.intact(digest):
                break
            findings.warn(
                f"The checkpoint of shard {kept[-1].shard}, slice {kept[-1].slice} is damaged or "
                "missing, so that shard restarts from an earlier stage."
            )
        kept.pop()
    return kept


def spent_checkpoint(runs: list[RunRecord], finished: int) -> RunRecord | None:
    """The run before ``runs[finished]``, if nothing will resume from it again.

    No deletion falls into a slice without rows. A check replays the last of several such stages.
    """
    around = runs[finished - 1 : finished + 2] if finished else []
    is_spent = len(around) == 3 and len({run.members for run in around}) == 1
    return around[0] if is_spent else None


def kept_files(model: Model, kept: list[RunRecord]) -> dict[str, str]:
    """The roles that ``kept`` brings along. A member that an approximate method changed reverts."""
    files: dict[str, str] = {}
    for run in kept:
        if digest := model.files.get(stage_role(run.id)):
            files |= dict.fromkeys(roles_of(model, run), digest)
    return files


def roles_of(model: Model, run: RunRecord) -> list[str]:
    assert run.shard is not None
    # Each appended stage takes the member's role over from the stage before it.
    is_member = (run.slice or 0) >= model.recipe["sisa"]["slices"] - 1 and not is_solved(model)
    return [stage_role(run.id), *[member_role(run.shard)] * is_member]
