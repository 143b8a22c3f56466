"""Recording how a module starts, and noticing when that seems to depend on the data.

Class weights or a normalisation computed from the data carry every sample into every run, and no
retraining from the same start removes them.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn.errors import some
from lightning_unlearn.functional.weights import State, digest_of
from lightning_unlearn.store import Store
from lightning_unlearn.store.ids import hex_tokens
from lightning_unlearn.training.findings import Findings

_STATISTIC = re.compile(
    r"(^|[._])(mean|std|mu|sigma|priors?|(class|label|pos)_(weights?|counts?|freq\w*))$",
    re.IGNORECASE,
)
_MEND = (
    "If they were computed from the data, they carry the erased samples into all of the model: "
    "build the module from the remaining data and pass method=Retrain(start='given')."
)


def describe_module(store: Store, module: nn.Module) -> dict[str, Any]:
    return describe_modes(module) | {"constants": _fingerprints(store, module)}


def describe_modes(module: nn.Module) -> dict[str, Any]:
    return {
        "frozen": [name for name, p in module.named_parameters() if not p.requires_grad],
        "eval": [name for name, part in module.named_modules() if not part.training],
    }


def set_modes(module: nn.Module, recorded: Mapping[str, Any]) -> None:
    frozen, in_eval = set(recorded["frozen"]), set(recorded["eval"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad = name not in frozen and (
            parameter.is_floating_point() or parameter.is_complex()
        )
        parameter.grad = None
    for name, part in module.named_modules():
        part.training = name not in in_eval


def check_starting_state(
    store: Store, module: nn.Module, recorded: Mapping[str, Any], fixed: State, findings: Findings
) -> None:
    """Compare a newly built module with the record. ``fixed`` is what training never changed."""
    now = _fingerprints(store, module)
    changed = [name for name, mark in recorded["constants"].items() if now.get(name, mark) != mark]
    changed += [
        name
        for name, buffer in module.named_buffers(remove_duplicate=False)
        if name in fixed and not torch.equal(buffer.to("cpu", fixed[name].dtype), fixed[name])
    ]
    if changed:
        findings.refuse(
            f"The module's starting state differs from the recorded run's in {some(changed)}. "
            f"{_MEND} If they are settings, use the recorded ones.",
            check="starting_state",
        )


def warn_of_statistics(module: nn.Module, findings: Findings) -> None:
    """While the rows are still there, such values are unchanged; only their names tell."""
    if "starting_state" in findings.waive:
        return
    losses = [
        name for name, part in module.named_modules() if isinstance(part, nn.modules.loss._Loss)
    ]
    values = _constants(module) | dict(module.named_buffers())
    suspects = [
        name
        for name, value in values.items()
        if not name.rpartition(".")[2].startswith("running_")
        and (
            _STATISTIC.search(name)
            or (isinstance(value, Tensor) and name.rpartition(".")[0] in losses)
        )
        and not _is_trivial(value)
    ]
    if suspects:
        findings.warn(
            f"The module's starting state seems to depend on the data: {some(suspects)}. {_MEND}"
        )


def _constants(module: nn.Module) -> dict[str, Any]:
    """Numbers that shape training but lie outside the ``state_dict``."""
    found: dict[str, Any] = {}
    for prefix, part in module.named_modules():
        if hasattr(part, "_defaults"):
            # A TorchMetrics metric, whose state is only reported.
            continue
        values = {name: value for name, value in vars(part).items() if not name.startswith("_")}
        values |= {name: part._buffers.get(name) for name in part._non_persistent_buffers_set}
        values |= {
            f"hparams.{name}": value for name, value in getattr(part, "_hparams", {}).items()
        }
        found |= {f"{prefix}.{k}".lstrip("."): v for k, v in values.items() if _is_numeric(v)}
    return found


def _fingerprints(store: Store, module: nn.Module) -> dict[str, str]:
    constants = _constants(module)
    marks = hex_tokens(store.registry.tokens("content", map(digest_of, constants.values())))
    return {name: mark[:12] for name, mark in zip(constants, marks, strict=True)}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, int | float | Tensor | np.ndarray | np.number) and not isinstance(
        value, bool
    )


def _is_trivial(value: Any) -> bool:
    """One round number, such as 0, 0.5 or 1, is a choice and not a statistic."""
    if isinstance(value, list | tuple):
        return all(map(_is_trivial, value))
    distinct = torch.as_tensor(value).detach().double().unique().tolist()
    return len(distinct) <= 1 and all((4 * number).is_integer() for number in distinct)
