"""A membership attack that knows how hard each sample is (after Watson et al., arXiv 2111.08440).

A sample looks trained on if a model knows it better than models do that never saw it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn.evaluation.batches import Samples, as_batches
from lightning_unlearn.evaluation.likelihood_ratio import confidence
from lightning_unlearn.evaluation.membership import auc, match_classes
from lightning_unlearn.evaluation.models import Models
from lightning_unlearn.evaluation.readings import scorer_for
from lightning_unlearn.evaluation.score_pass import SetScores, collect
from lightning_unlearn.evaluation.side_effects import in_eval_mode, own_randomness


def calibrated_auc(
    model: nn.Module,
    references: Sequence[nn.Module],
    forget: Samples,
    unseen: Samples,
    task: Task | None = None,
    datamodule: LightningDataModule | None = None,
) -> float:
    """The chance that an erased sample looks more trained on than an unseen one of its class."""
    models = Models.of(model, None, references, datamodule)
    sets = {"forget": as_batches("forget", forget), "test": as_batches("test", unseen)}
    with own_randomness(0, sets.values()), in_eval_mode(models.modules), torch.no_grad():
        firsts = [next(iter(batches)) for batches in sets.values()]
        scorer = scorer_for(task, None, model, firsts, datamodule)
        members, others = (collect(name, sets[name], models, scorer) for name in sets)
    gains = _gains(members, others)
    if members.classes is None or others.classes is None:
        return auc(*gains)
    peers = match_classes(members.classes, others.classes)
    if not peers.forget.any():
        return auc(*gains)
    return auc(gains[0][peers.forget], gains[1][peers.unseen], peers.weight)


def _gains(members: SetScores, others: SetScores) -> tuple[np.ndarray, np.ndarray]:
    # Together, so that both sets get the same scale.
    known = confidence(np.hstack([members.loss, others.loss]), likelihood=members.likelihood)
    gains = known[0] - known[1:].mean(0)
    return gains[: len(members)], gains[len(members) :]
