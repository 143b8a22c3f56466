"""The models whose symmetries are known, and empty ones to fill with a copy's weights."""

from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError, require, some
from lightning_unlearn.integrations.huggingface.internals import no_init_weights

if TYPE_CHECKING:
    from transformers import PreTrainedModel


@dataclass(frozen=True)
class Architecture:
    """``query_key`` says what may be done to a head's queries and keys without changing a score.

    Attributes:
        readers: The layers whose input is the residual stream, which all copies have in common.
    """

    model_class: str
    query_key: Literal["any rotation", "pair rotations", "pair signs"]
    readers: tuple[str, ...] = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj")


ARCHITECTURES = {
    "llama": Architecture("LlamaForCausalLM", "pair rotations"),
    "mistral": Architecture("MistralForCausalLM", "pair rotations"),
    "qwen2": Architecture("Qwen2ForCausalLM", "pair rotations"),
    # The gains of its QK-norm differ within a RoPE pair, so only a half turn commutes with them.
    "qwen3": Architecture("Qwen3ForCausalLM", "pair signs"),
    "gpt2": Architecture("GPT2LMHeadModel", "any rotation", ("c_attn", "c_fc")),
}
_NOT_SETTINGS = ("auto_map", "quantization_config", "transformers_weights", "attn_implementation")


def transformers() -> ModuleType:
    return require("transformers", extra="hf", purpose="MPU")


def language_model_in(module: object, argument: str = "model") -> "PreTrainedModel":
    """``module``, or the Hugging Face model that it wraps, if MPU knows its symmetries."""
    library = transformers()
    parts = module.modules() if isinstance(module, nn.Module) else ()
    model: Any = next((part for part in parts if isinstance(part, library.PreTrainedModel)), module)
    known = [architecture.model_class for architecture in ARCHITECTURES.values()]
    name = type(model).__name__
    # By identity, since a subclass or a namesake may compute something else.
    if name not in known or type(model) is not getattr(library, name):
        raise UnlearnError(
            f"{argument}= is a {name}, for which MPU has no reparameterisation. It has them for "
            f"transformers' own {some(known)}. For other models, use trainer.unlearn."
        )
    if any(hasattr(part, "get_base_layer") for part in model.modules()):
        raise UnlearnError(
            f"{argument}= has PEFT adapters, which a copy cannot carry. Merge them first with "
            "merge_and_unload()."
        )
    unusable = [n for n, p in model.named_parameters() if p.is_meta or not p.is_floating_point()]
    if unusable or getattr(model.config, "quantization_config", None):
        raise UnlearnError(
            f"{argument}= is quantised or offloaded, so an update cannot be added to its weights. "
            "Load it in floating point, without quantization_config and offloading."
        )
    return model


def settings_of(model: "PreTrainedModel") -> dict[str, Any]:
    """The model's configuration, with the head tied only if its weights really are."""
    tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    settings: dict[str, Any] = model.config.to_dict()
    return settings | {"tie_word_embeddings": tied, "architectures": [type(model).__name__]}


def empty_model(
    settings: dict[str, Any], dtype: torch.dtype, attention: str = "eager"
) -> "PreTrainedModel":
    """A model without values. Settings that could name code, a kernel or a file are left out."""
    library, kind = transformers(), settings.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise UnlearnError(
            f"MPU does not know the model type {kind!r}. It knows {some(ARCHITECTURES)}."
        )
    model_class = getattr(library, ARCHITECTURES[kind].model_class)
    plain = {k: v for k, v in settings.items() if k not in _NOT_SETTINGS and not k.startswith("_")}
    config = model_class.config_class.from_dict(plain)
    with isolated(), no_init_weights():
        model = library.AutoModelForCausalLM.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    model.tie_weights()
    return model.eval()
