"""Training recorded runs again, and comparing them with the record bit for bit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import TrainedRun, learner_of
from lightning_unlearn._lightning import settings
from lightning_unlearn._weights.hashes import digest_of, weights_hash
from lightning_unlearn._weights.state_files import from_bytes
from lightning_unlearn._weights.stored import Start
from lightning_unlearn._weights.taint import STATE_KEYS
from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.commitments import first_departure
from lightning_unlearn.audit.evidence import name_of, sha256
from lightning_unlearn.store import Model, RunRecord
from lightning_unlearn.store.roles import stage_role

_LEARNED = (*STATE_KEYS, "optimizer_states")
_HARDWARE = ("device", "processor", "threads")
_MOST_THREADS = 256


def replay_runs(job: Job, drawn: set[int]) -> None:
    """A drawn run starts from the replay of the run before, else from its stored checkpoint."""
    with learner_of(job.record).chains(job, drawn) as chains:
        for chain in chains:
            replayed: bytes | None = None
            before: RunRecord | None = None
            released = _released(job, [run for run, _ in chain])
            for earlier, later in reversed(released.items()):
                drawn = drawn | {earlier} if later in drawn else drawn
            for run, train in chain:
                # A checkpoint may differ harmlessly, say in a timer. The next run shows that.
                unsettled = before and replayed and sha256(replayed) != before.checkpoint
                if run.id in drawn or unsettled:
                    previous = replayed or (_checkpoint(job, before) if before else None)
                    replayed = _replay_run(job, run, partial(train, previous)).file
                    is_stored = run is not chain[-1][0] and run.id not in released
                    if is_stored and sha256(replayed) != run.checkpoint:
                        _require_same_learning(job, run, replayed)
                else:
                    replayed = None
                before = run
    with threads_of(job.record):
        derived = learner_of(job.record).replay_derived(job)
    if derived:
        raise mismatch(job, job.record, f"{derived} is not what the replay made from its members.")


def _released(job: Job, runs: list[RunRecord]) -> dict[int, int]:
    """The stages whose checkpoint went because the next one added no rows, each with that one."""
    return {
        run.id: later.id
        for run, later in pairwise(runs)
        if run.slice is not None
        and run.members == later.members
        and stage_role(run.id) not in job.record.files
    }


def replay_solving(job: Job, start: Start) -> None:
    """Weights that are no run's result must follow from what the runs ended with."""
    model = job.record

    def result_of(run: RunRecord) -> Any:
        result = from_bytes(_checkpoint(job, run))
        if weights_hash(result) != run.weights:
            raise Finding(f"The stored sums are not what {name_of(run)} ended with.")
        return result

    with threads_of(model):
        solved = learner_of(model).solve(job, start, result_of)
    if solved != model.weights:
        raise mismatch(
            job, model, f"The shards' sums do not solve to the weights of {model.label!r}."
        )


def _checkpoint(job: Job, run: RunRecord) -> bytes:
    if not run.checkpoint or job.record.files.get(stage_role(run.id)) != run.checkpoint:
        raise Finding(f"The store does not have the checkpoint that {name_of(run)} wrote.")
    return job.store.journal.objects.get(run.checkpoint)


def _require_same_learning(job: Job, run: RunRecord, replayed: bytes) -> None:
    ours, theirs = from_bytes(replayed), from_bytes(_checkpoint(job, run))
    for key in _LEARNED:
        if digest_of(ours.get(key)) != digest_of(theirs.get(key)):
            detail = f"The checkpoint of {name_of(run)} differs from its replay in {key!r}."
            raise mismatch(job, job.store.lineage.model(run.model), detail)


def _replay_run(job: Job, run: RunRecord, train: Callable[[], TrainedRun]) -> TrainedRun:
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


def other_weights(run: RunRecord, weights: str) -> str:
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
    if (changes := learner_of(version).changed_surroundings(job, version)) is not None:
        return Finding.unless(detail, changes)
    recipe, trainer = version.recipe, settings.describe_trainer(job.trainer)
    plans_batches = learner_of(version).plans_batches
    loaders = settings.describe_loaders(job.fit_data, sharded=plans_batches)
    then = recipe["environment"] | recipe["loaders"]["incidental"]
    then["callbacks"] = recipe["trainer"]["callbacks"]
    with threads_of(version):
        now = settings.describe_environment(job.trainer) | loaders["incidental"]
    now["callbacks"] = trainer["callbacks"]
    if not plans_batches:
        # Validation draws from the generators that a plain fit shuffles with.
        recorded = job.store.lineage.members(job.store.lineage.runs(version)[-1], "validate")
        offered = job.fit_data.members("validate", job.erased)
        then |= recipe["trainer"]["validation"] | {"validation rows": len(recorded)}
        now |= trainer["validation"] | {"validation rows": 0 if offered is None else len(offered)}
    if job.follows_record:
        return Finding.unless(
            detail,
            "the request struck the erased rows from a stream or a custom sampler, whose random "
            "draws differ without them. Serve requests from data that lacks the rows",
        )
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
