"""Hugging Face: language models, classifiers, Whisper, ``datasets`` and ``transformers.Trainer``.

Needs the ``hf`` extra.
"""

from lightning_unlearn.integrations.huggingface.measuring import (
    memorization,
    multiple_choice_accuracy,
)
from lightning_unlearn.integrations.huggingface.module import HFModule
from lightning_unlearn.integrations.huggingface.reading import read_rows
from lightning_unlearn.integrations.huggingface.saving import save_pretrained
from lightning_unlearn.integrations.huggingface.tasks import (
    CausalLMTask,
    ClassifierTask,
    Seq2SeqTask,
    SpeechTask,
)
from lightning_unlearn.integrations.huggingface.tasks.speech import shorten_whisper
from lightning_unlearn.integrations.huggingface.tofu import TOFUData, TOFUResult, evaluate_tofu

__all__ = [
    "CausalLMTask",
    "ClassifierTask",
    "HFModule",
    "Seq2SeqTask",
    "SpeechTask",
    "TOFUData",
    "TOFUResult",
    "evaluate_tofu",
    "memorization",
    "multiple_choice_accuracy",
    "read_rows",
    "save_pretrained",
    "shorten_whisper",
]
