"""The numbers behind the report's charts: small, plain, and free of per-sample values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightning_unlearn.evaluation.membership import Matching
from lightning_unlearn.evaluation.models import Models
from lightning_unlearn.evaluation.relearn_attack import RelearningRun
from lightning_unlearn.evaluation.score_pass import SetScores

_BINS = 24
_LEAST_LOSS = 1e-8
_FALSE_POSITIVE_GRID = np.unique(np.append(np.linspace(0, 1, 101), np.geomspace(1e-3, 0.1, 21)))


def losses(
    forget: SetScores, unseen: SetScores, matching: Matching, models: Models
) -> dict[str, Any]:
    """Histograms of each model's losses on the forget set and on matched unseen samples."""
    peers = unseen.loss[:, matching.unseen]
    pooled = np.append(forget.loss, peers)
    logarithmic = bool(pooled.min() >= 0)
    scaled = np.log10(pooled.clip(min=_LEAST_LOSS)) if logarithmic else pooled
    edges = np.histogram_bin_edges(scaled, _BINS)
    edges = 10**edges if logarithmic else edges

    def shares(values: np.ndarray, weight: np.ndarray) -> list[float]:
        weights = np.broadcast_to(weight, values.shape)
        counts = np.histogram(values.clip(edges[0], edges[-1]), edges, weights=weights)[0]
        return _rounded(counts / (counts.sum() or 1))

    series = {
        role: {
            "forget": shares(forget.loss[models.rows(role)], np.ones(1)),
            "unseen": shares(peers[models.rows(role)], matching.weight),
        }
        for role in dict.fromkeys(models.roles)
    }
    return {"edges": edges.tolist(), "logarithmic": logarithmic, "models": series}


def roc(curves: Sequence[tuple[np.ndarray, np.ndarray]], roles: Sequence[str]) -> dict[str, Any]:
    on_grid = np.array([np.interp(_FALSE_POSITIVE_GRID, *curve) for curve in curves])
    return {"false": _rounded(_FALSE_POSITIVE_GRID), "models": _by_role(on_grid, roles)}


def relearning(run: RelearningRun, roles: Sequence[str]) -> dict[str, Any]:
    return {"steps": list(run.steps), "models": _by_role(run.curves, roles)}


def _by_role(values: np.ndarray, roles: Sequence[str]) -> dict[str, list[float]]:
    means = {role: values[np.array(roles) == role].mean(0) for role in roles}
    return {role: _rounded(mean) for role, mean in means.items() if not np.isnan(mean).any()}


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]
