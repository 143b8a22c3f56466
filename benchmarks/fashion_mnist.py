"""Fashion-MNIST (Zalando, MIT licence) as tensors, and the small CNN of the benchmarks."""

import gzip
import os
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(*, train: bool) -> TensorDataset:
    """Images of shape (1, 28, 28) from 0 to 1, and their labels."""
    prefix = "train" if train else "t10k"
    images = _read(f"{prefix}-images-idx3-ubyte.gz", header=16).reshape(-1, 1, 28, 28)
    labels = _read(f"{prefix}-labels-idx1-ubyte.gz", header=8)
    return TensorDataset(images.float() / 255, labels.long())


def small_cnn() -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, 10),
    )


def _read(name: str, header: int) -> torch.Tensor:
    path = Path(os.environ.get("FASHION_MNIST", DEBIAN_FOLDER)) / name
    if not path.exists():
        raise SystemExit(
            f"{path} is missing. Install Debian's dataset-fashion-mnist, or set FASHION_MNIST to "
            "the 'raw' folder that torchvision.datasets.FashionMNIST(download=True) fills."
        )
    content = gzip.decompress(path.read_bytes())
    return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())
