"""Chooses the settings for Banking77 on a fifth of its training rows, never on its test set.

python benchmarks/probes_settings.py
"""

import torch
from probes_baselines import timed
from probes_heads import BATCH, RANDOM_FEATURES, HeadSettings, MLPHead
from probes_tasks import banking77, minilm, trimmed
from sharded_models import trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn.functional.random_layer import expand, random_weights
from lightning_unlearn.functional.ridge import RidgeSums
from lightning_unlearn.probes import PooledLayers

RIDGE_LAYERS = [(6,), (3, 6), (2, 4, 6), (0, 2, 4, 6)]
SHARES = (0.1, 0.3, 1, 3)
HEADS = [
    HeadSettings((2, 4, 6), 256, 10),
    HeadSettings((2, 4, 6), 512, 6),
    HeadSettings((0, 2, 4, 6), 256, 8),
    HeadSettings((3, 6), 512, 8),
    HeadSettings((2, 4, 6), 384, 8, 8e-3),
]


def main() -> None:
    torch.set_num_threads(1)
    task = banking77()
    rows, labels = task.train, task.train.labels
    encoder = PooledLayers(minilm(), range(7)).requires_grad_(False)
    by_length = rows.inputs["attention_mask"].sum(1).argsort()
    encoded = torch.cat([encoder(trimmed(rows.take(part).inputs)) for part in by_length.split(32)])
    by_layer = encoded[by_length.argsort()].view(len(rows), 7, -1)
    shuffled = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    held_out, kept = shuffled[: len(rows) // 5], shuffled[len(rows) // 5 :]

    def score(outputs: Tensor) -> str:
        return f"{(outputs.argmax(1) == labels[held_out]).float().mean():.2%}"

    for layers in RIDGE_LAYERS:
        features = by_layer[:, layers].flatten(1)
        design = expand(features, random_weights(0, features.shape[1], RANDOM_FEATURES)).double()
        sums, variance = RidgeSums(), float(design[kept].var(0).sum())
        sums.add(design[kept], nn.functional.one_hot(labels[kept]))
        for share in SHARES:
            outputs = nn.functional.linear(design[held_out], *sums.solve(share * variance))
            print(f"Ridge on layers {layers}, {share} of the variance: {score(outputs)}")
    for settings in HEADS:
        features = by_layer[:, settings.layers].flatten(1)
        head = MLPHead(features.shape[1], task.classes, settings)
        data = DataLoader(TensorDataset(features[kept], labels[kept]), BATCH, shuffle=True)
        seconds = timed(trainer(epochs=settings.epochs).fit, head, data)[0]["cpu"]
        print(f"{settings}: {score(head.eval()(features[held_out]))} in {seconds:.1f} s")


if __name__ == "__main__":
    main()
