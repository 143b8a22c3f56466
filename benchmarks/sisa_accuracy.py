"""The part of the SISA benchmark that tries to keep the CNN's accuracy at a tenth of the time."""

from collections.abc import Iterator
from statistics import mean

import lightning as L
import torch
from sharded_models import (
    CNN,
    ROWS,
    Row,
    accuracy,
    images,
    loader,
    new_folder,
    one_id_a_slice,
    outputs,
    plain_retrain,
    timed,
    trainer,
)
from torch import nn
from torch.utils.data import Subset

from lightning_unlearn import SISACallback, load
from lightning_unlearn.functional.ridge import RidgeSums

Candidate = tuple[float, float]
"""The mean seconds of a random deletion, and the test accuracy."""


def plain_sisa(shards: int, epochs: int) -> tuple[Candidate, nn.Module]:
    store, model = new_folder(), CNN()
    own = trainer(SISACallback(store, shards=shards, slices=5, aggregate="probs"), epochs=epochs)
    own.fit(model, loader())
    seconds = mean(timed(own.unlearn, sample)[0] for sample in one_id_a_slice(store))
    return (seconds, accuracy(outputs(model))), load(store, CNN())


def combiner(ensemble: nn.Module, deletion: float) -> Candidate:
    """At its cheapest: the other members' features are at hand, and nothing is stored."""
    hidden = [member.layers[:-1] for member in ensemble.members]
    unchanged = [outputs(layers, train=True) for layers in hidden[1:]]

    def refit() -> tuple[torch.Tensor, torch.Tensor]:
        features, sums = torch.cat([outputs(hidden[0], train=True), *unchanged], 1), RidgeSums()
        targets = nn.functional.one_hot(images().tensors[1])
        for batch in zip(features.split(2000), targets.split(2000), strict=True):
            sums.add(*batch)
        return sums.solve(1.0)

    seconds, head = timed(refit)
    tested = torch.cat([outputs(layers) for layers in hidden], 1).double()
    return deletion + seconds, accuracy(nn.functional.linear(tested, *head))


def warm_start(one_in: int, shards: int, epochs: int) -> Candidate:
    """A base model on a share of the rows, from which every shard starts.

    Deleting one of the base's rows retrains the base and then all shards.
    """
    store = new_folder()

    def named(name: str, shards: int, slices: int, epochs: int) -> L.Trainer:
        callback = SISACallback(store, name=name, shards=shards, slices=slices, aggregate="probs")
        return trainer(callback, epochs=epochs)

    base, tuned = named("base", 1, 5, 10), named("model", shards, epochs, epochs)
    base.fit(CNN(), loader(Subset(images(), range(0, ROWS, one_in))))
    model = CNN()
    model.load_state_dict(load(store, CNN(), "base").members[0].state_dict())
    tuned.fit(model, loader())
    outside = one_id_a_slice(store, among=[row for row in range(3000) if row % one_in])
    cheap = mean(timed(tuned.unlearn, sample)[0] for sample in outside)
    inside = one_id_a_slice(store, "base")
    dear = mean(timed(base.unlearn, sample)[0] for sample in inside)
    dear += timed(tuned.unlearn, inside[0])[0]
    return (dear + (one_in - 1) * cheap) / one_in, accuracy(outputs(model))


def candidates(rounds: int) -> Iterator[Row]:
    """One round: each candidate's mean already spans several requests."""
    baseline, single = plain_retrain(CNN)

    def row(setting: str, candidate: Candidate) -> Row:
        return Row("CNN", setting, baseline / candidate[0], candidate[1], {"seconds": candidate[0]})

    yield row("one model", (baseline, accuracy(outputs(single))))
    seconds, brief = plain_retrain(CNN, epochs=1)
    yield row("one model, 1 epoch", (seconds, accuracy(outputs(brief))))
    plain, ensemble = plain_sisa(9, epochs=10)
    yield row("9 shards", plain)
    yield row("9 shards, ridge combiner", combiner(ensemble, plain[0]))
    yield row("warm start on 1/5, 2 shards, 1 epoch", warm_start(5, shards=2, epochs=1))
    yield row("warm start on 1/8, 3 shards, 2 epochs", warm_start(8, shards=3, epochs=2))
    yield row("18 shards, 20 epochs", plain_sisa(18, epochs=20)[0])
