"""Turning a pretrained model into an encoder that gives one vector a row."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError, some


class PooledLayers(nn.Module):
    """Averages the outputs of several layers over tokens or pixels, and joins them.

    It takes a model from transformers, sentence-transformers, timm or torchvision. Tokens that the
    inputs' ``attention_mask`` hides are left out of the average.

    Args:
        model: The pretrained model.
        layers: For a model from transformers, or the one inside a ``SentenceTransformer``, places
            in its ``hidden_states``. For any model, the names of submodules.
        normalize: Scale each layer's vector to a root mean square of 1, so that all count alike.

    Raises:
        UnlearnError: If the model is no module, or lacks one of the layers.
    """

    def __init__(
        self, model: nn.Module, layers: Sequence[int | str] = (-1,), *, normalize: bool = True
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise UnlearnError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
        self.layers = (layers,) if isinstance(layers, int | str) else tuple(layers)
        self.normalize = normalize
        names = [name for name, _ in model.named_modules() if name]
        if any(isinstance(layer, int) for layer in self.layers):
            inner = [part for part in model.modules() if _is_from_transformers(part)]
            if not inner or not all(isinstance(layer, int) for layer in self.layers):
                raise UnlearnError(
                    f"layers={layers!r} has numbers, which serve only for transformers, and only "
                    f"without names. Name submodules, such as {some(_outermost(names), 12)}."
                )
            model = inner[0]
        elif not self.layers or set(self.layers) - set(names):
            raise UnlearnError(
                f"layers={layers!r} does not name submodules of this {type(model).__name__}. It "
                f"has {some(_outermost(names), 12)}."
            )
        self.model = model

    def forward(self, inputs: Any) -> Tensor:
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        by_place = isinstance(self.layers[0], int)
        outputs = self._hidden_states(inputs) if by_place else self._named_outputs(inputs)
        vectors = [_average(output, mask) for output in outputs]
        if self.normalize:
            vectors = [nn.functional.normalize(v) * v.shape[1] ** 0.5 for v in vectors]
        return torch.cat(vectors, 1)

    def _run(self, inputs: Any, **options: Any) -> Any:
        if isinstance(inputs, Mapping) and _is_from_transformers(self.model):
            tensors = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
            return self.model(**tensors, **options)
        return self.model(inputs, **options)

    def _hidden_states(self, inputs: Any) -> list[Tensor]:
        states = self._run(inputs, output_hidden_states=True).hidden_states
        try:
            return [states[layer] for layer in self.layers]
        except IndexError:
            raise UnlearnError(
                f"layers={self.layers!r} does not fit a model with {len(states)} hidden states. "
                f"Give numbers from 0 to {len(states) - 1}, or from -1 down."
            ) from None

    def _named_outputs(self, inputs: Any) -> list[Tensor]:
        found: dict[int | str, Tensor] = {}
        thread = threading.get_ident()

        def keep(name: int | str, module: nn.Module, arguments: Any, output: Any) -> None:
            # A server may run the model in several threads, and a later layer may work in place.
            if threading.get_ident() == thread:
                found[name] = (output if isinstance(output, Tensor) else output[0]).clone()

        with ExitStack() as hooks:
            for name in self.layers:
                layer = self.model.get_submodule(str(name))
                hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
            self._run(inputs)
        if idle := [name for name in self.layers if name not in found]:
            raise UnlearnError(f"The model never calls {some(idle)}. Name layers that it runs.")
        return [found[name] for name in self.layers]


def _is_from_transformers(module: nn.Module) -> bool:
    """Asking for the class would import that library."""
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _outermost(names: list[str]) -> list[str]:
    return sorted(names, key=lambda name: name.count("."))


def _average(output: Tensor, mask: Tensor | None) -> Tensor:
    """Three dimensions are rows, tokens and features. More are rows, channels and pixels."""
    if output.ndim != 3:
        return output.flatten(2).mean(2) if output.ndim > 3 else output
    if mask is None or mask.shape != output.shape[:2]:
        return output.mean(1)
    weights = mask.unsqueeze(2).to(output.dtype)
    return (output * weights).sum(1) / weights.sum(1).clamp(min=1)
