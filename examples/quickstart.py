"""Train on scikit-learn's digits in five shards, then erase one sample. Needs no download."""

import tempfile

import lightning as L
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import SISACallback, Store


class Classifier(L.LightningModule):
    """An ordinary module: nothing in it knows about unlearning."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, pixels: Tensor) -> Tensor:
        return self.layers(pixels)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        pixels, labels = batch
        return nn.functional.cross_entropy(self(pixels), labels, label_smoothing=0.1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


digits = load_digits()
train_x, test_x, train_y, test_y = train_test_split(
    torch.tensor(digits.data).float() / 16, torch.tensor(digits.target), random_state=0
)


def accuracy(model: nn.Module) -> float:
    with torch.no_grad():
        return (model(test_x).argmax(1) == test_y).float().mean().item()


L.seed_everything(0)
folder = tempfile.mkdtemp(prefix="quickstart-")
callback = SISACallback(folder, shards=5, slices=2)
trainer = L.Trainer(max_epochs=20, callbacks=[callback], logger=False, enable_checkpointing=False)
model = Classifier()
trainer.fit(model, DataLoader(TensorDataset(train_x, train_y), batch_size=16, shuffle=True))
[seen] = Store(folder).trace([123])
print(f"Test accuracy {accuracy(model):.3f}. Sample 123: {seen.verdict}, in shard {seen.shard}.\n")

result = trainer.unlearn([123])

print(result)
[seen] = Store(folder).trace([123])
print(f"\nTest accuracy {accuracy(result.model):.3f}. Sample 123: {seen.verdict}.")
