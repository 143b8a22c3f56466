"""U-LiRA's shadow models (Hayes et al., arXiv 2403.01218): trained, unlearned, then scored."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._learners.job import Job
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.stored import copied, put_weights, state_of
from lightning_unlearn.audit.rehearsal import Builder, Rehearsal, independent_seeds, rehearsing
from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.evaluation import likelihood_ratio
from lightning_unlearn.evaluation.likelihood_ratio import ULiRAResult
from lightning_unlearn.evaluation.models import Models
from lightning_unlearn.evaluation.readings import Kind, check_task, scorer_for
from lightning_unlearn.evaluation.score_pass import collect, scoring
from lightning_unlearn.evaluation.side_effects import in_eval_mode, own_randomness
from lightning_unlearn.methods import Method, resolve_method
from lightning_unlearn.methods._approximate.row_finder import RowFinder
from lightning_unlearn.methods._approximate.selection import Share
from lightning_unlearn.methods._approximate.tracked import TrackedUpdate
from lightning_unlearn.methods._update_choice import update_for
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.methods.base import ExactMethod
from lightning_unlearn.sisa.ensemble import ShardEnsemble
from lightning_unlearn.store import Erased
from lightning_unlearn.store.numbers import Numbers, union, within


def ulira_attack(
    trainer: Any,
    ids: Any = (),
    *,
    method: str | Method | None,
    subjects: Any = (),
    shadows: int = 16,
    seed: int = 0,
    start: Builder | None = None,
    model: nn.Module | None = None,
    task: Any = None,
    kind: Kind | None = None,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    waive: Collection[str] = (),
) -> ULiRAResult:
    """Can an attacker tell rows that ``method`` unlearned from rows that were never trained on?

    Each shadow model repeats the recorded training with a random half of the rows, and then
    unlearns that half. Nothing is published or recorded.

    Args:
        trainer: A Trainer with the callback and the settings of the recorded fit.
        ids: The rows to attack. They must be training rows that are not erased.
        method: As for ``trainer.unlearn``. ``None`` unlearns nothing: the attack at its strongest.
        subjects: People or sources whose rows are attacked, besides ``ids``.
        shadows: An even number from 6. Each costs a full training and one run of the method.
        seed: Decides each shadow model's half of the rows, and its randomness in training.
        start: Builds the module anew, so that each shadow model has its own starting weights.
        model: The architecture. By default, the module of the Trainer's last fit.
        task: The loss and the predictions, as for ``evaluate``.
        kind: How the outputs are read, as for ``evaluate``.
        train_dataloaders: The training data. By default, that of the Trainer's last fit.
        val_dataloaders: The validation data, likewise. A method's goal uses it as held-out data.
        datamodule: The data as a ``LightningDataModule``, in place of loaders.
        waive: Checks of the inputs to overrule, as for ``trainer.unlearn``.

    Returns:
        How well the attack did, overall and for each row. It describes the method, and not one
        model's weights.

    Raises:
        UnlearnError: If a row is erased or absent from the data, fewer than two were trained on,
            the model was trained on several loaders at once, or the method cannot serve it.
    """
    check_task(task, kind)
    likelihood_ratio.check_shadows(shadows)
    seeds = independent_seeds(seed, shadows)
    chosen = None if method is None else resolve_method(method)
    sources = Sources(train_dataloaders, val_dataloaders, datamodule)
    with rehearsing(
        trainer, ids, subjects, model=model, sources=sources, start=start, waive=waive, task=task
    ) as rehearsal:
        job = rehearsal.job
        # Preparing refuses a method that cannot serve this model, and guards a user's own.
        work = None if chosen is None else update_for(job, chosen)
        name, chosen = (work.service.method, work.method) if work else ("no unlearning", None)
        rows = _Rows.of(job)
        halves = likelihood_ratio.paired_halves(len(rows.samples), shadows, seed)
        losses, hashes, missed = [], [], 0
        for half, own_seed in zip(halves, seeds, strict=True):
            shadow, met = _shadow(rehearsal, chosen, rows.samples, half, own_seed)
            hashes.append(weights_hash(shadow))
            loss, likelihood = rows.losses(job, shadow, hashes[-1], kind)
            losses.append(loss)
            missed += not met
    if missed:
        warn(
            f"{name} missed its goal on {missed} of {shadows} shadow models. Those were attacked "
            "as a request would leave them: unchanged."
        )
    scores = likelihood_ratio.confidence(np.array(losses), likelihood=likelihood)
    result = likelihood_ratio.attack(
        scores, halves, method=name, ids=rows.ids, weights=hashes, seed=seed
    )
    return replace(result, missed=missed)


@dataclass(frozen=True)
class _Rows:
    """The attacked rows, read once, so that every shadow meets the same augmentation."""

    batches: list[Any]
    places: Numbers
    """Of each sample's first row in ``batches``."""
    samples: Numbers
    ids: list[str]

    @classmethod
    def of(cls, job: Job) -> "_Rows":
        fit_data, lineage = job.fit_data, job.store.lineage
        if erased := len(within(job.own.samples, job.store.erasures.all().barred)):
            raise UnlearnError(
                f"{counted(erased, 'row')} of those given cannot be attacked: shadow models would "
                "train on them, and they are erased. Pass other rows like them."
            )
        if len(fit_data.train) != 1:
            raise UnlearnError(
                f"The model was trained on {len(fit_data.train)} loaders at once, so its rows "
                "cannot be scored one by one. Use evaluate's loss attack instead."
            )
        wanted = within(job.own.samples, union(map(lineage.used, job.trained_runs)))
        if len(wanted) < 2:
            raise UnlearnError(
                f"The ids and subjects name {counted(len(wanted), 'row')} that "
                f"{job.record.label!r} was trained on. Each shadow model takes half, so pass at "
                "least 2; a hundred give a useful interval."
            )
        [loader] = fit_data.train
        finder = RowFinder(job, fit_data, sum(run.samples_trained for run in job.trained_runs))
        with isolated(job.sources), own_randomness(0):
            batches = list(finder.collect([loader], wanted).loader)
        if is_stream(loader):
            gate = fit_data.gate("train", job.erased)
            assert gate is not None
            ids = [each for batch in batches for each in gate.read(batch).ids]
        else:
            [(_, indices)] = job.indices_of(wanted)
            positions = fit_data.catalogue.rows.positions(loader.dataset)[indices]
            ids = [fit_data.catalogue.ids[position] for position in positions]
        samples, places = np.unique(job.store.registry.numbers("sample", ids), return_index=True)
        if absent := len(wanted) - len(samples):
            raise UnlearnError(
                f"The training data lacks {counted(absent, 'row')} of those given. Shadow models "
                "train on them, so pass data that still has them."
            )
        # Samples are numbered by the store's key, which must not decide the halves.
        order = np.argsort([ids[place] for place in places])
        return cls(batches, places[order], samples[order], [ids[p] for p in places[order]])

    def losses(
        self, job: Job, shadow: nn.Module, digest: str, kind: Kind | None
    ) -> tuple[np.ndarray, bool]:
        """Each sample's loss, and whether that is a negative log-probability."""
        datamodule = job.sources.datamodule
        alone = Models(
            [shadow.to(job.trainer.strategy.root_device)], ["shadow"], [digest], datamodule
        )
        with own_randomness(0), in_eval_mode([shadow]):
            with torch.no_grad(), scoring("a shadow model", "the rows"):
                scorer = scorer_for(job.task, kind, shadow, self.batches[:3], datamodule)
            scores = collect("ids", self.batches, alone, scorer)
        if len(scores) <= self.places.max():
            raise UnlearnError(
                f"The task gave {len(scores):,} scores for {len(self.ids):,} rows. Pass a task= "
                "that gives one loss a row."
            )
        return scores.loss[0, self.places], scores.likelihood


def _shadow(
    rehearsal: Rehearsal, method: Method | None, samples: Numbers, half: np.ndarray, seed: int
) -> tuple[nn.Module, bool]:
    """A model that trained on ``samples[half]`` and unlearned them, and whether it met the goal."""
    job = rehearsal.job
    if isinstance(method, ExactMethod):
        # An exact method ends, bit for bit, where training without the half would have.
        return rehearsal.train(job.erased, seed), True
    left_out = Erased.combined([job.store.erasures.all(), _as_erased(job, samples[~half])])
    if method is None:
        return rehearsal.train(left_out, seed), True
    assert isinstance(method, GuidedMethod)
    # A copy keeps the module and the data that the job has already set up.
    request = copy.copy(job)
    request.own = _as_erased(job, samples[half])
    work = _ShadowUpdate(request, method)
    work.check()
    job.findings.settle()
    shadow = rehearsal.train(left_out, seed)
    return shadow, work.unlearn(shadow)


def _as_erased(job: Job, samples: Numbers) -> Erased:
    tokens = job.store.registry.tokens_at("sample", samples)
    return job.store.erasures.of_tokens(tokens, tokens[:0])


class _ShadowUpdate(TrackedUpdate):
    """A request's own choice of data, device and precision, on a shadow model's weights."""

    _parts: Mapping[int | None, nn.Module] | None = None

    def weights_for(self, share: Share) -> State:
        if self._parts is None:
            return super().weights_for(share)
        return state_of(self._parts[share.shard])

    def unlearn(self, shadow: nn.Module) -> bool:
        """Change the shadow in place, unless the method misses its goal on any part of it."""
        self._parts = parts = _parts_of(shadow)
        states = {}
        for share, context in self._contexts:
            with self._in_place(share, copy=True):
                if not self.method.run(context).met:
                    return False
                states[share.shard] = copied(state_of(self.job.module))
        for shard, state in states.items():
            put_weights(parts[shard], state)
        return True


def _parts_of(model: nn.Module) -> dict[int | None, nn.Module]:
    if isinstance(model, ShardEnsemble):
        return dict(zip(model.shards, model.members, strict=True))
    return {None: model}
