"""FedAvg's weighted mean (arXiv 1602.05629), with a check of each update before it counts."""

import torch
from torch import Tensor

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import some

DROPPED_OUT, WRONG_SHAPES, NOT_FINITE = "dropped out", "wrong shapes", "not finite"


class Dropout(Exception):
    """A client gave no usable update. Only ``cause`` is recorded: the detail may name people."""

    def __init__(self, detail: str, cause: str = DROPPED_OUT) -> None:
        super().__init__(detail)
        self.cause = cause


def checked(update: State, model: State) -> State:
    """The update in the global model's dtypes. State that is no tensor stays the global model's."""
    own = {name: value for name, value in model.items() if isinstance(value, Tensor)}
    misfits = [name for name in update if name not in model]
    misfits += [name for name, value in own.items() if not _fits(update.get(name), value)]
    if misfits:
        raise Dropout(f"{some(misfits)} do not match the global model", WRONG_SHAPES)
    converted = {name: update[name].to("cpu", value.dtype) for name, value in own.items()}
    if broken := [n for n, v in own.items() if not _is_finite(update[n].cpu(), converted[n], v)]:
        raise Dropout(f"{some(broken)} hold NaN or infinity", NOT_FINITE)
    return model | converted


class Average:
    """Sums changes in double precision, so that a tensor which no client moved keeps its bits."""

    def __init__(self, model: State) -> None:
        self._model = model
        self._wide = {
            name: value.to(torch.complex128 if value.is_complex() else torch.float64)
            for name, value in model.items()
            if isinstance(value, Tensor)
        }
        self._sums = {name: torch.zeros_like(value) for name, value in self._wide.items()}
        self._total = 0.0

    def add(self, update: State, weight: float) -> None:
        for name, value in self._wide.items():
            # An infinity that both have, as in an attention mask, is no change.
            change = (update[name].to(value.dtype) - value).nan_to_num_(0.0)
            self._sums[name].add_(change, alpha=weight)
        self._total += weight

    def result(self) -> State:
        if not self._total:
            return self._model
        state = dict(self._model)
        for name, value in self._wide.items():
            before, moved = state[name], self._sums[name] != 0
            mean = value + self._sums[name] / self._total
            if not (before.is_floating_point() or before.is_complex()):
                mean = mean.round()
            state[name] = torch.where(moved, mean.to(before.dtype), before)
        return state


def _fits(value: object, own: Tensor) -> bool:
    return (
        isinstance(value, Tensor)
        and value.shape == own.shape
        and value.is_complex() == own.is_complex()
    )


def _is_finite(given: Tensor, converted: Tensor, own: Tensor) -> bool:
    # A NaN or an infinity anywhere shows in the sum, which is far quicker to test.
    if (given.sum() + converted.sum() + own.sum()).isfinite():
        return True
    finite = given.isfinite() & converted.isfinite() & own.isfinite()
    return bool((finite | (given == own)).all())
