"""Running a model, or an ensemble of them, for its logits or for one layer's activations."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.batches import Batch
from lightning_unlearn.integrations.huggingface.models import (
    ensemble_in,
    inputs_for,
    members_of,
    model_in,
    transformer_in,
    without_peft,
)
from lightning_unlearn.sisa.ensemble import ShardEnsemble

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def logits_of(module: nn.Module, batch: Batch) -> Tensor:
    ensemble = ensemble_in(module)
    if getattr(members_of(module)[0], "returns_logits", False):
        logits: Tensor = module(**batch)
    elif ensemble is None:
        model = model_in(module)
        return model(**inputs_for(model, batch)).logits
    else:
        logits = ShardEnsemble(map(_Logits, ensemble.members), ensemble.aggregate)(batch)
    # Votes are shares already; a class without any still needs a finite loss.
    return logits.clamp(min=1e-9).log() if ensemble and ensemble.aggregate == "vote" else logits


def logits_at(module: nn.Module, batch: Batch, positions: Tensor) -> Tensor:
    """The logits where the mask ``positions`` is true, one after another.

    The output layer is a large part of a small model, so it skips prompts and padding.
    """
    with _head_only_at(module, positions) as narrowed:
        logits = logits_of(module, batch)
    return logits[0] if narrowed else _at(logits, positions)


def activations(module: nn.Module, batch: Batch, layer: int | None) -> Tensor:
    """The output of one of the decoder's layers, by default the middle one. The rest never run."""
    model = model_in(module)
    layers = _decoder_layers(without_peft(model))
    if layer is not None and not 0 <= layer < len(layers):
        raise UnlearnError(
            f"layer={layer} does not exist: the decoder has {len(layers)} layers. Pass a number "
            f"from 0 to {len(layers) - 1}."
        )
    outputs: list[Tensor] = []

    def stop(_: nn.Module, inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        outputs.append(output[0] if isinstance(output, tuple) else output)
        raise _Reached

    chosen = layers[(len(layers) - 1) // 2 if layer is None else layer]
    with chosen.register_forward_hook(stop), suppress(_Reached):
        model(**inputs_for(model, batch))
    return outputs[0]


class _Reached(Exception):
    pass


class _Logits(nn.Module):
    """A member whose own ``forward`` may take and return anything."""

    def __init__(self, member: nn.Module) -> None:
        super().__init__()
        self.member = member

    def forward(self, batch: Batch) -> Tensor:
        return logits_of(self.member, batch)


def _at(values: Tensor, positions: Tensor) -> Tensor:
    # Prompt tuning puts virtual tokens in front.
    return values[:, values.shape[1] - positions.shape[1] :][positions]


@contextmanager
def _head_only_at(module: nn.Module, positions: Tensor) -> Iterator[list[bool]]:
    """Yields a list that is not empty if the output layers were narrowed."""
    models = [transformer_in(member) for member in members_of(module)]
    heads = [model.get_output_embeddings() for model in models]
    narrowed: list[bool] = []

    def narrow(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        narrowed.append(True)
        return (_at(inputs[0], positions)[None], *inputs[1:])

    def can_narrow(head: nn.Module | None) -> bool:
        # Per-sample gradients need a row a sample in every layer that is trained.
        return head is not None and not (
            torch.is_grad_enabled() and any(p.requires_grad for p in head.parameters())
        )

    with ExitStack() as hooks:
        for head in heads if all(map(can_narrow, heads)) else ():
            hooks.enter_context(head.register_forward_pre_hook(narrow))
        yield narrowed


def _decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    stacks = [m for m in model.get_decoder().modules() if isinstance(m, nn.ModuleList)]
    if not stacks:
        raise UnlearnError(
            f"{type(model).__name__} has no list of decoder layers to take activations from. Use "
            "a method that needs only the loss, such as 'npo'."
        )
    return max(stacks, key=lambda stack: sum(p.numel() for p in stack.parameters()))
