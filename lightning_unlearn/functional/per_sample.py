"""Per-sample gradients by the fastest path that agrees with one-at-a-time gradients."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows, map_tensors, pick_rows
from lightning_unlearn.functional.gradients import (
    LossFunction,
    Vector,
    full_precision,
    gradient,
    inner,
    length,
    trainable,
)
from lightning_unlearn.functional.layer_rules import Unsupported
from lightning_unlearn.functional.one_pass import rows_in_one_pass
from lightning_unlearn.functional.rows import GradientRows, dense

PATHS = ("factored", "vmap", "loop")


class PerSampleGradients:
    """Tries the paths in turn, checks a fast one on its first batch, and stays on it.

    Args:
        model: In evaluation mode, so that a sample's gradient does not depend on chance.
        loss: From the model and a batch to the batch's mean loss.
        path: The first path to try.
        even: Accept one backward pass only if the loss weighs all samples alike. A mean over
            tokens does not; its rows span the same space, but their sum leans to long samples.
        tolerance: The relative error allowed in the check. Use about 0.1 for 16-bit arithmetic.

    Attributes:
        path: The path in use.
        reasons: Why each faster path was given up.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction,
        *,
        path: str = "factored",
        even: bool = False,
        tolerance: float = 2e-3,
    ) -> None:
        self.parameters = trainable(model)
        self.path = path
        self.reasons: dict[str, str] = {}
        self._model, self._loss = model, loss
        self._even, self._tolerance = even, tolerance
        self._checked = False
        self._needs_float64 = False

    def __call__(self, batch: Batch) -> tuple[GradientRows, Tensor]:
        """The rows, which sum to the gradient of the mean loss, and their Gram matrix."""
        count = count_rows(batch)
        if count == 0:
            raise UnlearnError("The retain batch is empty. Pass at least one sample to keep.")
        while self.path != "loop":
            try:
                return self._fast(batch, count)
            except UnlearnError:
                raise
            except Exception as error:
                # Users' code fails under vmap in every way. A real fault recurs in the loop.
                self.reasons[self.path] = str(error).partition("\n")[0] or type(error).__name__
                self.path, self._checked = PATHS[PATHS.index(self.path) + 1], False
        rows = self._stacked(self._by_loop(batch, count), count)
        return rows, self._gram(rows)

    def _fast(self, batch: Batch, count: int) -> tuple[GradientRows, Tensor]:
        if self.path == "factored":
            rows = rows_in_one_pass(self._model, self.parameters, self._loss, batch, count)
        else:
            rows = self._stacked(self._by_vmap(batch, count), count)
        gram = self._gram(rows)
        if not self._checked:
            # The largest gradients are the ones that rounding disturbs least.
            largest = gram.diagonal().topk(min(2, count)).indices.tolist()
            seen = [self._check(rows, batch, row) for row in largest]
            self._checked = count > 1 and all(seen)
        return rows, gram

    def _gram(self, rows: GradientRows) -> Tensor:
        """Squaring G halves the digits to trust, so float32 serves only for unlike rows."""
        with full_precision(self.parameters):
            if not self._needs_float64:
                gram = rows.gram(torch.float32)
                if _well_conditioned(gram):
                    return gram
                self._needs_float64 = True
            return rows.gram(torch.float64)

    def _check(self, rows: GradientRows, batch: Batch, row: int) -> bool:
        """Raise unless the row is that sample's own gradient. False if there was none to see."""
        found, expected = rows.row(row), self._alone(batch, row)
        size, expected_size = length(found), length(expected)
        if max(size, expected_size) < 1e-12:
            return False
        scale = 1 / rows.count if self._even else inner(found, expected) / (expected_size**2 or 1)
        for name, part in found.items():
            # By tensor, or a wrong layer with small gradients would hide behind the others.
            allowed = self._tolerance * (length({name: part}) + 0.01 * size)
            if not scale > 0 or length({name: part.sub_(expected[name], alpha=scale)}) > allowed:
                raise Unsupported(
                    f"the gradient of {name} differs from that of a sample on its own: samples "
                    "interact or are weighted, the loss is random, or the batch is not first"
                )
        return True

    def _alone(self, batch: Batch, row: int) -> Vector:
        return gradient(self._loss(self._model, pick_rows(batch, [row])), self.parameters)

    def _by_loop(self, batch: Batch, count: int) -> Vector:
        stacked: Vector = {}
        for row in range(count):
            for name, part in self._alone(batch, row).items():
                if row == 0:
                    stacked[name] = part.new_empty(count, *part.shape)
                # A sample with every label ignored has the loss 0/0, and adds nothing to a batch.
                stacked[name][row] = part.nan_to_num(0.0, torch.inf, -torch.inf)
        return stacked

    def _by_vmap(self, batch: Batch, count: int) -> Vector:
        columns: list[Tensor] = []
        _swap_columns(batch, count, columns.append)
        holder = _LossOf(self._model, self._loss)

        def loss_of_one(weights: Mapping[str, Tensor], values: list[Tensor]) -> Tensor:
            rest = iter(values)
            sample = _swap_columns(batch, count, lambda _: next(rest).unsqueeze(0))
            named = {f"model.{name}": weight for name, weight in weights.items()}
            return torch.func.functional_call(holder, named, (sample,))

        weights = {name: parameter.detach() for name, parameter in self.parameters.items()}
        with warnings.catch_warnings(), torch.no_grad():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.func.vmap(torch.func.grad(loss_of_one), (None, 0))(weights, columns)

    def _stacked(self, stacked: Vector, count: int) -> GradientRows:
        pieces = {n: [dense(stacked.pop(n) / count, p)] for n, p in self.parameters.items()}
        return GradientRows(count, self.parameters, pieces)


class _LossOf(nn.Module):
    """``functional_call`` runs only a module's ``forward``."""

    def __init__(self, model: nn.Module, loss: LossFunction) -> None:
        super().__init__()
        self.model = model
        self.forward = lambda batch: loss(model, batch)


def _well_conditioned(gram: Tensor) -> bool:
    squares = gram.diagonal()
    if not (squares.min() > 1e-24 and gram.isfinite().all()):
        return False
    # The factorisation succeeds if the unit rows' smallest eigenvalue is above the margin.
    return bool(torch.linalg.cholesky_ex(gram - 2e-3 * squares.diag()).info == 0)


def _swap_columns(batch: Batch, count: int, swap: Callable[[Tensor], object]) -> Batch:
    """The batch with ``swap`` applied to each tensor that has a row a sample."""
    return map_tensors(batch, lambda part: swap(part) if part.shape[:1] == (count,) else part)
