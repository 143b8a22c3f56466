"""Running models and loaders without leaving a trace in them, or in the random state."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn.functional.gradients import keeping_modes


@contextmanager
def own_randomness(seed: int, loaders: Iterable[object] = ()) -> Iterator[None]:
    """Seed the global generators, and afterwards restore them and the loaders' own."""
    with isolated(*loaders):
        seed_globals(seed)
        yield


@contextmanager
def in_eval_mode(models: Iterable[nn.Module]) -> Iterator[None]:
    """Switch to evaluation, and afterwards restore every submodule's mode and buffers."""
    together = nn.ModuleList(models)
    # Observers and counters change their buffers even in evaluation mode.
    buffers = [
        (module, name, buffer)
        for module in together.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    with keeping_modes(together):
        try:
            for module, name, buffer in buffers:
                setattr(module, name, buffer.clone())
            for model in together:
                model.eval()
            yield
        finally:
            for module, name, buffer in buffers:
                setattr(module, name, buffer)


@contextmanager
def on_copied_weights(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Point the trainable parameters at copies for a while, and yield them.

    ``deepcopy`` would fail on locks, and send gradients to the original through closures.
    """
    floats = [weight for weight in model.parameters() if weight.is_floating_point()]
    weights = [weight for weight in floats if weight.requires_grad] or floats
    saved = [(weight.data, weight.grad, weight.requires_grad) for weight in weights]
    try:
        for weight in weights:
            weight.data, weight.grad, weight.requires_grad = weight.data.clone(), None, True
        yield weights
    finally:
        for weight, before in zip(weights, saved, strict=True):
            weight.data, weight.grad, weight.requires_grad = before
