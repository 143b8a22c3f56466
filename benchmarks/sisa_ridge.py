"""The part of the SISA benchmark that puts a ridge head on a pretrained encoder."""

import time
from collections.abc import Iterator
from statistics import median
from typing import Any

import lightning as L
import torch
from sharded_models import (
    Row,
    accuracy,
    loader,
    megabytes,
    new_folder,
    outputs,
    timed,
    trainer,
)
from torch import Tensor, nn

from lightning_unlearn import SISACallback
from lightning_unlearn.functional.ridge import RidgeSums
from lightning_unlearn.sisa import RidgeProbe


class Pretrained(nn.Module):
    def __init__(self) -> None:
        import timm

        super().__init__()
        self.net = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)

    def forward(self, grey: Tensor) -> Tensor:
        large = nn.functional.interpolate(grey, size=64, mode="bilinear")
        # Least squares suffers from the long tails of ReLU features, which a root shortens.
        return self.net(((large - 0.45) / 0.225).expand(-1, 3, -1, -1)).sqrt()


class Witness(L.Callback):
    """Keeps the features that a fit computes, so that the trained probe needs no second pass.

    They are on the class, since each shard gets the callback as it was at the start.
    """

    features: list[Tensor] = []  # noqa: RUF012
    labels: list[Tensor] = []  # noqa: RUF012
    seconds = 0.0

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        module.encoder.register_forward_hook(lambda _, __, found: Witness.features.append(found))

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, index: int) -> None:
        Witness.labels.append(batch[1])
        Witness.seconds -= time.perf_counter()

    def on_train_batch_end(self, *arguments: Any) -> None:
        Witness.seconds += time.perf_counter()


def trained_probe(features: Tensor, labels: Tensor) -> nn.Module:
    """Logistic regression by L-BFGS, with the penalty that a tenth of the rows prefers."""
    scale = nn.BatchNorm1d(features.shape[1], affine=False, momentum=1.0)
    features, split = scale(features), len(features) // 10

    def fitted(penalty: float, first: int) -> nn.Module:
        layer = nn.Linear(features.shape[1], 10)
        optimizer = torch.optim.LBFGS(
            layer.parameters(), max_iter=200, line_search_fn="strong_wolfe"
        )

        def loss() -> Tensor:
            optimizer.zero_grad()
            value = nn.functional.cross_entropy(layer(features[first:]), labels[first:])
            value = value + penalty * layer.weight.square().sum()
            value.backward()
            return value

        optimizer.step(loss)
        return layer

    def held_out_hits(penalty: float) -> int:
        return int((fitted(penalty, split)(features[:split]).argmax(1) == labels[:split]).sum())

    return nn.Sequential(scale.eval(), fitted(max((1e-4, 1e-3), key=held_out_hits), 0))


def pretrained(rounds: int) -> Iterator[Row]:
    store, model = new_folder(), RidgeProbe(Pretrained(), outputs=10)
    own = trainer(SISACallback(store, shards=200), Witness())
    fit = timed(own.fit, model, loader())[0]
    steps, features, labels = (
        Witness.seconds,
        torch.cat(Witness.features),
        torch.cat(Witness.labels),
    )
    requests = [timed(own.unlearn, sample)[0] for sample in range(2 * rounds + 1)]
    tested = outputs(model.encoder)
    details: dict[str, Any] = {
        "fit seconds": fit,
        "deletion seconds": median(requests),
        "speed-up over the fit's steps alone": steps / median(requests),
        "MB": megabytes(store),
    }
    name = "ResNet-18"
    yield Row(name, "ridge head", fit / median(requests), accuracy(model.head(tested)), details)
    # The baseline may take the features with or without the root, whichever scores higher.
    probes = [accuracy(trained_probe(features**p, labels)(tested**p)) for p in (1, 2)]
    sums = RidgeSums()
    sums.add(features**2, nn.functional.one_hot(labels))
    plain = accuracy(nn.functional.linear(tested.double() ** 2, *sums.solve(1.0)))
    details = {"with and without the root": probes, "ridge head without the root": plain}
    yield Row(name, "trained probe", 1, max(probes), details)
