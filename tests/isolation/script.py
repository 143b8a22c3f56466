"""A user's training script as a function of the rows that exist, and the ways to run it."""

import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from itertools import compress

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Recipe, Setup, SISACallback, Store
from tests.models import trainer

KINDS = ("lineage", "sisa")

_source = torch.Generator().manual_seed(5)
LABELS = torch.multinomial(torch.tensor([4.0, 2.0, 1.0]), 400, True, generator=_source)
FEATURES = torch.randn(400, 4, generator=_source) + torch.eye(3, 4)[LABELS]


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 12), nn.Tanh()), nn.Linear(12, 3)
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, index):
        return self.criterion(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)


class Draft:
    """A plain set-up, which each habit then changes."""

    def __init__(self, rows):
        self.rows, self.x, self.y = list(rows), FEATURES[list(rows)], LABELS[list(rows)]
        self.model, self.dataset, self.val, self.datamodule = Net(), None, None, None
        self.loading, self.naming = {"batch_size": 8, "shuffle": True}, {}
        self.sharding, self.callbacks, self.flags = {"shards": 2, "slices": 1}, [], {}

    def override(self, methods):
        """A class decorator that gives the module these methods, on top of those that it has."""
        self.model.__class__ = type("Net", (methods, type(self.model)), {})

    def shares(self):
        return torch.bincount(self.y, minlength=3) / len(self.y)

    def loader(self):
        dataset = TensorDataset(self.x, self.y) if self.dataset is None else self.dataset
        return DataLoader(dataset, **self.loading)


@dataclass(frozen=True)
class Script:
    kind: str
    habits: tuple = ()
    rows: tuple = tuple(range(48))

    def without(self, erased):
        return Script(self.kind, self.habits, tuple(r for r in self.rows if r not in erased))

    def build(self, store="store", seed=0):
        L.seed_everything(seed, verbose=False)
        draft = Draft(self.rows)
        for habit in self.habits:
            habit(draft)
        naming = {"ids": draft.rows} | draft.naming
        if self.kind == "sisa":
            callback = SISACallback(store, **draft.sharding, **naming)
        else:
            callback = LineageCallback(store, **naming)
        own = trainer(callback, *draft.callbacks, **draft.flags)
        train = None if draft.datamodule else draft.loader()
        return Setup(own, draft.model, train, draft.val, draft.datamodule)

    def fit(self, store="store"):
        setup = self.build(store)
        setup.trainer.fit(**setup.arguments())
        return setup

    def rebuilt(self, erased, store="store", **options):
        """A request with objects that are built anew without the rows."""
        setup = self.without(erased).build(store)
        return setup.trainer.unlearn(erased, **setup.arguments(), **options)

    def recipe(self, store="store", name="model"):
        def function(run):
            kept = tuple(compress(self.rows, run.keeps(self.rows)))
            return Script(self.kind, self.habits, kept).build(run.store)

        return Recipe(function, store, name)

    def twin(self, erased):
        """The weights hash of a first fit, in a new store, on data that lacks the rows."""
        return _first_fit(self.without(erased))


@cache
def _first_fit(script):
    with tempfile.TemporaryDirectory() as folder:
        script.fit(folder)
        return weights_in(folder)


def weights_in(store, name="model"):
    return Store(store).lineage.require(name).weights


def rows_of_stage(script, shard, slice_, store="store"):
    places = Store(store).trace(script.rows)
    return [int(place.id) for place in places if (place.shard, place.slice) == (shard, slice_)]


def two_slices(draft):
    draft.sharding["slices"] = 2


@cache
def late_rows():
    """Three that only the last stage of the first shard has, so a request can reuse the rest."""
    with tempfile.TemporaryDirectory() as folder:
        script = Script("sisa", (two_slices,))
        script.fit(folder)
        return tuple(rows_of_stage(script, 0, 1, folder)[:3])


def copy_of_store(name):
    return shutil.copytree("store", name)
