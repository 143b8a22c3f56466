"""Erase one supplier's rows, compare the result with retraining, and write report.html."""

from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from lightning_unlearn import SISACallback, evaluate, load, verify
from lightning_unlearn.audit import retrain_references
from lightning_unlearn.evaluation import Relearning


class Net(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> Any:
        return torch.optim.Adam(self.parameters(), 0.02)


def main() -> None:
    L.seed_everything(0, verbose=False)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels))
    images, labels = images[order].float() / 8 - 0.6, labels[order]
    # One supplier sent the first 100 scans, and its scanner turns them upside down.
    suppliers = ["acme" if row < 100 else f"supplier-{row // 5}" for row in range(600)]
    turned = images.flip(1)
    train = TensorDataset(torch.cat([turned[:100], images[100:600]]), labels[:600])
    test = TensorDataset(images[600:], labels[600:])

    callback = SISACallback("store", shards=2, slices=2, subjects=suppliers, aggregate="probs")
    trainer = L.Trainer(
        max_epochs=18,
        callbacks=[callback],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Net(), DataLoader(train, batch_size=128, shuffle=True))

    # The request deletes the store's tainted weights, so load the original first.
    original = load("store", Net())
    result = trainer.unlearn(subjects=["acme"])
    evaluation = evaluate(
        result.model,
        forget=Subset(train, range(100)),
        retain=Subset(train, range(100, 600)),
        test=test,
        # A fair attack compares the erased scans with unseen ones from the same scanner.
        unseen=TensorDataset(turned[600:], labels[600:]),
        original=original,
        retrained=retrain_references(trainer, count=3),
        relearning=Relearning(steps=20),
    )
    print(evaluation)
    print(evaluation.to_html("report.html", result=result, verification=verify(result.receipt)))


if __name__ == "__main__":
    main()
