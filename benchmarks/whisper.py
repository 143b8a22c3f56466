"""Erasing each of FSDD's six speakers from Whisper-tiny, with OrthoGrad and with NegGrad+.

Needs ``fsdd.tar.gz``, an archive of the Free Spoken Digit Dataset's recordings, in the folder that
``LIGHTNING_UNLEARN_DATA`` names. Each run is kept under ``LIGHTNING_UNLEARN_CACHE``.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import tarfile
import time
import warnings
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import lightning as L
from products import use_openblas
from scipy.io import wavfile
from torch.utils.data import DataLoader
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from workers import add_workers_flag, run_jobs

from lightning_unlearn import LineageCallback, load
from lightning_unlearn.evaluation.text import word_errors
from lightning_unlearn.integrations.huggingface import HFModule, SpeechTask, shorten_whisper
from lightning_unlearn.methods import NegGradPlus, OrthoGrad

BASE = "openai/whisper-tiny"
SPEAKERS = ("george", "jackson", "lucas", "nicolas", "theo", "yweweler")
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
# Takes 20 to 24 are left for trying settings.
TAKES = {"test": range(5), "train": range(5, 19), "validation": range(19, 20)}
SHARED: dict[str, Any] = {"goal": "suppress", "batch_size": 16, "max_steps": 120}
METHODS = {"orthograd": OrthoGrad(alpha=0.5, **SHARED), "neggrad_plus": NegGradPlus(**SHARED)}

warnings.filterwarnings("ignore", ".*(many workers|interval|val_dataloader|LeafSpec|outlast).*")
use_openblas()


def clips() -> list[dict[str, Any]]:
    rows = []
    with tarfile.open(Path(os.environ["LIGHTNING_UNLEARN_DATA"]) / "fsdd.tar.gz") as archive:
        for member in archive:
            if member.name.endswith(".wav") and (file := archive.extractfile(member)):
                name = Path(member.name).stem
                digit, speaker, take = name.split("_")
                rate, samples = wavfile.read(io.BytesIO(file.read()))
                audio = {"array": samples, "sampling_rate": rate}
                row = {"id": name, "speaker": speaker, "take": int(take), "audio": audio}
                rows.append(row | {"text": DIGITS[int(digit)]})
    return sorted(rows, key=lambda row: row["id"])


def whisper() -> HFModule:
    L.seed_everything(0, verbose=False)
    model = WhisperForConditionalGeneration.from_pretrained(BASE)
    processor = WhisperProcessor.from_pretrained(BASE, language="en", task="transcribe")
    shorten_whisper(model, processor, seconds=1)
    task = SpeechTask(processor, max_new_tokens=3)
    return HFModule(model, task=task, lora=8, lr=1e-3, schedule="linear", warmup_steps=5)


class Benchmark:
    def __init__(self) -> None:
        folder = os.environ.get("LIGHTNING_UNLEARN_CACHE", "~/.cache/lightning-unlearn")
        self.folder = Path(folder).expanduser() / "whisper"
        self.folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def module(self) -> HFModule:
        return whisper()

    @cached_property
    def sets(self) -> dict[str, Any]:
        rows, encode = clips(), self.module.task.encode
        return {
            name: encode([row for row in rows if row["take"] in takes])
            for name, takes in TAKES.items()
        }

    def loader(self, rows: Any, batch_size: int = 8, shuffle: bool = False) -> DataLoader[Any]:
        return DataLoader(rows, batch_size, shuffle, collate_fn=self.module.task.collate)

    def trainer(self, store: Path) -> L.Trainer:
        return L.Trainer(
            max_epochs=1,
            callbacks=[LineageCallback(store, ids="id", subjects="speaker", val_ids="id")],
            gradient_clip_val=1.0,
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def run(self, method: str, speaker: str = "") -> dict[str, Any]:
        """The fit, or one request on a copy of its store; then every test clip's word errors."""
        store, path = self.folder / f"{method}{speaker}", self.folder / f"{method}{speaker}.json"
        if not path.exists():
            shutil.rmtree(store, ignore_errors=True)
            train, started = self.loader(self.sets["train"], shuffle=True), time.process_time()
            if speaker:
                facts = self.erase(method, speaker, store, train)
            else:
                self.trainer(store).fit(whisper(), train)
                facts = {}
            facts["seconds"] = time.process_time() - started
            path.write_text(json.dumps(facts | {"errors": self.errors(store)}))
            if speaker:
                shutil.rmtree(store)
        return json.loads(path.read_text())

    def erase(self, method: str, speaker: str, store: Path, train: Any) -> dict[str, Any]:
        shutil.copytree(self.folder / "fit", store)
        others = [row for row in self.sets["validation"] if row["speaker"] != speaker]
        result = self.trainer(store).unlearn(
            subjects=speaker,
            method=METHODS.get(method, method),
            model=whisper(),
            train_dataloaders=train,
            val_dataloaders=self.loader(others, 25) if method in METHODS else None,
        )
        return {"status": result.status, "metrics": result.metrics, **result.details}

    def errors(self, store: Path) -> dict[str, list[int]]:
        model, task, errors = load(store, self.module), self.module.task, {}
        for speaker in SPEAKERS:
            rows = [row for row in self.sets["test"] if row["speaker"] == speaker]
            heard = task.transcribe(model, self.loader(rows, 50))
            errors[speaker] = word_errors(heard, [row["text"] for row in rows])[0]
        return errors


def rates(run: dict[str, Any], speaker: str) -> tuple[float, float, float]:
    """In percent: the speaker's word error rate, their share of wrong clips, the others' rate."""
    own = run["errors"][speaker]
    others = [count for name in SPEAKERS if name != speaker for count in run["errors"][name]]
    shares = (own, [count > 0 for count in own], others)
    return tuple(100 * statistics.fmean(values) for values in shares)  # type: ignore[return-value]


@cache
def benchmark() -> Benchmark:
    """One a process, so that the clips are encoded once."""
    return Benchmark()


def run(method: str, speaker: str = "") -> dict[str, Any]:
    return benchmark().run(method, speaker)


def report(plan: dict[str, list[str]]) -> None:
    print("| Method | Speaker | Their WER | Wrong clips | Others' WER | Steps | CPU seconds |")
    print("|---" * 7 + "|")
    for method, speakers in plan.items():
        outcomes = []
        for speaker in speakers:
            found = run(method, speaker)
            before, after = rates(run("fit"), speaker), rates(found, speaker)
            outcomes.append((after[0], after[1], after[2] - before[2]))
            missed = "" if found["status"] == "done" else " (missed, rolled back)"
            print(
                f"| {method}{missed} | {speaker} | {before[0]:.0f} to {after[0]:.0f} "
                f"| {after[1]:.0f} | {before[2]:.1f} to {after[2]:.1f} | {found.get('steps', '')} "
                f"| {found['seconds']:.0f} |"
            )
        erased, wrong, rise = map(statistics.median, zip(*outcomes, strict=True))
        if len(speakers) > 1:
            print(f"| {method} | median | {erased:.0f} | {wrong:.0f} | {rise:+.1f} | | |")


def main() -> None:
    methods = [*METHODS, "retrain"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speakers", nargs="+", choices=SPEAKERS, default=SPEAKERS)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    add_workers_flag(parser)
    options = parser.parse_args()
    plan = {m: options.speakers if m in METHODS else options.speakers[:1] for m in options.methods}
    requests = [partial(run, method, speaker) for method in plan for speaker in plan[method]]
    run_jobs(options.workers, [partial(run, "fit")], requests)
    report(plan)


if __name__ == "__main__":
    main()
