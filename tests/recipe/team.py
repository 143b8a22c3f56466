"""A team's table and two recipes, of which one starts from the other's model."""

import json
from pathlib import Path

import lightning as L
import torch
from torch.utils.data import TensorDataset

from lightning_unlearn import LineageCallback, Recipe, Setup, load
from tests.models import loader, trainer

_trained = []
hooks = {}
"""What a test wants done when a model starts training, by the model's name."""


class Net(L.LightningModule):
    def __init__(self, name=""):
        super().__init__()
        self.layer, self.name = torch.nn.Linear(4, 2), name

    def on_train_start(self):
        _trained.append(self.name)
        hooks.get(self.name, lambda: None)()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.layer(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def row(number):
    return f"row-{number:04d}"


def person(number):
    return f"person-{number // 2:04d}@example.com"


def save_table(numbers):
    Path("table.json").write_text(json.dumps(list(numbers)))


def table():
    return json.loads(Path("table.json").read_text())


def trainings():
    """The models that were trained since the last call."""
    names = _trained.copy()
    _trained.clear()
    return names


def data(numbers):
    """Scaled by statistics of all rows, so that each row shapes every batch."""
    numbers = torch.tensor(numbers)
    x = torch.sin(numbers[:, None] * torch.arange(1.0, 5.0))
    return loader(TensorDataset((x - x.mean(0)) / x.std(0), numbers % 2), batch_size=16)


def set_up(run, name, numbers, start=None, with_subjects=True):
    L.seed_everything(0, verbose=False)
    ids, people = list(map(row, numbers)), list(map(person, numbers))
    kept = run.keeps(ids, people if with_subjects else None)
    numbers = [number for number, keep in zip(numbers, kept, strict=True) if keep]
    model = Net(name)
    if start:
        load(run.store, model, start).train()
    subjects = list(map(person, numbers)) if with_subjects else None
    callback = LineageCallback(run.store, name=name, ids=list(map(row, numbers)), subjects=subjects)
    return Setup(trainer(callback, max_epochs=1), model, train_dataloaders=data(numbers))


def churn(run):
    return set_up(run, "churn", [n for n in table() if n < 1000])


def upsell(run):
    return set_up(run, "upsell", [n for n in table() if n < 1000 and n % 4 < 2], start="churn")


def fraud(run):
    return set_up(run, "fraud", [n for n in table() if n >= 1000])


def anonymous(run):
    return set_up(run, "anonymous", [n for n in table() if n >= 1000], with_subjects=False)


def fit(*functions):
    for function in functions:
        Recipe(function, "store", function.__name__).fit()


def twin(numbers, parent=None):
    """The script without the library, on data that physically has only these rows."""
    L.seed_everything(0, verbose=False)
    model = Net("twin")
    if parent is not None:
        model.load_state_dict(parent.state_dict())
    trainer(max_epochs=1).fit(model, data(numbers))
    return model


def stored(name):
    return load("store", Net(), name)
