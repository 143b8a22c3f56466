"""A Flower app: one run trains on scikit-learn's digits, and a later one removes a client.

docs/flower.md has the commands.
"""

import lightning as L
import torch
from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn.federated import split_iid
from lightning_unlearn.integrations.flower import UnlearningFedAvg, client_app


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def share(number: int, clients: int) -> DataLoader[tuple[Tensor, ...]]:
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    return DataLoader(split_iid(digits, clients)[number], batch_size=32, shuffle=True)


def own_share(context: Context) -> DataLoader[tuple[Tensor, ...]]:
    return share(int(context.node_config["partition-id"]), int(context.run_config["clients"]))


client = client_app(lambda _: Classifier(), own_share, trainer_options={"accelerator": "cpu"})
server = ServerApp()


@server.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    torch.manual_seed(0)
    model = Classifier()
    strategy = UnlearningFedAvg(str(config["store"]), min_available_nodes=int(config["clients"]))
    if config["leaving"] == "":
        strategy.start(grid, ArrayRecord(model.state_dict()), num_rounds=int(config["rounds"]))
    else:
        print(strategy.unlearn(grid, config["leaving"], str(config["method"]), model=model))
