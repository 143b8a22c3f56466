"""Whisper."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from torch import nn

from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.evaluation.batches import prepared
from lightning_unlearn.evaluation.scores import Performance, SampleScores
from lightning_unlearn.evaluation.side_effects import in_eval_mode
from lightning_unlearn.evaluation.text import word_errors
from lightning_unlearn.integrations.huggingface.batches import (
    IGNORED,
    Batch,
    Row,
    encoded,
    pad_token_of,
)
from lightning_unlearn.integrations.huggingface.models import (
    Processor,
    transformer_in,
)
from lightning_unlearn.integrations.huggingface.tasks.text import text_in
from lightning_unlearn.integrations.huggingface.tasks.tokens import TokenTask

if TYPE_CHECKING:
    from transformers import WhisperProcessor

WORD_ERROR_RATE = Performance("wer", higher_is_better=False)


class SpeechTask(TokenTask):
    """Speech to text with Whisper. ``evaluate`` reports the word error rate of its transcripts.

    Args:
        processor: Its tokenizer's language and task open every transcript, and have no loss.
        max_new_tokens: The longest transcript, which bounds a model that has begun to ramble.
        transcribes: False scores by the loss alone, which is much quicker.
    """

    def __init__(
        self,
        processor: Processor | None = None,
        *,
        max_new_tokens: int = 128,
        transcribes: bool = True,
    ) -> None:
        super().__init__(processor)
        self.max_new_tokens, self.transcribes = max_new_tokens, transcribes

    @property
    def quick(self) -> SpeechTask:
        """What a method's own checks use."""
        return SpeechTask(self.processor, transcribes=False)

    def encode(self, rows: Iterable[Row], *, audio: str = "audio", text: str = "text") -> Any:
        """Add each clip's features, and its transcript as labels.

        Args:
            rows: A list of dicts, or one split of a data set.
            audio: The column of clips: paths of WAV files, or dicts with an ``array`` and a
                ``sampling_rate``. It is left out of the result.
            text: The column of transcripts.

        Returns:
            The rows, with their ids and other columns. A ``datasets`` object stays one.

        Raises:
            UnlearnError: If a column is missing, a clip cannot be read, or a text is blank.
        """
        extractor = self._require_processor().feature_extractor
        rate = extractor.sampling_rate

        def encode_row(row: Row) -> Row:
            samples = _samples(row[audio], rate)
            if len(samples) > extractor.n_samples:
                warn(
                    f"Some clips outlast the model's {extractor.chunk_length} s, and it hears only "
                    "their start. Split them, with their transcripts."
                )
            features = extractor(samples, sampling_rate=rate)["input_features"][0]
            return {"input_features": features, **self._transcript(text_in(row, text))}

        return encoded(rows, encode_row, [audio, text], bulky=[audio])

    def score(self, model: nn.Module, batch: Batch) -> SampleScores:
        scores = super().score(model, batch)
        if not self.transcribes or self.processor is None:
            return scores
        spoken = [row[row != IGNORED] for row in batch["labels"]]
        said = self.tokenizer.batch_decode(spoken, skip_special_tokens=True)
        errors, words = map(torch.tensor, word_errors(self._heard(model, batch), said))
        words = words.clamp(min=1)
        return SampleScores(
            scores.loss, errors / words, WORD_ERROR_RATE, weight=words, attacks=scores.attacks
        )

    def transcribe(self, model: nn.Module, loader: Iterable[Batch]) -> list[str]:
        """Transcribe every clip in a loader.

        Args:
            model: Whisper, a module around it, or an ensemble of those.
            loader: Batches from ``loader``.

        Returns:
            The transcript of each clip, in order.

        Raises:
            UnlearnError: If the task has no processor.
        """
        with in_eval_mode([model]):
            return [text for batch in loader for text in self._heard(model, prepared(model, batch))]

    def with_answers(self, batch: Batch, answers: Sequence[str]) -> dict[str, Any]:
        rows = [self._transcript(answer) for answer in answers]
        fills = {"decoder_input_ids": pad_token_of(self.tokenizer), "labels": IGNORED}
        return dict(batch) | {
            name: self._tensor_of([row[name] for row in rows], fill, batch["labels"])
            for name, fill in fills.items()
        }

    @torch.no_grad()
    def _heard(self, model: nn.Module, batch: Batch) -> list[str]:
        inner = transformer_in(model)
        # Whisper adds its opening tokens to max_length, and warns in each batch of max_new_tokens.
        options = {"max_length": self.max_new_tokens, "max_new_tokens": None}
        if getattr(inner.generation_config, "is_multilingual", False):
            options |= {"language": self.tokenizer.language, "task": self.tokenizer.task}
        features = batch["input_features"].to(inner.dtype)
        tokens = self.generate(model, input_features=features, **options)
        return [t.strip() for t in self.tokenizer.batch_decode(tokens, skip_special_tokens=True)]

    def _transcript(self, text: str) -> dict[str, list[int]]:
        # Whisper's transcripts start with a space.
        tokens = self.tokenizer(f" {text.strip()}")["input_ids"]
        fit_start = len(self.tokenizer.prefix_tokens)
        labels = [IGNORED] * (fit_start - 1) + tokens[fit_start:]
        return {"decoder_input_ids": tokens[:-1], "labels": labels}


def shorten_whisper(model: nn.Module, processor: WhisperProcessor, seconds: int) -> None:
    """Make Whisper take clips shorter than 30 seconds, which is that much quicker.

    The shorter model needs some fine-tuning. It is saved and loaded like any other.

    Args:
        model: Whisper, or a module around it. It is changed in place.
        processor: Its processor, which is changed in place too.
        seconds: The new length of a clip.

    Raises:
        UnlearnError: If ``seconds`` is no whole number from 1 to the present length.
    """
    whisper, extractor = transformer_in(model), processor.feature_extractor
    if not (isinstance(seconds, int) and 1 <= seconds <= extractor.chunk_length):
        raise UnlearnError(
            f"seconds={seconds!r} cannot be used. Pass a whole number from 1 to "
            f"{extractor.chunk_length}."
        )
    extractor.chunk_length, extractor.n_samples = seconds, seconds * extractor.sampling_rate
    extractor.nb_max_frames = extractor.n_samples // extractor.hop_length
    encoder, positions = whisper.get_encoder(), extractor.nb_max_frames // 2
    kept = encoder.embed_positions.weight[:positions].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(kept, freeze=True)
    whisper.config.max_source_positions = encoder.max_source_positions = positions


def _samples(audio: Any, rate: int) -> np.ndarray:
    """One channel from -1 to 1, at ``rate``."""
    try:
        if isinstance(audio, str | os.PathLike):
            own_rate, samples = wavfile.read(audio)
        else:
            own_rate, samples = audio["sampling_rate"], np.asarray(audio["array"])
    except (OSError, ValueError, LookupError, TypeError, EOFError) as error:
        raise UnlearnError(
            f"Its audio cannot be read ({error}). Give the path of a WAV file, or a dict with "
            "'array' and 'sampling_rate'."
        ) from error
    if not samples.size:
        raise UnlearnError("Its audio is empty. Drop the row.")
    if samples.dtype.kind in "iu":
        span = np.iinfo(samples.dtype)
        half = (span.max - span.min + 1) / 2
        samples = (samples - (span.min + half)) / half
    if samples.ndim == 2:
        samples = samples.mean(int(np.argmin(samples.shape)))
    return np.asarray(resample_poly(samples, rate, own_rate), np.float32)
