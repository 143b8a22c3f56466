"""Hugging Face: language models, classifiers, Whisper, ``datasets`` and ``transformers.Trainer``.

Needs the ``hf`` extra.
"""

from typing import TYPE_CHECKING, Any

from lightning_unlearn.integrations.huggingface.arrow_files import CleanCopy, save_without_erased
from lightning_unlearn.integrations.huggingface.exports import save_pretrained
from lightning_unlearn.integrations.huggingface.knowledge import (
    memorization,
    multiple_choice_accuracy,
)
from lightning_unlearn.integrations.huggingface.module import HFModule
from lightning_unlearn.integrations.huggingface.row_files import read_rows
from lightning_unlearn.integrations.huggingface.sisa.adapters import load_ensemble
from lightning_unlearn.integrations.huggingface.tasks import (
    CausalLMTask,
    ClassifierTask,
    Seq2SeqTask,
    SpeechTask,
)
from lightning_unlearn.integrations.huggingface.tasks.speech import shorten_whisper
from lightning_unlearn.integrations.huggingface.tofu import TOFUData, TOFUResult, evaluate_tofu

if TYPE_CHECKING:
    from lightning_unlearn.integrations.huggingface.sisa.callback import HFSISACallback
    from lightning_unlearn.integrations.huggingface.trainer.callback import HFLineageCallback

__all__ = [
    "CausalLMTask",
    "ClassifierTask",
    "CleanCopy",
    "HFLineageCallback",
    "HFModule",
    "HFSISACallback",
    "Seq2SeqTask",
    "SpeechTask",
    "TOFUData",
    "TOFUResult",
    "evaluate_tofu",
    "load_ensemble",
    "memorization",
    "multiple_choice_accuracy",
    "read_rows",
    "save_pretrained",
    "save_without_erased",
    "shorten_whisper",
]


def __getattr__(name: str) -> Any:
    # Their base class is transformers', and nothing else here needs the extra before it is used.
    if name == "HFLineageCallback":
        from lightning_unlearn.integrations.huggingface.trainer.callback import HFLineageCallback

        return HFLineageCallback
    if name == "HFSISACallback":
        from lightning_unlearn.integrations.huggingface.sisa.callback import HFSISACallback

        return HFSISACallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
