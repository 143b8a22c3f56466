"""Making the user's module answer with the ensemble.

Its own layers keep the starting weights, as the template for retraining, so any use of them raises.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from lightning_unlearn._runtime.internals import remove_hooks, submodule
from lightning_unlearn.errors import UnlearnError

_SLOT = "shard_ensemble"
BYPASSED = (
    "After SISA the trained weights are in the ensemble, and the module's own are untrained. Call "
    "self(x) or model(x), and move what the step does with its layers into forward."
)


def bound_ensemble(module: Any) -> nn.Module | None:
    return submodule(module, _SLOT)


def bind(module: nn.Module, ensemble: nn.Module) -> None:
    unbind(module)
    for part in module.modules():
        if part is not module and any(p.requires_grad for p in part.parameters()):
            part.register_forward_pre_hook(_refuse_own_layer)
    # As a submodule it follows ``to`` and ``eval``.
    module.add_module(_SLOT, ensemble)
    # A function, since Lightning reads its code to see whether predict_step is needed.
    vars(module)["forward"] = ensemble.__call__
    module.register_state_dict_post_hook(_ensemble_state_only)


def unbind(module: nn.Module) -> None:
    if bound_ensemble(module) is None:
        return
    delattr(module, _SLOT)
    del vars(module)["forward"]
    remove_hooks(module, (_refuse_own_layer, _ensemble_state_only))


@contextmanager
def as_template(module: Any) -> Iterator[nn.Module | None]:
    """Unbind for a while. The old ensemble, which it gives, returns unless a new one was bound."""
    ensemble = bound_ensemble(module)
    unbind(module)
    try:
        yield ensemble
    finally:
        if ensemble is not None and bound_ensemble(module) is None:
            bind(module, ensemble)


def _refuse_own_layer(layer: nn.Module, inputs: Any) -> None:
    raise UnlearnError(f"A {type(layer).__name__} of the module was called directly. {BYPASSED}")


def _ensemble_state_only(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    """Saving the module saves the ensemble, which a single module then refuses to load."""
    inner = f"{prefix}{_SLOT}."
    for name in [name for name in state if name.startswith(prefix)]:
        value = state.pop(name)
        if name.startswith(inner):
            state[prefix + name.removeprefix(inner)] = value
