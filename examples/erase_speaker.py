"""Fine-tune Whisper-tiny on spoken digits, then erase one speaker with OrthoGrad.

    python examples/erase_speaker.py RECORDINGS

RECORDINGS is a folder or a tar archive with the WAV files of the Free Spoken Digit Dataset
(github.com/Jakobovski/free-spoken-digit-dataset, CC BY-SA 4.0). By default it is ``fsdd.tar.gz`` in
the folder that ``LIGHTNING_UNLEARN_DATA`` names.
"""

# Needs a downloaded model.

import os
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import lightning as L
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from lightning_unlearn import LineageCallback
from lightning_unlearn.evaluation.text import word_error_rate
from lightning_unlearn.integrations.huggingface import HFModule, SpeechTask, shorten_whisper
from lightning_unlearn.methods import OrthoGrad

BASE = "openai/whisper-tiny"
SPEAKERS = ("george", "jackson")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def clips(recordings: Path, takes: range, speakers: tuple[str, ...]) -> list[dict[str, Any]]:
    paths = {path.stem: path for path in recordings.rglob("*.wav")}
    return [
        {"id": name, "speaker": speaker, "audio": paths[name], "text": word}
        for speaker in speakers
        for digit, word in enumerate(DIGITS)
        for name in (f"{digit}_{speaker}_{take}" for take in takes)
    ]


def erase_speaker(recordings: Path, store: Path) -> None:
    L.seed_everything(0)
    whisper = WhisperForConditionalGeneration.from_pretrained(BASE)
    processor = WhisperProcessor.from_pretrained(BASE, language="en", task="transcribe")
    shorten_whisper(whisper, processor, seconds=1)
    task = SpeechTask(processor, max_new_tokens=3)
    model = HFModule(whisper, task=task, lora=8, lr=1e-3, schedule="linear")

    def show(title: str) -> None:
        for speaker in SPEAKERS:
            unseen = clips(recordings, range(2), (speaker,))
            heard = task.transcribe(model, task.loader(unseen, batch_size=20))
            rate = word_error_rate(heard, [row["text"] for row in unseen])
            print(f"{title}: word error rate {rate:.0%} on new clips of {speaker}")

    callback = LineageCallback(store, ids="id", subjects="speaker")
    trainer = L.Trainer(
        max_epochs=4, callbacks=[callback], devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, task.loader(clips(recordings, range(5, 8), SPEAKERS), shuffle=True))
    show("Before")
    print(trainer.unlearn(subjects="george", method=OrthoGrad(alpha=0.5, goal="suppress")))
    show("After")


default = Path(os.environ.get("LIGHTNING_UNLEARN_DATA", ".")) / "fsdd.tar.gz"
source = Path(sys.argv[1]) if len(sys.argv) > 1 else default
if not source.exists():
    print(f"{source} does not exist.\n\n{__doc__}")
else:
    with tempfile.TemporaryDirectory() as folder:
        if source.is_file():
            with tarfile.open(source) as archive:
                archive.extractall(folder, filter="data")
        erase_speaker(source if source.is_dir() else Path(folder), Path(folder) / "store")
