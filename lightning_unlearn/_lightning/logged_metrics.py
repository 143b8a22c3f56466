"""The figures that a module's own step logs, taken outside Lightning's loop."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from numbers import Real
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from lightning_unlearn._lightning.stand_ins import outside_the_loop
from lightning_unlearn._lightning.tasks import run_step
from lightning_unlearn._runtime.file_guard import FileGuard
from lightning_unlearn._runtime.internals import MODULE_BOOKKEEPING
from lightning_unlearn._runtime.patches import do_nothing, patched
from lightning_unlearn.functional.batches import Batch, count_rows


def has_usable_validation(model: nn.Module) -> bool:
    """A validation step may gather from other ranks, which do not run it here."""
    step = getattr(model, "validation_step", None)
    is_own = step is not None and not getattr(step, "__module__", "").endswith(".core.module")
    return is_own and not (torch.distributed.is_available() and torch.distributed.is_initialized())


@torch.no_grad()
def logged_metrics(model: nn.Module, step: str, batches: Iterable[Batch]) -> dict[str, float]:
    """The mean of each number that the step logs, and the value of each TorchMetric it updates.

    The module's attributes and the user's files stay as they were. The hooks at an epoch's end,
    which is where modules save and report things, do not run.
    """
    values: dict[str, list[float]] = defaultdict(list)
    weights: dict[str, list[int]] = defaultdict(list)
    rows = 0

    def log(name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if _is_number(value):
            values[name].append(float(value))
            weights[name].append(rows)

    with (
        FileGuard(do_nothing).active(),
        warnings.catch_warnings(action="ignore"),
        _on_copied_attributes(model),
        _with_fresh_metrics(model) as metrics,
        outside_the_loop(model, log=log),
    ):
        for index, batch in enumerate(batches):
            rows = count_rows(batch)
            run_step(model, step, batch, index)
        computed = {
            name: metric.compute()
            for name, metric in metrics.items()
            if any(part.update_called for part in _metrics_in(metric))
        }
    means = {name: fmean(values[name], weights[name]) for name in values}
    return means | {name: float(value) for name, value in _flat(computed) if _is_number(value)}


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (isinstance(value, Tensor) and value.numel() == 1)


def _flat(computed: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in computed.items():
        parts = value if isinstance(value, Mapping) else {"": value}
        yield from ((f"{name} {key}".strip(), part) for key, part in parts.items())


@contextmanager
def _on_copied_attributes(model: nn.Module) -> Iterator[None]:
    """A step may keep running sums in plain attributes."""
    own = vars(model)
    before = dict(own)
    for name in before.keys() - MODULE_BOOKKEEPING:
        if isinstance(own[name], Tensor):
            own[name] = own[name].clone()
        elif type(own[name]) in (dict, defaultdict, set):
            own[name] = copy.copy(own[name])
            for key, item in own[name].items() if isinstance(own[name], dict) else ():
                own[name][key] = list(item) if type(item) is list else item
    try:
        yield
    finally:
        own.clear()
        own.update(before)


@contextmanager
def _with_fresh_metrics(model: nn.Module) -> Iterator[dict[str, Metric | MetricCollection]]:
    """Swap each TorchMetric for an empty copy that never waits for other ranks.

    A collection stays whole, because only it knows which of its members share their state.
    """
    fresh: dict[str, Metric | MetricCollection] = {}
    with ExitStack() as stack:
        holders = [("", model)]
        for path, holder in holders:
            for name, child in list(holder.named_children()):
                if isinstance(child, Metric | MetricCollection):
                    stack.callback(setattr, holder, name, child)
                    fresh[path + name] = child.clone()
                    fresh[path + name].reset()
                    setattr(holder, name, fresh[path + name])
                else:
                    holders.append((f"{path}{name}.", child))
        for metric in _metrics_in(model):
            stack.enter_context(patched(metric, distributed_available_fn=lambda: False))
        yield fresh


def _metrics_in(module: nn.Module) -> list[Metric]:
    return [part for part in module.modules() if isinstance(part, Metric)]
