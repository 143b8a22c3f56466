"""Recording how a module starts, and noticing when a newly built one starts otherwise.

Class weights or a normalisation computed from the data carry every sample into every run, and no
retraining from the same start removes them.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_unlearn._runtime.internals import is_metric, unsaved_buffers
from lightning_unlearn._weights.hashes import State, digest_of
from lightning_unlearn._weights.lora import describe_adapters
from lightning_unlearn._weights.split.internals import own_attributes, unwrapped_name
from lightning_unlearn._weights.split.modules import is_split, split_state
from lightning_unlearn._weights.split.tensors import is_dtensor
from lightning_unlearn.errors import some
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Store
from lightning_unlearn.store.ids import hex_tokens

_MEND = (
    "If they were computed from the data, they carry the erased samples into all of the model: "
    "build the module and the data without them, under the fit's seed, or use a recipe, or pass "
    "method=Retrain(start='given')."
)


def describe_module(store: Store, module: nn.Module) -> dict[str, Any]:
    return (
        describe_modes(module)
        | {"constants": _fingerprints(store, module)}
        | describe_adapters(module)
    )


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


def changed_constants(store: Store, module: nn.Module, recorded: Mapping[str, Any]) -> list[str]:
    now = _fingerprints(store, module)
    return [name for name, mark in recorded["constants"].items() if now.get(name, mark) != mark]


def check_starting_state(
    store: Store, module: nn.Module, recorded: Mapping[str, Any], fixed: State, findings: Findings
) -> None:
    """Compare a newly built module with the record. ``fixed`` is what training never changed."""
    changed = changed_constants(store, module, recorded)
    buffers = {unwrapped_name(n): b for n, b in module.named_buffers(remove_duplicate=False)}
    values = split_state(module) if is_split(module) else buffers
    changed += [
        name
        for name in buffers
        if name in fixed and digest_of(values[name].to(fixed[name].dtype)) != digest_of(fixed[name])
    ]
    if changed:
        findings.refuse(
            f"The module's starting state differs from the recorded run's in {some(changed)}. "
            f"{_MEND} If they are settings, use the recorded ones.",
            check="starting_state",
        )


def _constants(module: nn.Module) -> dict[str, Any]:
    """Numbers that shape training but lie outside the ``state_dict``."""
    found: dict[str, Any] = {}
    for prefix, part in module.named_modules():
        if is_metric(part):
            # A TorchMetrics metric, whose state is only reported.
            continue
        values = {name: v for name, v in own_attributes(part).items() if not name.startswith("_")}
        values |= unsaved_buffers(part)
        values |= {f"hparams.{name}": value for name, value in getattr(part, "hparams", {}).items()}
        found |= {f"{prefix}.{k}".lstrip("."): v for k, v in values.items() if _is_numeric(v)}
    return found


def _fingerprints(store: Store, module: nn.Module) -> dict[str, str]:
    return keyed(store, constant_digests(module))


def constant_digests(module: nn.Module) -> dict[str, str]:
    return {name: digest_of(value) for name, value in _constants(module).items()}


def keyed(store: Store, digests: Mapping[str, str]) -> dict[str, str]:
    """Short marks for the journal, from which nobody without the key can guess the values."""
    marks = hex_tokens(store.registry.tokens("content", digests.values()))
    return {name: mark[:12] for name, mark in zip(digests, marks, strict=True)}


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numeric, value))
    is_number = isinstance(value, int | float | Tensor | np.ndarray | np.number)
    return is_number and not (isinstance(value, bool) or is_dtensor(value))
