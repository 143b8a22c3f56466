"""Training recorded runs again, and comparing them with the record bit for bit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.commitments import first_departure
from lightning_unlearn.audit.evidence import name_of, sha256
from lightning_unlearn.functional.tree import from_bytes
from lightning_unlearn.functional.weights import digest_of, weights_hash
from lightning_unlearn.requests.sweep import stage_role
from lightning_unlearn.sisa.loading import assemble
from lightning_unlearn.sisa.recorded import recorded_plan, runs_by_shard, shards_for
from lightning_unlearn.sisa.ridge import RidgeProbe
from lightning_unlearn.sisa.shards import TrainedStage
from lightning_unlearn.store import Model, Run
from lightning_unlearn.training import refit, settings
from lightning_unlearn.training.guard import STATE_KEYS
from lightning_unlearn.training.job import Job
from lightning_unlearn.training.stored_weights import Start

_LEARNED = (*STATE_KEYS, "optimizer_states")
_HARDWARE = ("device", "processor", "threads")
_MOST_THREADS = 256


def replay_fit(job: Job, run: Run) -> None:
    def train() -> TrainedStage:
        trained = refit.train_unrecorded(job, job.erased)
        return TrainedStage(b"", weights_hash(trained.state), trained.batches)

    _replay_run(job, run, train)


def replay_shards(job: Job, drawn: set[int]) -> None:
    """A drawn stage starts from the replay of the stage before, else from its stored checkpoint."""
    store, model = job.store, job.record
    shards = shards_for(job, job.erased, Start.of(store, model), None)
    visits = sum(store.records.runs[number].samples_trained for number in drawn)
    with shards.training(visits, "Replay"):
        for runs in runs_by_shard(job).values():
            if drawn.isdisjoint(run.id for run in runs):
                continue
            plan = recorded_plan(shards, runs, job.erased)
            if plan.stages != [run.slice for run in runs]:
                raise Finding(f"The stages of shard {plan.shard} are not those that its rows give.")
            replayed: bytes | None = None
            for stage, before, run in zip(plan.stages, [None, *runs], runs, strict=False):
                # A checkpoint may differ harmlessly, say in a timer. The next stage shows that.
                unsettled = before and replayed and sha256(replayed) != before.checkpoint
                if run.id not in drawn and not unsettled:
                    replayed = None
                    continue
                previous = replayed or (_checkpoint(job, before) if before else None)
                train = partial(shards.train_unrecorded, plan, stage, previous)
                replayed = _replay_run(job, run, train).file
                if run is not runs[-1] and sha256(replayed) != run.checkpoint:
                    _require_same_learning(job, run, replayed)


def replay_solving(job: Job, start: Start) -> None:
    """A ridge head is not a run's result: it must follow from the sums that the runs ended with."""
    model = job.record
    if not isinstance(job.module, RidgeProbe):
        raise Finding(f"{model.label!r} is recorded as solved from sums, and is no RidgeProbe.")

    def recorded_sums(run: Run) -> Any:
        sums = from_bytes(_checkpoint(job, run))
        if weights_hash(sums) != run.weights:
            raise Finding(f"The stored sums are not what {name_of(run)} ended with.")
        return sums

    parts = ((shard, recorded_sums(runs[-1])) for shard, runs in runs_by_shard(job).items())
    with threads_of(model):
        solved = weights_hash(assemble(job.module, start, parts, "mean"))
    if solved != model.weights:
        raise mismatch(
            job, model, f"The shards' sums do not solve to the weights of {model.label!r}."
        )


def _checkpoint(job: Job, run: Run) -> bytes:
    if not run.checkpoint or job.record.files.get(stage_role(run.id)) != run.checkpoint:
        raise Finding(f"The store does not have the checkpoint that {name_of(run)} wrote.")
    return job.store.journal.objects.get(run.checkpoint)


def _require_same_learning(job: Job, run: Run, replayed: bytes) -> None:
    ours, theirs = from_bytes(replayed), from_bytes(_checkpoint(job, run))
    for key in _LEARNED:
        if digest_of(ours.get(key)) != digest_of(theirs.get(key)):
            detail = f"The checkpoint of {name_of(run)} differs from its replay in {key!r}."
            raise mismatch(job, job.store.lineage.model(run.model), detail)


def _replay_run(job: Job, run: Run, train: Callable[[], TrainedStage]) -> TrainedStage:
    version = job.store.lineage.model(run.model)
    recorded = [batch for _, batch in job.store.lineage.batches(run)]
    with threads_of(version):
        trained = train()
        if number := first_departure(trained.batches, recorded):
            detail = f"Batch {number} of {name_of(run)} is not the batch that the replay drew."
        elif trained.weights != run.weights:
            detail = other_weights(run, trained.weights)
        elif len(trained.batches) != len(recorded):
            counts = f"{len(trained.batches)} batches, not the recorded {len(recorded)}"
            detail = f"Replaying {name_of(run)} took {counts}."
        else:
            return trained
        # Which rows make a batch does not depend on the hardware.
        finding = mismatch(job, version, detail, ignore=_HARDWARE if number else ())
        raise require_determinism(finding, lambda: train().weights == trained.weights)


def other_weights(run: Run, weights: str) -> str:
    return (
        f"Replaying {name_of(run)} gave the weights {weights[:12]}, not the recorded "
        f"{str(run.weights)[:12]}. The data, the code or the record differs."
    )


def require_determinism(finding: Finding, repeats: Callable[[], bool]) -> Finding:
    """A failure stands only if a second replay ``repeats`` the first."""
    if finding.status != "failed" or repeats():
        return finding
    doubt = "two replays differ from each other, so this training is not deterministic"
    return Finding.unless(str(finding), doubt)


def mismatch(job: Job, version: Model, detail: str, ignore: tuple[str, ...] = ()) -> Finding:
    """A failure, if all else that can move the bits is as it was for ``version``."""
    recipe, trainer = version.recipe, settings.describe_trainer(job.trainer)
    loaders = settings.describe_loaders(job.census, sharded=version.kind == "sisa")
    then = recipe["environment"] | recipe["loaders"]["incidental"]
    then["callbacks"] = recipe["trainer"]["callbacks"]
    with threads_of(version):
        now = settings.describe_environment(job.trainer) | loaders["incidental"]
    now["callbacks"] = trainer["callbacks"]
    if version.kind == "fit":
        # Validation draws from the generators that a plain fit shuffles with.
        recorded = job.store.lineage.members(job.store.lineage.runs(version)[-1], "validate")
        offered = job.census.members("validate", job.erased)
        then |= recipe["trainer"]["validation"] | {"validation rows": len(recorded)}
        now |= trainer["validation"] | {"validation rows": 0 if offered is None else len(offered)}
    then, now = ({k: v for k, v in each.items() if k not in ignore} for each in (then, now))
    return Finding.unless(detail, settings.differences(then, now))


@contextmanager
def threads_of(version: Model) -> Iterator[None]:
    """The number of threads changes the order of sums, and is the one thing that we can match."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(max(version.recipe["environment"]["threads"], 1), _MOST_THREADS))
    try:
        yield
    finally:
        torch.set_num_threads(before)
