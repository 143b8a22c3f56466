"""Whether the remaining clients bear the cost of unlearning evenly, and the whole evaluation."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation import Evaluation, evaluate
from lightning_unlearn.evaluation.batches import as_batches
from lightning_unlearn.evaluation.models import RETRAINED, Models
from lightning_unlearn.evaluation.readings import check_task, scorer_for
from lightning_unlearn.evaluation.score_pass import collect, empty_set, scoring
from lightning_unlearn.evaluation.side_effects import in_eval_mode, own_randomness


@dataclass(frozen=True)
class LocalFairness:
    """How evenly the remaining clients bear the cost of unlearning.

    A smaller spread is fairer. It says nothing of the mean: all may lose alike.

    Attributes:
        metric: The name of what was measured, such as ``"accuracy"``.
        changes: For each client, that metric after unlearning, less that before.
    """

    metric: str
    changes: dict[str, float]

    @property
    def deviation(self) -> float:
        """The mean absolute deviation of the changes."""
        changes = np.array(list(self.changes.values()))
        return float(np.abs(changes - changes.mean()).mean())

    @property
    def variance(self) -> float:
        """The variance of the changes."""
        return float(np.var(list(self.changes.values())))


def local_fairness(
    model: nn.Module, *, original: nn.Module, clients: Mapping[Any, Any], task: Task | None = None
) -> LocalFairness:
    """Measure the change from ``original`` to ``model`` on each remaining client's data.

    Args:
        model: The model after the request.
        original: The model from before it.
        clients: Each remaining client's loader or dataset, by name.
        task: How to get a loss and predictions from a batch, as for ``evaluate``.

    Returns:
        Each client's change, and their spread.

    Raises:
        UnlearnError: If there is no client, or one's data is empty or cannot be scored.
    """
    return _fairness(Models.of(model, original, None, None), clients, task, None)[0]


def evaluate_federation(
    model: nn.Module,
    *,
    original: nn.Module,
    forget: Any,
    clients: Mapping[Any, Any],
    test: Any,
    retrained: nn.Module | Iterable[nn.Module] | None = None,
    local_tests: Mapping[Any, Any] | None = None,
    **options: Any,
) -> Evaluation:
    """Run ``evaluate`` with the remaining clients as the retain set, and add their fairness.

    Args:
        model: The model after the request.
        original: The model from before it.
        forget: The data of the client that left.
        clients: The remaining clients' loaders, by name.
        test: Data that no client trained on.
        retrained: From ``Federation.retrained(seed=...)``. The memorisation groups need them.
        local_tests: Each remaining client's held-out data. Fairness is measured on it, and
            otherwise on ``clients``.
        **options: Further arguments of ``evaluate``.

    Returns:
        The evaluation, with the metrics ``local_fairness`` and ``local_fairness_variance``.

    Raises:
        UnlearnError: If there is no client, or a set is empty or cannot be scored.
    """
    models = Models.of(model, original, retrained, options.get("datamodule"))
    references = models.rows(RETRAINED)
    local = clients if local_tests is None else local_tests
    each = _fairness(models, local, options.get("task"), options.get("kind"))
    loaders = _loaders(clients)
    with isolated(*loaders.values()):
        evaluation = evaluate(
            model,
            forget=forget,
            retain=chain.from_iterable(loaders.values()),
            test=test,
            original=original,
            retrained=[models.modules[row] for row in references] or None,
            **options,
        )
    for name, spread, title in (
        ("local_fairness", "deviation", "mean absolute deviation"),
        ("local_fairness_variance", "variance", "variance"),
    ):
        values = [getattr(fairness, spread) for fairness in each]
        evaluation = evaluation.with_metric(
            name,
            values[0],
            direction="lower",
            title=f"Remaining clients' change in {each[0].metric}, {title}",
            retrained=float(np.mean([values[row] for row in references])) if references else None,
            reference=None if references else (0.0, "ideal"),
            fraction=spread == "deviation" and evaluation.metric.fraction,
        )
    return evaluation


def _loaders(clients: object) -> dict[str, Iterable[Any]]:
    if not isinstance(clients, Mapping) or not clients:
        raise UnlearnError(
            f"The clients are an empty or unnamed {type(clients).__name__}. Pass each remaining "
            "client's data by name, as in {'b': loader_b, 'c': loader_c}."
        )
    return {str(name): as_batches(f"clients[{name!r}]", data) for name, data in clients.items()}


def _fairness(models: Models, clients: object, task: Task | None, kind: Any) -> list[LocalFairness]:
    """For each model, in their order. The original is the second."""
    check_task(task, kind)
    if len(models.modules) < 2 or models.roles[1] == RETRAINED:
        raise UnlearnError("Local fairness needs original=, the model from before the request.")
    loaders, changes, metric = _loaders(clients), {}, "loss"
    with own_randomness(0, loaders.values()), in_eval_mode(models.modules):
        streams = {name: iter(loader) for name, loader in loaders.items()}
        firsts = {name: next(stream, None) for name, stream in streams.items()}
        for name, first in firsts.items():
            if first is None:
                raise empty_set(f"clients[{name!r}]")
        with torch.no_grad(), scoring("the unlearned model", "the clients' data"):
            batches = list(firsts.values())
            scorer = scorer_for(task, kind, models.modules[0], batches, models.datamodule)
        for name, stream in streams.items():
            scores = collect(f"clients[{name!r}]", chain([firsts[name]], stream), models, scorer)
            means = np.average(scores.headline, axis=1, weights=scores.weight)
            changes[name], metric = (
                means - means[1],
                scores.metric.name if scores.metric else metric,
            )
    return [
        LocalFairness(metric, {name: float(change[row]) for name, change in changes.items()})
        for row in range(len(models.modules))
    ]
