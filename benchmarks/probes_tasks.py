"""The data sets and pretrained encoders of the probes benchmark."""

import csv
import io
import os
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from fashion_mnist import fashion_mnist
from scipy.io import wavfile
from torch import Tensor, nn
from torch.utils.data import Dataset, StackDataset

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "resnet18.a1_in1k"
IMAGE_SIZE, FASHION_ROWS = 64, 2000
Inputs = Tensor | dict[str, Tensor]


@dataclass
class Split:
    inputs: Inputs
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Any) -> "Split":
        if isinstance(self.inputs, dict):
            return Split({name: v[rows] for name, v in self.inputs.items()}, self.labels[rows])
        return Split(self.inputs[rows], self.labels[rows])

    def dataset(self) -> Dataset[Any]:
        inputs: Any = self.inputs
        labels: Any = self.labels
        return StackDataset(StackDataset(**inputs) if isinstance(inputs, dict) else inputs, labels)


@dataclass
class Task:
    train: Split
    test: Split
    classes: int

    @property
    def is_text(self) -> bool:
        return isinstance(self.train.inputs, dict)


def minilm() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(MINILM, add_pooling_layer=False)


def resnet() -> Any:
    import timm

    return timm.create_model(RESNET, pretrained=True, num_classes=0)


@cache
def banking77() -> Task:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    tables = [
        list(csv.DictReader(io.StringIO((_data() / f"banking77/{name}.csv").read_text("utf-8"))))
        for name in ("train", "test")
    ]
    intents = sorted({row["category"] for row in tables[0]})

    def split(rows: list[dict[str, str]]) -> Split:
        texts = [row["text"] for row in rows]
        tokens = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
        return Split(dict(tokens), torch.tensor([intents.index(row["category"]) for row in rows]))

    return Task(split(tables[0]), split(tables[1]), len(intents))


@cache
def fashion() -> Task:
    """The first 2,000 training and test images of Fashion-MNIST."""
    train, test = (fashion_mnist(train=train)[:FASHION_ROWS] for train in (True, False))
    return Task(Split(_as_photos(train[0]), train[1]), Split(_as_photos(test[0]), test[1]), 10)


@cache
def spoken_digits() -> Task:
    """Spectrograms of the Free Spoken Digit Dataset, which look nothing like ImageNet."""
    with tarfile.open(_data() / "fsdd.tar.gz") as archive:
        sounds = {
            Path(member.name).stem: wavfile.read(io.BytesIO(archive.extractfile(member).read()))[1]
            for member in archive
            if member.name.endswith(".wav")
        }
    names = sorted(sounds)
    pictures = torch.stack([_spectrogram(torch.tensor(sounds[name])) for name in names])
    whole = Split(_as_photos(pictures), torch.tensor([int(name[0]) for name in names]))
    tested = torch.tensor([int(name.rpartition("_")[2]) < 5 for name in names])
    return Task(whole.take(~tested), whole.take(tested), 10)


TASKS: dict[str, Callable[[], Task]] = {
    "Banking77": banking77,
    "Fashion-MNIST": fashion,
    "Spoken digits": spoken_digits,
}


@torch.no_grad()
def accuracy(model: nn.Module, split: Split) -> float:
    model.eval()
    rows = torch.arange(len(split))
    if isinstance(split.inputs, dict):
        rows = split.inputs["attention_mask"].sum(1).argsort(stable=True)
    parts = (split.take(batch) for batch in rows.split(64))
    hits = sum(int((model(trimmed(p.inputs)).argmax(1) == p.labels).sum()) for p in parts)
    return 100 * hits / len(split)


def trimmed(inputs: Inputs) -> Inputs:
    """Without the padding that none of the rows needs."""
    if not isinstance(inputs, dict):
        return inputs
    width = int(inputs["attention_mask"].sum(1).max())
    return {name: value[:, :width] for name, value in inputs.items()}


def _spectrogram(sound: Tensor) -> Tensor:
    wave = sound.float() / sound.float().abs().max()
    power = torch.stft(wave, 256, 32, window=torch.hann_window(256), return_complex=True).abs()
    picture = (power + 1e-3).log()[None, None] / 10 + 0.7
    return nn.functional.interpolate(picture, IMAGE_SIZE, mode="bilinear", antialias=True)[0]


def _as_photos(grey: Tensor) -> Tensor:
    large = nn.functional.interpolate(grey, size=IMAGE_SIZE, mode="bilinear")
    return ((large - 0.45) / 0.225).expand(-1, 3, -1, -1)


def _data() -> Path:
    if "LIGHTNING_UNLEARN_DATA" not in os.environ:
        raise SystemExit("Set LIGHTNING_UNLEARN_DATA to the folder of banking77/ and fsdd.tar.gz.")
    return Path(os.environ["LIGHTNING_UNLEARN_DATA"])
