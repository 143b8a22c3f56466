"""Stores with a served request and an interrupted one.

The release runs ``make``. Then the release and today's code each run ``resume`` on what it left,
and must return the same. Both work in the current folder.
"""

from functools import partial

import torch

from lightning_unlearn import LineageCallback, SISACallback, Store, load
from lightning_unlearn.federated import Federation
from lightning_unlearn.sisa import RidgeProbe
from tests.formats.projects.training import (
    ROWS,
    Encoder,
    bits,
    ids_of,
    interrupted,
    loader,
    naming,
    outcome,
    trainer_with,
    without,
)

SERVED = {"ids": ["row-3"], "subjects": ["owner-4"]}
PENDING = {"ids": ["row-14"]}
NEXT = {"subjects": ["owner-10"]}
AFTER_SERVED = without(3, 8, 9)
AFTER_NEXT = without(3, 8, 9, 14, 20, 21)


def records():
    store = Store("store")
    exposures = store.trace(ids_of([0, 3, 8, 14, 20, 99]), subjects=["owner-10"])
    return {
        "requests": [[r.id, r.status, r.samples, len(r.receipts)] for r in store.requests()],
        "exposures": [[e.model, e.verdict, e.shard, e.slice, e.samples] for e in exposures],
    }


def median(outputs):
    """The store knows an aggregate that is a function by its name."""
    return outputs.median(0).values


class Lineage:
    callback = LineageCallback

    def __init__(self, net):
        self.net = net

    def module(self):
        return self.net()

    def given(self, rows=ROWS):
        """The keywords for ``verify``, from a script whose data has only these rows."""
        trainer = trainer_with(self.callback("store", **naming(rows)))
        return {"trainer": trainer, "model": self.module(), "train_dataloaders": loader(rows)}

    def fit(self):
        given = self.given()
        given.pop("trainer").fit(**given)

    def unlearn(self, request, rows=ROWS):
        given = self.given(rows)
        return given.pop("trainer").unlearn(**request, **given)

    def stored(self):
        return load("store", self.module())

    def make(self):
        torch.manual_seed(1)
        self.fit()
        self.unlearn(SERVED)
        with interrupted():
            self.unlearn(PENDING)
        assert [request.status for request in Store("store").requests()] == ["done", "pending"]

    def serve(self):
        torch.manual_seed(2)
        return {
            "opened": records() | {"bits": bits(self.stored())},
            "pending": outcome(self.unlearn(PENDING)),
            "next": outcome(self.unlearn(NEXT, AFTER_NEXT)),
            "served": records() | {"bits": bits(self.stored())},
        }

    def resume(self):
        return self.serve() | {"fit again": self.fit_again()}

    def fit_again(self):
        """On all the rows, of which the store must leave out the erased."""
        torch.manual_seed(3)
        self.fit()
        return bits(self.stored())


class SISA(Lineage):
    callback = partial(SISACallback, shards=3, slices=2, seed=5, aggregate=median)

    def stored(self):
        return load("store", self.module(), aggregate=median)


class Ridge(Lineage):
    callback = partial(SISACallback, shards=2)

    def module(self):
        return RidgeProbe(Encoder(self.net()), outputs=2, ridge=0.5)


class Federated:
    def __init__(self, net):
        self.net = net

    def federation(self, module, clients, store="store"):
        loaders = {name: loader(ROWS["abcdef".index(name) :: 3]) for name in clients}
        options = {"participation": 0.75, "seed": 1, "trainer_options": {"accelerator": "cpu"}}
        return Federation(module, loaders, store, **options)

    def make(self):
        federation = self.federation(self.net(), "abcde")
        federation.fit(3)
        federation.unlearn("a")
        with interrupted():
            federation.unlearn("b")
        assert [request.status for request in Store("store").requests()] == ["done", "pending"]

    def resume(self):
        federation = self.federation(self.net(), "cde")
        return {
            "opened": bits(load("store", self.net())),
            "rounds": [each.clients for each in federation.rounds()],
            "pending": outcome(federation.unlearn("b")),
            "next": outcome(federation.unlearn("c")),
            "rounds left": [each.clients for each in federation.rounds()],
            "fit again": self.fit_again(),
        }

    def fit_again(self):
        federation = self.federation(load("store", self.net()), "de")
        federation.fit(1)
        return bits(federation.model)
