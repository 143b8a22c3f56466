"""``evaluate``: checks its input, scores the sets, and hands the scores on."""

from collections.abc import Hashable, Iterable, Mapping, Set
from itertools import chain, combinations

import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torchmetrics import Metric

from lightning_unlearn._arguments import whole_number
from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.evaluation.batches import (
    Samples,
    as_batches,
    dataset_rows,
    dropped_rows,
    has_rows,
    row_digests,
)
from lightning_unlearn.evaluation.estimates import Bootstrap
from lightning_unlearn.evaluation.likelihood_ratio import ULiRAResult
from lightning_unlearn.evaluation.measurements import MetricTable
from lightning_unlearn.evaluation.metric_families import Measurer
from lightning_unlearn.evaluation.models import ORIGINAL, RETRAINED, Models
from lightning_unlearn.evaluation.readings import (
    DESCRIPTIONS,
    Kind,
    Reading,
    check_task,
    scorer_for,
)
from lightning_unlearn.evaluation.relearn_attack import Relearning, RelearningRun, relearn
from lightning_unlearn.evaluation.results import Evaluation
from lightning_unlearn.evaluation.score_pass import SetScores, collect, empty_set, scoring
from lightning_unlearn.evaluation.scores import ScoringTask
from lightning_unlearn.evaluation.side_effects import in_eval_mode, own_randomness
from lightning_unlearn.evaluation.verdict import judge
from lightning_unlearn.functional.batches import Batch


def evaluate(
    model: nn.Module,
    *,
    forget: Samples,
    retain: Samples,
    test: Samples,
    original: nn.Module | None = None,
    retrained: nn.Module | Iterable[nn.Module] | None = None,
    task: Task | ScoringTask | None = None,
    unseen: Samples | None = None,
    relearning: Relearning | bool = False,
    ulira: ULiRAResult | None = None,
    metrics: Mapping[str, Metric] | None = None,
    kind: Kind | None = None,
    datamodule: LightningDataModule | None = None,
    whole_classes: bool | None = None,
    allow_overlap: bool = False,
    level: float = 0.05,
    resamples: int = 1000,
    seed: int = 0,
) -> Evaluation:
    """Measure how near ``model`` is to one that never saw ``forget``.

    Each set is read once. The models, the loaders and the random state are left as they were.

    Args:
        model: The model after unlearning.
        forget: The erased samples: a loader, a dataset, batches or a tuple of tensors.
        retain: Training samples that were kept. A part of them is enough.
        test: Samples that no model was trained on.
        original: The model before unlearning.
        retrained: One or more models trained without ``forget``, each with a seed of its own.
        task: An object with ``loss`` and ``predict``, or with ``score``. By default the
            model's ``unlearning_task``, else its ``forward`` and ``training_step``.
        unseen: Samples like ``forget`` that were never trained on. By default, ``test``.
        relearning: ``True`` or a ``Relearning``, to test whether a little fine-tuning on other data
            brings the samples back.
        ulira: What ``audit.ulira_attack`` found for the method, to count in the verdict and report.
        metrics: More TorchMetrics, by name, to compute for every set and model.
        kind: How to read the outputs. By default it is told from the first batches.
        datamodule: The one of the training, if it changes batches in its transfer hooks.
        whole_classes: Whether whole classes were erased, which changes what ``uis`` expects. By
            default, they were if ``retain`` has none of the forget set's classes.
        allow_overlap: Go on when the same sample is in two sets.
        level: How often an honest retraining may be flagged. Intervals cover ``1 - level``.
        resamples: The number of bootstrap resamples.
        seed: For the bootstrap, the relearning attack and any randomness in the loaders.

    Returns:
        The metrics of every model, and a verdict in words. A metric that could not be computed is
        listed in ``missing``, with the reason.

    Raises:
        UnlearnError: If a setting is invalid, a set is empty, two sets share samples, or a model
            cannot score a batch or gives a loss that is not finite.
    """
    resamples, seed = whole_number("resamples", resamples, 100), whole_number("seed", seed, 0)
    _check_settings(level, metrics or {}, relearning, ulira)
    check_task(task, kind)
    models = Models.of(model, original, retrained, datamodule)
    given = {"forget": forget, "retain": retain, "test": test}
    given |= {} if unseen is None else {"unseen": unseen}
    loaders = {name: as_batches(name, data) for name, data in given.items()}
    attack = Relearning() if relearning is True else relearning or None
    if attack and attack.data is not None:
        loaders["relearning"] = as_batches("Relearning.data", attack.data)
    notes = _cautions(models, loaders)
    if not allow_overlap:
        _overlaps({name: dataset_rows(loader) for name, loader in loaders.items()}, allowed=False)

    with own_randomness(seed, loaders.values()), in_eval_mode(models.modules):
        firsts, streams = {}, {}
        for name, loader in loaders.items():
            firsts[name], streams[name] = _peek(name, loader)
        with torch.no_grad(), scoring("the unlearned model", "the data"):
            scorer = scorer_for(task, kind, model, [firsts[name] for name in given], datamodule)
        if isinstance(scorer, Reading):
            notes.insert(0, DESCRIPTIONS[scorer.kind])
        if attack:
            # The attack scores the forget set again and again, in the same order.
            streams["forget"] = held = list(streams["forget"])
            source = "retain" if attack.data is None else "relearning"
            read: list[Batch] = []
            lessons = attack.first_samples(_recorded(streams[source], read))
            streams[source] = chain(read, streams[source])
        sets = {name: collect(name, streams[name], models, scorer, metrics) for name in given}
        rows = {name: set(scores.digests) for name, scores in sets.items()}
        if attack and attack.data is not None:
            rows["relearning"] = {row for x in lessons for row in row_digests(x)}
        notes += _overlaps(rows, allowed=allow_overlap)
        run: RelearningRun | str = "It was not asked for: pass relearning=True."
        if attack:
            try:
                run = relearn(attack, lessons, held, sets["forget"], models, scorer, seed)
            except (UnlearnError, RuntimeError) as error:
                run = f"The attack failed. {error}"
    table = MetricTable(models, level)
    return _assemble(sets, run, ulira, whole_classes, table, Bootstrap(resamples, seed), notes)


def _assemble(
    sets: Mapping[str, SetScores],
    run: RelearningRun | str,
    ulira: ULiRAResult | None,
    whole_classes: bool | None,
    table: MetricTable,
    bootstrap: Bootstrap,
    notes: list[str],
) -> Evaluation:
    measurer = Measurer({"unseen": sets["test"], **sets}, table, bootstrap, notes)
    measurer.performance()
    measurer.impact(whole_classes)
    measurer.worst_class()
    measurer.divergence()
    measurer.membership()
    measurer.ulira(ulira)
    memorization = measurer.memorization()
    measurer.relearning(run)
    models = table.models
    return Evaluation(
        verdict=judge(table, measurer.metric, len(sets["forget"]), ulira),
        measurements=table.measurements,
        weights={role: [models.hashes[row] for row in models.rows(role)] for role in models.roles},
        samples={name: len(scores) for name, scores in sets.items()},
        metric=measurer.metric,
        notes=notes,
        charts=measurer.charts,
        memorization=memorization,
    )


def _check_settings(
    level: object, metrics: Mapping[str, object], relearning: object, ulira: object
) -> None:
    if not isinstance(level, float) or not 0 < level < 0.5:
        raise UnlearnError(f"level={level!r} must lie between 0 and 0.5. The usual one is 0.05.")
    if not isinstance(ulira, ULiRAResult | None):
        raise UnlearnError(
            f"ulira= is a {type(ulira).__name__}. Pass what audit.ulira_attack returned."
        )
    if not isinstance(relearning, Relearning | bool | None):
        raise UnlearnError(
            f"relearning= is a {type(relearning).__name__}. Pass True, or Relearning(data)."
        )
    if not hasattr(metrics, "items") or not all(isinstance(m, Metric) for m in metrics.values()):
        raise UnlearnError("metrics= must map names to TorchMetrics, as in {'f1': F1Score(...)}.")


def _cautions(models: Models, loaders: Mapping[str, Iterable[Batch]]) -> list[str]:
    """What is allowed in the input, but would mislead a reader who did not know of it."""
    notes = [
        f"The {name} loader drops its last {counted(dropped, 'sample')} (drop_last=True)."
        for name, loader in loaders.items()
        if (dropped := dropped_rows(loader))
    ]
    if models.rows(ORIGINAL) and models.hashes[0] == models.hashes[1]:
        notes.append(
            "The model has the original's weights. If it was unlearned, original= changed with "
            "it: a request updates its module in place, so copy that beforehand."
        )
    if any(models.hashes[row] == models.hashes[0] for row in models.rows(RETRAINED)):
        notes.append(
            "A retrained model has the same weights as the model, so the gaps are too small. "
            "Give the references seeds of their own."
        )
    if len(models.rows(RETRAINED)) == 1:
        notes.append(
            "One retrained model cannot show how much seeds differ. If they differ much, an honest "
            "retraining is flagged more often than the level says. Three are safer."
        )
    return notes


def _peek(name: str, loader: Iterable[Batch]) -> tuple[Batch, Iterable[Batch]]:
    batches = filter(has_rows, loader)
    for first in batches:
        return first, chain([first], batches)
    raise empty_set(name)


def _recorded(batches: Iterable[Batch], into: list[Batch]) -> Iterable[Batch]:
    for batch in batches:
        into.append(batch)
        yield batch


def _overlaps(rows: Mapping[str, Set[Hashable]], *, allowed: bool) -> list[str]:
    """Refuse sets that share samples, or describe them where that is allowed."""
    notes = []
    for one, other in combinations(rows, 2):
        if {one, other} == {"test", "unseen"} or (other == "relearning" and one != "forget"):
            continue
        if shared := len(rows[one] & rows[other]):
            notes.append(f"The {one} and {other} sets overlap in {counted(shared, 'sample')}.")
    if notes and not allowed:
        raise UnlearnError(
            f"{' '.join(notes)} That blurs every comparison. Put each sample in one set only, "
            "or pass allow_overlap=True if the data really has identical rows."
        )
    return notes
