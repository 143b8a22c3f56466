"""``"retrain"`` is compared with an untracked fit on data that physically lacks the rows."""

import lightning as L
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    StochasticWeightAveraging,
)
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Sampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_unlearn import (
    LineageCallback,
    Store,
    UnlearnError,
    UnlearnLoop,
    UnlearnWarning,
    load,
    weights_hash,
)
from lightning_unlearn.methods import Retrain
from tests.models import (
    Net,
    Rows,
    Steps,
    averaging,
    folder_content,
    loader,
    recorded_batches,
    seeded,
    trainer,
)
from tests.store.building import verdicts

GONE = [3, 17, 40, 41, 42]


class Noisy(Rows):
    def __init__(self, **options):
        super().__init__(**options)
        self.noise = np.random.default_rng(3)

    def __getitem__(self, index):
        x, y, number = super().__getitem__(index)
        return x + self.noise.normal(), y, number


def weighted(rows):
    return loader(rows, sampler=WeightedRandomSampler([i + 1 for i in rows.ids], len(rows)))


def some_rows(rows):
    chosen = [index for index, number in enumerate(rows.ids) if number < 53]
    return loader(rows, sampler=SubsetRandomSampler(chosen), drop_last=True)


LOADERS = {
    "workers": lambda **o: loader(Rows(augment=True, **o), num_workers=2),
    "in order": lambda **o: loader(Rows(augment=True, **o), shuffle=False),
    "own generator": lambda **o: loader(Rows(**o), generator=torch.Generator().manual_seed(1)),
    "dataset's generator": lambda **o: loader(Noisy(**o)),
    "weighted": lambda **o: weighted(Rows(**o)),
    "subset sampler": lambda **o: some_rows(Rows(**o)),
    "distributed": lambda **o: loader(rows := Rows(**o), sampler=DistributedSampler(rows, 1, 0)),
}


def fresh_hash(data, *callbacks, make=Net, val=None, **flags):
    model = seeded(make)
    trainer(*callbacks, **flags).fit(model, data, val)
    return weights_hash(model)


@pytest.mark.parametrize("case", LOADERS)
def test_with_the_rows_still_there(case):
    model, data = seeded(), LOADERS[case]()
    tracked = trainer(LineageCallback("store"))
    tracked.fit(model, data)
    data.dataset.forbidden = set(GONE)
    torch.rand(9)
    state = torch.get_rng_state()
    result = tracked.unlearn(GONE)
    assert torch.equal(torch.get_rng_state(), state)
    assert (result.status, result.guarantee, result.model) == ("done", "exact", model)
    assert result.samples_retrained == sum(map(len, model.trained_on))
    assert weights_hash(model) == result.weights_after == fresh_hash(LOADERS[case](without=GONE))


def test_by_subject_with_new_objects_after_the_rows_were_deleted():
    def callback():
        return LineageCallback("store", ids="ids", subjects=lambda d: [i // 4 for i in d.ids])

    trainer(callback()).fit(seeded(), loader(Rows(augment=True)))
    remaining = loader(Rows(augment=True, without=range(8, 12)))
    result = UnlearnLoop(trainer(callback())).run(
        subjects=2, model=Net(9), train_dataloaders=remaining
    )
    assert result.weights_after == fresh_hash(remaining) == weights_hash(load("store", Net(5)))
    assert verdicts(Store("store"), subjects=[2, 3]) == {
        ("model", "2"): "clean",
        ("model", "3"): "trained",
    }


class Draws(L.Callback):
    def setup(self, trainer, module, stage):
        torch.rand(1)


@pytest.mark.parametrize(
    ("callbacks", "flags"),
    [
        (lambda: [averaging(0.9)], {"gradient_clip_val": 0.1}),
        (lambda: [StochasticWeightAveraging(0.01, swa_epoch_start=2)], {"max_epochs": 3}),
        (lambda: [GradientAccumulationScheduler({1: 2})], {"precision": "bf16-mixed"}),
        (lambda: [EarlyStopping("val_loss", min_delta=9, patience=1)], {"max_epochs": 9}),
        (lambda: [Draws()], {"precision": "64-true"}),
    ],
)
@pytest.mark.filterwarnings("ignore:SWA is currently only supported")
def test_the_trainers_settings_and_callbacks_are_kept(callbacks, flags):
    def data(**options):
        rows = Rows(**options)
        split = sum(number < 42 for number in rows.ids)
        return loader(Subset(rows, range(split))), DataLoader(
            Subset(rows, range(split, len(rows))), 9
        )

    tracked = trainer(*callbacks(), LineageCallback("store"), **flags)
    tracked.fit(seeded(), *data())
    tracked.unlearn(GONE[:2])
    train, val = data(without=GONE)
    assert tracked.unlearn(GONE[2:]).weights_after == fresh_hash(
        train, *callbacks(), val=val, **flags
    )


class Remembers(Net):
    """Keeps what it saw outside its ``state_dict``."""

    def __init__(self):
        super().__init__()
        self.centre = torch.zeros(6)
        self.register_buffer("queue", torch.zeros(6), persistent=False)

    def forward(self, x):
        if self.training:
            self.centre = 0.9 * self.centre + 0.1 * x.mean(0)
            self.queue += 0.1 * x[0]
        return self.net(x - self.centre - self.queue)

    def on_train_epoch_end(self):
        self.net[0].requires_grad_(False)


def test_state_outside_the_weights_is_rewound():
    tracked = trainer(LineageCallback("store"))
    tracked.fit(seeded(Remembers), loader())
    tracked.unlearn(GONE[0])
    assert tracked.unlearn(GONE).weights_after == fresh_hash(
        loader(Rows(without=GONE)), make=Remembers
    )


class BuildsLate(Steps, pl.LightningModule):
    def __init__(self, without=()):
        super().__init__()
        self.without = [str(number) for number in without]
        del self.net

    def setup(self, stage):
        self.rows = Rows(without=[int(number) for number in self.without])
        self.net = torch.nn.Linear(6, 3)

    def train_dataloader(self):
        return loader(self.rows)


def test_a_module_that_builds_itself_and_its_data_in_setup():
    trainer(LineageCallback("store", ids="ids"), package=pl).fit(seeded(BuildsLate))
    result = trainer(LineageCallback("store", ids="ids"), package=pl).unlearn(
        GONE, model=BuildsLate(GONE)
    )
    assert result.weights_after == fresh_hash(None, make=lambda: BuildsLate(GONE), package=pl)


class Backwards(Sampler):
    def __len__(self):
        return 60

    def __iter__(self):
        return iter(range(59, -1, -1))


def test_a_custom_sampler_loses_the_rows_with_a_warning():
    model, tracked = seeded(), trainer(LineageCallback("store"))
    tracked.fit(model, loader(sampler=Backwards()))
    with pytest.warns(UnlearnWarning, match="sampler is a custom one"):
        tracked.unlearn(GONE)
    visited = [number for batch in model.trained_on for number in batch]
    assert visited == 2 * [number for number in range(59, -1, -1) if number not in GONE]


def test_a_resumed_model_equals_the_same_two_fits_without_the_rows():
    def resumed(checkpoint, data, store=None):
        first, second = (
            trainer(*[LineageCallback(store)] if store else [], max_epochs=epochs)
            for epochs in (1, 2)
        )
        first.fit(seeded(schedule=False), data)
        first.save_checkpoint(checkpoint)
        L.seed_everything(1, verbose=False)
        second.fit(Net(4, schedule=False), data, ckpt_path=checkpoint)
        return second

    result = resumed("half.ckpt", loader(), "store").unlearn(GONE)
    twin = resumed("twin.ckpt", loader(Rows(without=GONE)))
    assert result.weights_after == weights_hash(twin.lightning_module)
    assert ([path.name for path in result.leftovers], result.outstanding) == (["half.ckpt"], [])


def test_a_tainted_parent_is_refused_by_name_until_it_is_rebuilt():
    def family(store, without=()):
        model, trainers = seeded(), []
        for name, ids in (("parent", range(30)), ("child", range(30, 60))):
            L.seed_everything(1, verbose=False)
            trainers.append(trainer(LineageCallback(store, name=name, ids="ids")))
            trainers[-1].fit(model, loader(Rows(ids, without=without)))
        return model, *trainers

    gone = range(8)
    _, parent, child = family("store")
    with pytest.raises(UnlearnError, match="started from the model 'parent'"):
        child.unlearn(gone)
    assert parent.unlearn(gone, model=Net()).outstanding == ["child"]
    assert child.unlearn(gone, model=Net()).weights_after == weights_hash(family("fresh", gone)[0])
    assert [request.status for request in Store("store").requests()] == ["done"]


def test_an_earlier_fit_stays_outstanding_and_loses_its_stored_weights():
    for seed in (0, 1):
        tracked = trainer(LineageCallback("store"))
        tracked.fit(seeded(seed=seed), loader())
    assert tracked.unlearn(GONE).outstanding == ["model@1"]
    with pytest.raises(UnlearnError, match="no longer has the 'weights' file"):
        load("store", Net(), "model@1")
    current = weights_hash(load("store", Net()))
    earlier = trainer(LineageCallback("store", name="model@1"))
    result = earlier.unlearn(GONE, model=Net(), train_dataloaders=loader())
    assert (result.weights_after, result.outstanding) == (
        fresh_hash(loader(Rows(without=GONE))),
        [],
    )
    assert weights_hash(load("store", Net())) == current


def test_a_dry_run_changes_nothing(tmp_path):
    model, tracked = seeded(), trainer(LineageCallback("store"))
    tracked.fit(model, loader())
    tracked.save_checkpoint("saved.ckpt")
    before, weights = folder_content(tmp_path), weights_hash(model)
    plan = tracked.unlearn(GONE, dry_run=True, purge=True)
    assert (plan.status, plan.samples_retrained, plan.receipt) == ("planned", 110, None)
    assert plan.leftovers == [tmp_path / "saved.ckpt"]
    assert (folder_content(tmp_path), weights_hash(model)) == (before, weights)


def test_a_failure_rolls_back_and_the_same_call_finishes():
    model, data, tracked = seeded(), loader(), trainer(LineageCallback("store"))
    tracked.fit(model, data)
    before, data.dataset.forbidden = weights_hash(model), {31}
    with pytest.raises(AssertionError, match="row 31 was read"):
        tracked.unlearn(GONE, waive="rows")
    with pytest.warns(UnlearnWarning, match="still holds 5 erased samples"):
        assert weights_hash(model) == weights_hash(load("store", Net())) == before
    assert [request.status for request in Store("store").requests()] == ["pending"]
    data.dataset.forbidden = set()
    assert tracked.unlearn(GONE).weights_after == fresh_hash(loader(Rows(without=GONE)))
    assert [request.status for request in Store("store").requests()] == ["done"]
    assert tracked.unlearn(GONE).status == "nothing_to_do"


def test_starting_afresh_takes_the_given_module_but_not_tainted_weights():
    model, tracked = seeded(), trainer(LineageCallback("store"))
    tracked.fit(model, loader())
    with pytest.raises(UnlearnError, match="The given weights came from"):
        tracked.unlearn(GONE, method=Retrain(start="given"))
    result = tracked.unlearn(GONE, method=Retrain(start="given"), model=seeded(seed=7))
    assert result.weights_after == fresh_hash(loader(Rows(without=GONE)), make=lambda: Net(7))
    assert not set(GONE) & {i for batch in recorded_batches(Store("store")) for i in batch}
