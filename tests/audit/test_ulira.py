"""U-LiRA with real shadow models."""

from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_unlearn import LineageCallback, SISACallback, UnlearnError, weights_hash
from lightning_unlearn.audit import ulira_attack
from lightning_unlearn.methods import GradientAscent, Method
from tests.evaluation.recorded import WRONG, fitted, held_out
from tests.models import Net, Rows, folder_content, loader, seeded, trainer


@dataclass
class Shrink(Method):
    """Makes the model less sure of everything, and removes nothing."""

    def run(self, context):
        with torch.no_grad():
            for weight in context.model.parameters():
                weight *= 0.9


def test_it_sees_through_a_method_that_hides_and_not_through_retraining(tmp_path):
    tracked = fitted(LineageCallback("store"), epochs=10)

    def state():
        return folder_content(tmp_path), weights_hash(tracked.lightning_module)

    before = state()
    hidden, exact = (
        ulira_attack(tracked, range(WRONG), method=method, shadows=6)
        for method in (Shrink(), "retrain")
    )
    assert state() == before
    assert hidden.auc > 0.85 and hidden.shift > 0 and hidden.method == "Shrink"
    assert len({*hidden.weights, *exact.weights}) == 12
    assert exact.interval[0] < 0.5 < exact.interval[1]
    assert set(hidden.exposure) == set(map(str, range(WRONG)))


def test_each_shadow_trains_on_its_half_and_unlearns_only_that():
    trained, unlearned = [], []

    class Watched(Net):
        def on_train_end(self):
            trained.append({row for batch in self.trained_on for row in batch})

    @dataclass
    class Watching(Shrink):
        def run(self, context):
            unlearned.append({int(row) for batch in context.forget for row in batch[2]})
            super().run(context)

    rows = Rows(range(24))
    tracked = trainer(LineageCallback("store"), max_epochs=1)
    tracked.fit(seeded(Watched), loader(rows))
    tracked.unlearn([22, 23])
    rows.forbidden = {22, 23}
    ulira_attack(tracked, range(12), method=Watching(), shadows=6)
    assert [len(half) for half in unlearned] == [6] * 6
    for one, other in zip(unlearned[::2], unlearned[1::2], strict=True):
        assert one | other == set(range(12))
    assert trained[-6:] == [half | set(range(12, 22)) for half in unlearned]


def test_on_shards_and_with_a_missed_goal():
    tracked = fitted(SISACallback("store", shards=2), epochs=6)
    arguments = {"ids": range(WRONG), "shadows": 6}
    hidden = ulira_attack(tracked, method=Shrink(), **arguments)
    assert hidden.auc > 0.75 and hidden.missed == 0
    stuck = GradientAscent(goal=lambda model, metrics: False, max_steps=1)
    with pytest.warns(UserWarning, match="missed its goal on 6 of 6"):
        missed = ulira_attack(tracked, method=stuck, val_dataloaders=held_out(), **arguments)
    assert missed.missed == 6 and not set(missed.weights) & set(hidden.weights)


def test_on_a_stream_the_result_does_not_depend_on_the_stores_key():
    class Stream(IterableDataset):
        def __iter__(self):
            return map(Rows().__getitem__, range(20))

    results = []
    for store in ("one", "other"):
        tracked = trainer(LineageCallback(store, ids=2), max_epochs=1)
        tracked.fit(seeded(schedule=False), DataLoader(Stream(), 10))
        results.append(ulira_attack(tracked, range(2, 20, 3), method=None, shadows=6))
    assert results[0].weights == results[1].weights
    assert results[0].exposure == results[1].exposure
    assert set(results[0].exposure) == set(map(str, range(2, 20, 3)))


def test_bad_input():
    tracked = trainer(LineageCallback("store", ids="ids"), max_epochs=1)
    tracked.fit(seeded(), loader(Rows(range(24))))
    tracked.unlearn([23])
    for arguments, message in [
        ({"shadows": 7}, "shadows=7 must be an even number"),
        ({"ids": [1, 2, 23]}, "1 row of those given cannot be attacked"),
        ({"ids": [1]}, "pass at least 2"),
        ({"method": "sisa"}, "not trained in shards"),
        ({"method": "nonsense"}, "nonsense"),
        ({"method": "gradient_ascent"}, "val_dataloaders="),
        ({"train_dataloaders": loader(Rows(range(2, 24)))}, "lacks 2"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            ulira_attack(tracked, **{"ids": range(8), "method": None, "shadows": 6} | arguments)
