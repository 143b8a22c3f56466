"""For each kind of model: how rows become batches, and batches a loss and scores."""

from __future__ import annotations

from torch import nn

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.models import (
    Processor,
    transformer_in,
)
from lightning_unlearn.integrations.huggingface.tasks.base import HFTask
from lightning_unlearn.integrations.huggingface.tasks.classifier import ClassifierTask
from lightning_unlearn.integrations.huggingface.tasks.speech import SpeechTask
from lightning_unlearn.integrations.huggingface.tasks.text import CausalLMTask, Seq2SeqTask

__all__ = ["CausalLMTask", "ClassifierTask", "HFTask", "Seq2SeqTask", "SpeechTask", "task_for"]


def task_for(module: nn.Module, processor: Processor | None = None) -> HFTask:
    """The task that fits the Hugging Face model in ``module``."""
    model = transformer_in(module)
    names = [kind.__name__ for kind in type(model).__mro__]
    if any(n.endswith(("ForSequenceClassification", "ForImageClassification")) for n in names):
        return ClassifierTask(processor)
    if not model.can_generate():
        raise UnlearnError(
            f"{names[0]} is no language model, speech recogniser or classifier, so no built-in "
            "task fits it. Load it with such a head, as by AutoModelForCausalLM, or pass task=."
        )
    if model.main_input_name == "input_features":
        return SpeechTask(processor)
    return (Seq2SeqTask if model.config.is_encoder_decoder else CausalLMTask)(processor)
