"""A hospital leaves a federation: forget it quickly, write report.html, then make that exact."""

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import Store, load, verify
from lightning_unlearn.federated import Federation, FedMemPrune, evaluate_federation, split_iid


class Net(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)


L.seed_everything(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
images = images.float() / 8 - 0.6
shares = split_iid(TensorDataset(images[:180], labels[:180]), clients=3)
clients = {
    name: DataLoader(share, batch_size=60, shuffle=True)
    for name, share in zip(("north", "east", "west"), shares, strict=True)
}
federation = Federation(Net(), clients, store="store", local_epochs=6)
federation.fit(rounds=6)
original = load("store", Net())  # Only for the report: the request deletes these weights.

north = federation.clients.pop("north")
result = federation.unlearn("north", method=FedMemPrune(rounds=2))
print(result)

evaluation = evaluate_federation(
    result.model,
    original=original,
    retrained=federation.retrained(seed=1),
    forget=north,
    clients=federation.clients,
    test=(images[180:], labels[180:]),
)
print(evaluation)
evaluation.to_html("report.html", result=result, verification=verify(result.receipt))

print(federation.unlearn("north"))
print(Store("store").trace(subjects=["north"])[0].verdict)
