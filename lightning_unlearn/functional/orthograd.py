"""The OrthoGrad direction (Shamsian et al., arXiv 2503.02312).

With g the forget batch's mean gradient and G the retain batch's per-sample gradients, the part of
g that is orthogonal to every row of G is g - Gᵀc, where (GGᵀ)c = Gg. That k-by-k system replaces
the paper's QR decomposition of G.
"""

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.functional.checkpointing import without_reentry
from lightning_unlearn.functional.gradients import (
    LossFunction,
    Vector,
    evaluating,
    full_precision,
    gradient,
)
from lightning_unlearn.functional.per_sample import PerSampleGradients
from lightning_unlearn.functional.rows import GradientRows


def orthograd_direction(
    model: nn.Module,
    loss_fn: LossFunction,
    forget_batch: Batch,
    retain_batch: Batch,
    alpha: float = 0.5,
) -> dict[str, Tensor]:
    """The direction of one OrthoGrad step, for a training loop of your own.

    A small step against it raises the loss on the forget batch, by a change that leaves each retain
    sample's loss alone, and also trains on the retain batch.

    The model runs in evaluation mode, and its modes and ``.grad`` are left as they were.

    Args:
        model: The result has an entry for each of its trainable parameters, by name.
        loss_fn: ``loss_fn(model, batch)`` is the batch's mean loss.
        forget_batch: The samples to forget.
        retain_batch: The samples whose losses the ascent must leave alone, to first order.
        alpha: The weight of descent on the retain batch, from 0 to 1.

    Returns:
        For each parameter, ``alpha`` times the retain batch's gradient, less ``1 - alpha`` times
        the part of the forget batch's gradient that is orthogonal to every retain sample's. It is
        not scaled, so choose a learning rate.

    Raises:
        UnlearnError: If ``alpha`` is out of range, a batch is empty, no parameter is trainable, or
            the loss is not one number with a gradient.
    """
    if not 0 <= alpha <= 1:
        raise UnlearnError(f"alpha={alpha!r} is not a weight. Pass a number from 0 to 1.")
    if count_rows(forget_batch) == 0:
        raise UnlearnError("The forget batch is empty. Pass at least one sample to forget.")
    with evaluating(model), torch.enable_grad(), without_reentry():
        per_sample = PerSampleGradients(model, loss_fn, even=True, tolerance=check_tolerance(model))
        forget = gradient(loss_fn(model, forget_batch), per_sample.parameters)
        rows, gram = per_sample(retain_batch)
    direction = combined_direction(rows, gram, forget, alpha)
    return {name: direction[name].to(p.dtype) for name, p in per_sample.parameters.items()}


def combined_direction(rows: GradientRows, gram: Tensor, forget: Vector, alpha: float) -> Vector:
    """The paper's direction. Its retain term and the projection are one sum over G's rows."""
    with full_precision(forget):
        along = span_coefficients(gram, rows.dot(forget), _precision_of(forget))
        direction = rows.combine(alpha + (1 - alpha) * along)
    return {name: part.sub_(forget[name], alpha=1 - alpha) for name, part in direction.items()}


def orthogonal_part(rows: GradientRows, gram: Tensor, vector: Vector) -> Vector:
    """What is left of ``vector`` after its projection on G's rows is taken away."""
    return {name: part.neg_() for name, part in combined_direction(rows, gram, vector, 0).items()}


def span_coefficients(gram: Tensor, products: Tensor, precision: torch.finfo) -> Tensor:
    """The c for which Gᵀc is the projection of g on G's rows, from GGᵀ and Gg in float64.

    Rows are scaled to unit length first, so that a memorised sample's tiny gradient counts as much
    as any other. Directions that are only rounding error at ``precision``, as between duplicates,
    are left out. A gradient that is not finite gives coefficients that are not.
    """
    if not gram.isfinite().all():
        return torch.full_like(products, torch.nan)
    lengths = gram.diagonal().clamp(min=0).sqrt()
    # The coefficient of a shorter row could overflow.
    scales = torch.where(lengths > max(precision.tiny ** (2 / 3), 1e-140), 1 / lengths, 0)
    values, vectors = torch.linalg.eigh(gram * scales * scales[:, None])
    noise = max((100 * precision.eps) ** 2, 1e-15 * len(gram) * float(values[-1]))
    inverse = torch.where(values > noise, 1 / values, 0)
    return scales * (vectors @ (inverse * (vectors.T @ (scales * products))))


def _precision_of(vector: Vector) -> torch.finfo:
    return max((torch.finfo(part.dtype) for part in vector.values()), key=lambda info: info.eps)


def check_tolerance(model: nn.Module) -> float:
    """How far rounding may take a fast path's gradient from the one-at-a-time reference."""
    halved = any(
        parameter.element_size() == 2 or torch.is_autocast_enabled(parameter.device.type)
        for parameter in model.parameters()
    )
    return 0.1 if halved else 2e-3
