"""Making a round's copies one at a time, and checking what each computes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.functional.gradients import evaluating, widened
from lightning_unlearn.mpu.architectures import empty_model, settings_of
from lightning_unlearn.mpu.messages import Outbox
from lightning_unlearn.mpu.noise import ZeroSumNoise
from lightning_unlearn.mpu.reparameterisation import Reparameterisation
from lightning_unlearn.mpu.secret import Secret
from lightning_unlearn.store.files import explain_write_errors

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_PROBE_TOKENS = 24
_TOLERANCE = 1e-3
_TOLERANCE_IN_16_BITS = 0.3


def working_dtype(model: "PreTrainedModel") -> torch.dtype:
    """At least 32 bits: in 16, small noise and small updates round away."""
    wide = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    return torch.float64 if wide else torch.float32


@torch.no_grad()
def probe(model: "PreTrainedModel") -> Tensor:
    """The logits for a fixed sequence of tokens, which is nobody's data."""
    embeddings = cast("Tensor", model.get_input_embeddings().weight)
    length = min(_PROBE_TOKENS, model.config.max_position_embeddings)
    tokens = torch.randint(len(embeddings), (1, length), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(embeddings.device)
    with evaluating(model):
        output = model(
            tokens, attention_mask=torch.ones_like(tokens), use_cache=False, return_dict=True
        )
    return widened(output.logits.cpu())


def difference(logits: Tensor, reference: Tensor) -> float:
    """As a share of the reference's length. NaN if either is not finite."""
    return float((logits - reference).norm() / reference.norm().clamp(min=1e-30))


def write_copies(
    model: "PreTrainedModel",
    outbox: Outbox,
    secret: Secret,
    copies: int,
    scales: Mapping[str, float],
    tokenizer: "PreTrainedTokenizerBase | None",
) -> None:
    """Holds one copy and one running sum of noise, however many copies there are."""
    copy = _rebuilt(model)
    weights = dict(copy.named_parameters())
    noise = ZeroSumNoise(secret, copies, scales)
    for number in range(copies):
        if number:
            _take_weights(copy, model)
        noise.add_to(weights, number)
        expected = probe(copy)
        Reparameterisation(copy, secret, number).apply(weights)
        if not (error := difference(probe(copy), expected)) <= _TOLERANCE:
            raise UnlearnError(
                f"Reparameterising this {type(model).__name__} changed its logits by {error:.2g} "
                "of their size, so nothing was published. If that is not finite, lower noise=; "
                "else MPU does not know this configuration's symmetries: use trainer.unlearn."
            )
        with explain_write_errors(outbox.folder):
            copy.config.save_pretrained(outbox.next_folder)
            model.generation_config.to_json_file(outbox.next_folder / "generation_config.json")
            if tokenizer is not None:
                tokenizer.save_pretrained(outbox.next_folder)
        outbox.add(weights)


def _rebuilt(model: "PreTrainedModel") -> "PreTrainedModel":
    """The model as a client will have it: built from its configuration and weights alone."""
    expected = probe(model)
    if not (expected.isfinite().all() and all(p.isfinite().all() for p in model.parameters())):
        raise UnlearnError("The model's weights or outputs are not finite. Load sound weights.")
    copy = empty_model(settings_of(model), working_dtype(model))
    own, stock = ({(n, p.shape) for n, p in m.named_parameters()} for m in (model, copy))
    if unlike := sorted({name for name, _ in own ^ stock}):
        raise UnlearnError(
            f"This {type(model).__name__} differs from its configuration in {some(unlike)}, so a "
            "copy would not load. Pass a model that save_pretrained and from_pretrained keep whole."
        )
    _take_weights(copy, model)
    # Casting a model also rounds its RoPE frequencies, which is no fault of the copy.
    for name, buffer in copy.named_buffers():
        if (theirs := model.get_buffer(name)).shape == buffer.shape:
            buffer.copy_(theirs)
    narrow = any(parameter.dtype.itemsize < 4 for parameter in model.parameters())
    error = difference(probe(copy), expected)
    if not error <= (_TOLERANCE_IN_16_BITS if narrow else _TOLERANCE):
        raise UnlearnError(
            f"This {type(model).__name__} computes something else than its weights and "
            f"configuration say: a copy's logits are off by {error:.2g} of their size. Nothing was "
            "published. Remove hooks and patched layers, which a copy cannot carry."
        )
    return copy


@torch.no_grad()
def _take_weights(copy: "PreTrainedModel", model: "PreTrainedModel") -> None:
    for name, parameter in copy.named_parameters():
        parameter.copy_(model.get_parameter(name))
