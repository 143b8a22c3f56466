"""Finding out before any training whether the members' outputs can be combined."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.indexed_loader import SeededBatch, capturing
from lightning_unlearn._data.loaders import offered_indices, with_batches
from lightning_unlearn._learners.binding.member_values import average
from lightning_unlearn._learners.binding.outputs import Combine, combine_outputs
from lightning_unlearn._lightning.module_copies import built_by, copy_of
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.stand_ins import outside_the_loop
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn._weights.module_state import describe_modes, set_modes
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.sisa.aggregates import Aggregate, aggregated, no_classes
from lightning_unlearn.sisa.distillation import nothing_to_imitate, outputs_of
from lightning_unlearn.sisa.plan import Sharding

_ROWS = 2
_BASES: tuple[Any, ...] = classes("LightningModule")


def check_outputs(
    template: Any,
    factory: Callable[[], Any] | None,
    sharding: Sharding,
    fit_data: FitData,
    findings: Findings,
) -> None:
    """Run two copies with different weights on two rows. Only distilling needs a step to run.

    What ``forward`` takes is a guess, so an error of the module's own decides nothing.
    """
    with ExitStack() as stack, torch.no_grad(), findings.collecting():
        stack.enter_context(isolated(fit_data.train[0].dataset))
        # What a factory builds may share a frozen part with the template.
        stack.callback(set_modes, template, describe_modes(template))
        seed_globals(0)
        copies = [_shaken(template, factory) for _ in range(min(sharding.shards, 2))]
        has_forward = not any(type(template).forward is k.forward for k in _BASES)
        paths = [""] if has_forward else list(_trained_children(template))
        combine = partial(_combined, sharding.aggregate) if has_forward else average
        try:
            batch = template.transfer_batch_to_device(_first_rows(fit_data), template.device, 0)
        except Exception:
            return
        for path in paths:
            for call in _guesses(batch):
                if _combines(copies, path, call, combine):
                    break
        if sharding.single and sharding.single.way == "distil":
            _require_outputs_to_imitate(copies[0], batch)


def _require_outputs_to_imitate(module: Any, batch: Any) -> None:
    try:
        outputs_of(module, batch)
    except NotImplementedError as error:
        raise nothing_to_imitate() from error
    except Exception:
        return


def _combines(copies: list[Any], path: str, call: Callable[[Any], Any], combine: Combine) -> bool:
    """False if the part does not take that input."""
    outputs = []
    for module in copies:
        try:
            with outside_the_loop(module):
                outputs.append(call(module.get_submodule(path)))
        except Exception:
            return False
    combine_outputs(outputs, combine)
    return True


def _combined(aggregate: Aggregate, tensors: Any) -> Tensor:
    first: Tensor = tensors[0]
    if callable(aggregate):
        # It may be written for the real number of members.
        return first
    if aggregate != "mean" and first.is_floating_point() and first.shape == (_ROWS,):
        raise no_classes(first.shape, aggregate)
    return aggregated(torch.stack(tensors), aggregate)


def _shaken(template: Any, factory: Callable[[], Any] | None) -> Any:
    frozen = {name for name, p in template.named_parameters() if not p.requires_grad}
    module = built_by(factory, template) if factory else copy_of(template, sharing=frozen)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn_like(parameter), alpha=float(parameter.abs().mean()))
    return module.to(template.device).eval()


def _trained_children(module: nn.Module) -> Iterator[str]:
    for name, child in module.named_children():
        if any(parameter.requires_grad for parameter in child.parameters()):
            yield name


def _guesses(batch: Any) -> Iterator[Callable[[Any], Any]]:
    """The usual ways to call a module with a batch."""
    if isinstance(batch, Mapping):
        yield lambda part: part(**batch)
        yield from (partial(_call, value) for value in batch.values())
    elif isinstance(batch, list | tuple):
        yield lambda part: part(batch[0])
        yield lambda part: part(**batch[0])
        yield lambda part: part(*batch[:-1])
    yield partial(_call, batch)


def _call(value: Any, part: Any) -> Any:
    return part(value)


def _first_rows(fit_data: FitData) -> Any:
    [loader] = fit_data.train
    offered = offered_indices(loader)
    kept = offered[fit_data.kept(loader, fit_data.store.erasures.all())[offered]]
    rows = SeededBatch(np.resize(kept, _ROWS).tolist())
    rows.seed = 0
    # A dataset that opens its file on first use expects that to happen in each worker.
    options = {"num_workers": 0, "prefetch_factor": None, "persistent_workers": False}
    own = with_batches(loader, [rows], dataset=copy.copy(loader.dataset), generator=None, **options)
    return next(iter(capturing(own, do_nothing)))
