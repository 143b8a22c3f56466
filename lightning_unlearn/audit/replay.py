"""A replay: choosing what to train again, and checking the auditor's module and data."""

import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from lightning.pytorch import Trainer

from lightning_unlearn._learners.bound_module import as_template
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.learner import learner_of
from lightning_unlearn._learners.record_checks import check_against_record
from lightning_unlearn._learners.tracker import Tracker, tracker_of
from lightning_unlearn._lightning.launchers import on_every_rank
from lightning_unlearn._lightning.packages import splits_weights
from lightning_unlearn._lightning.settings import processes_behind
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.ranks import ranks_of, share_among_ranks
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn._weights.stored import Start, published_state, read_weights, state_of
from lightning_unlearn.audit.checks import REPLAY_CHECKS, Check, Finding, run_check
from lightning_unlearn.audit.evidence import (
    Evidence,
    name_of,
    open_evidence,
    sha256,
)
from lightning_unlearn.audit.rehearsal import weights_kept
from lightning_unlearn.audit.replayed_runs import (
    mismatch,
    replay_runs,
    replay_solving,
)
from lightning_unlearn.audit.weights_check import last_runs, weight_roles
from lightning_unlearn.errors import counted, some
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased, Model, RunRecord
from lightning_unlearn.store.erasures import FOREVER
from lightning_unlearn.store.numbers import contains, union, within
from lightning_unlearn.store.roles import is_solved


@dataclass
class Replay:
    """One replay's inputs, and afterwards its ``catch_probability`` and ``notes``.

    For another kind of Trainer, a subclass has its own ``check_setup`` and ``train_again``.
    """

    compared: ClassVar[str] = "batches and weights"

    trainer: Trainer
    module: Any
    sources: Sources
    stages: int | None
    seed: int | None
    waive: Collection[str]
    catch_probability: float | None = None
    notes: list[str] = field(default_factory=list)

    def run_on_every_rank(self, evidence: Evidence) -> list[Check]:
        """Training that was data-parallel replays only on as many processes."""
        if self.trainer.world_size == 1 and not splits_weights(self.trainer):
            return self.run(evidence)
        if tracker := tracker_of(self.trainer, self.module):
            self.module = tracker.module if self.module is None else self.module
            self.sources = self.sources.filled_from(tracker.sources)
        given = {"receipt": evidence.receipt, "folder": evidence.now.path, "module": self.module}
        outcome = on_every_rank(self.trainer, self._run_on_rank, given)
        checks, self.catch_probability, self.notes = outcome
        return checks

    def _run_on_rank(
        self, trainer: Trainer, receipt: dict[str, Any], folder: Path, module: Any
    ) -> tuple[list[Check], float | None, list[str]]:
        evidence, self.module = open_evidence(receipt, folder), module
        share_among_ranks(trainer, evidence.now)
        return self.run(evidence), self.catch_probability, self.notes

    def run(self, evidence: Evidence) -> list[Check]:
        findings, tracker = Findings(self.waive), tracker_of(self.trainer, self.module)
        try:
            signed = self._choose_model(evidence, tracker)
            model = _replayable(evidence, signed, self.replays(signed))
            erased = _erased_for_replay(evidence, model)
            evidence.require_key("to find each row")
        except Finding as finding:
            return [Check(name, "replay", finding.status, str(finding)) for name in REPLAY_CHECKS]
        job = Job(
            self.trainer,
            tracker or Tracker(),
            evidence.now,
            model,
            evidence.then.erasures.of(evidence.request),
            erased,
            self.module,
            self.sources,
            findings,
            max_missing=0,
        )
        # A missing module or loader is the caller's mistake, so it raises instead of failing.
        with as_template(job.given_module), weights_kept(job.module):
            job.fit_data  # noqa: B018
            given = weights_hash(state_of(job.module))
            inputs = run_check("inputs", "replay", partial(self._check_inputs, job, evidence))
            start = run_check("start", "replay", partial(_check_start, given, signed))
            replay = Check("replay", "replay", "not run", "It needs matching inputs.")
            if inputs.status == "passed":
                replay = run_check("replay", "replay", partial(self._replay, job, signed))
            return [inputs, start, replay]

    def replays(self, model: Model) -> bool:
        """Whether this kind of Trainer trained it."""
        return bool(learner_of(model).kind)

    def check_setup(self, job: Job) -> None:
        """Raise unless the Trainer, the module and the data are as recorded."""
        start = Start.of(job.store, job.record)
        if (needed := processes_behind(job.record)) not in (1, ranks_of(job.store).size):
            detail = f"{job.record.label!r} was trained by {needed} processes together."
            raise Finding(f"{detail} Replay it with a Trainer that has as many.", "inconclusive")
        check_against_record(job, start, plans_batches=learner_of(job.record).plans_batches)
        if refusals := list(dict.fromkeys(job.findings.refusals)):
            raise mismatch(job, job.record, " ".join(refusals))

    def train_again(self, job: Job, runs: list[RunRecord], drawn: set[int]) -> None:
        """Raise unless the ``drawn`` runs end as recorded."""
        replay_runs(job, drawn)

    def _choose_model(self, evidence: Evidence, tracker: Tracker | None) -> Model:
        """The version to replay, as it was when the receipt was signed."""
        models = [model for _, model in evidence.exact_services()]
        named = [m for m in models if not tracker or tracker.name.partition("@")[0] == m.name]
        if tracker and not named:
            raise Finding(
                f"The receipt is for {some([m.name for m in models])}, and the Trainer's callback "
                f"names {tracker.name!r}. Set its name=.",
                "inconclusive",
            )
        # A receipt may serve several fits of one name.
        lineage = evidence.then.lineage
        meant = lineage.find(tracker.name) if tracker else None
        model = ([m for m in named if lineage.latest(m) is meant] or named)[-1]
        related = (*models, *evidence.then.lineage.parents(model), *evidence.successors())
        others = sorted({other.id for other in related} - {model.id})
        if labels := [evidence.now.lineage.model(number).label for number in others]:
            self.notes.append(f"The replay does not cover {some(labels)}.")
        return model

    def _check_inputs(self, job: Job, evidence: Evidence) -> str:
        self.check_setup(job)
        if evidence.receipt["subjects"] and job.tracker.id_columns.subjects is None:
            self.notes.append(
                "Which rows are the subjects' is taken on trust. To check that too, give the "
                "callback subjects=."
            )
        waived = f" Waived: {some(job.findings.waive)}." if job.findings.waive else ""
        return f"The Trainer, the module and the ids match the record.{waived}"

    def _replay(self, job: Job, signed: Model) -> str:
        runs = job.store.lineage.runs(job.record)
        if not runs or not all(run.plan and run.finished for run in runs):
            raise Finding(f"Not all training behind {job.record.label!r} had a plan and finished.")
        _require_signed_weights(job, signed)
        seed = (
            ranks_of(job.store).lead(partial(secrets.randbits, 63))
            if self.seed is None
            else self.seed
        )
        by_lot = sorted(runs, key=lambda run: sha256(f"{seed}\n{run.id}".encode()))
        drawn = {run.id for run in by_lot[: self.stages]}
        self.train_again(job, runs, drawn)
        if job.follows_record:
            self.notes.append(
                "The order of the batches is the record's, taken on trust: the request struck the "
                "erased rows from a stream or a custom sampler, whose order differs without them."
            )
        self.catch_probability = len(drawn) / len(runs)
        outcome = f"of {job.record.label!r} gave the recorded {self.compared}, bit for bit."
        if len(drawn) == len(runs):
            return f"{f'All {len(runs)} stages' if len(runs) > 1 else 'The whole fit'} {outcome}"
        return (
            f"Drawn with the seed {seed}, {len(drawn)} of the {counted(len(runs), 'stage')} "
            f"{outcome} The chance of catching one false stage was {self.catch_probability:.1%}."
        )


def _check_start(given: str, signed: Model) -> str:
    """Tainted weights, slightly changed, replay perfectly when they are passed off as a start."""
    if given != signed.recipe["start"]:
        raise Finding(
            "The starting weights are the store's, taken on trust. To check them, pass a module "
            "built as for the fit, with the same seed or pretrained weights.",
            "not run",
        )
    return "Training began from the weights of the given module."


def _replayable(evidence: Evidence, signed: Model, trained_here: bool) -> Model:
    """The same version as the store has it now."""
    lineage = evidence.now.lineage
    model, latest = lineage.model(signed.id), lineage.latest(lineage.model(signed.id))
    # The operator chooses what the journal says, so these must not be a quiet way out.
    if not trained_here:
        detail = f"This Trainer replays its own kind of models, not {model.kind!r} ones."
        raise Finding(detail, "inconclusive")
    if not model.live or (model.state == "earlier" and not weight_roles(model)):
        later = f" Replay the receipt of request {latest.request} instead."
        is_exact = latest.live and latest is not model and latest.request and not latest.forgotten
        advice = later if is_exact else ""
        raise Finding(f"The store has given up these files of {model.name!r}.{advice}", "not run")
    if model.forgotten or not learner_of(model).can_replay(evidence.now, model):
        detail = f"{model.name!r} was resumed or edited after its fit, so it cannot replay."
        raise Finding(detail, "inconclusive")
    return model


def _erased_for_replay(evidence: Evidence, model: Model) -> Erased:
    """What to leave out so that the rows on offer are those that the runs had."""
    lineage = evidence.now.lineage
    erased = Erased.combined([evidence.then.erasures.all(), evidence.now.erasures.all()])
    runs = lineage.runs(model)
    needed = union(
        [lineage.members(run) for run in runs]
        + [lineage.used(run) for run in runs]
        + [lineage.members(run, "validate") for run in runs if run.steered or run.shard is None]
    )
    if len(within(needed, evidence.then.erasures.of(evidence.request).samples)):
        raise Finding(f"The runs of {model.name!r} were given rows that this request erased.")
    if len(within(needed, evidence.now.erasures.all().barred)):
        detail = f"It would read rows of {model.name!r} that another request has erased."
        raise Finding(f"{detail} Serve that one exactly, and replay its receipt.", "inconclusive")
    # A row that was readmitted after the runs is on offer again, and was not then.
    until = np.where(contains(needed, erased.samples), 0, FOREVER)
    return Erased(erased.samples, until, erased.sample_tokens, erased.subject_tokens)


def _require_signed_weights(job: Job, signed: Model) -> None:
    """Tie the runs to the receipt and to what ``load`` gives, without relying on other checks."""
    store, model = job.store, job.record
    start, last = Start.of(store, model), last_runs(store, model)
    if (model.runs, start.hash) != (signed.runs, signed.recipe["start"]):
        raise Finding(f"The runs or the start of {model.label!r} are not the receipt's.")
    if is_solved(model):
        replay_solving(job, start)
    elif last.keys() != set(weight_roles(model)):
        raise Finding(f"The weights files of {model.label!r} are not one for each of its shards.")
    for role, run in last.items():
        if weights_hash(read_weights(store, model, start, role)) != run.weights:
            raise Finding(f"The file {role!r} is not what {name_of(run)} ended with.")
    if weights_hash(published_state(store, model)) != signed.weights:
        raise Finding(f"The files of {model.label!r} do not hold the receipt's weights_after.")
