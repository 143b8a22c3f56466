"""Loaders that save their place, so that a fit can resume in the middle of an epoch."""

import inspect

import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_unlearn import LineageCallback, Store, weights_hash
from lightning_unlearn._data.wrappers import Forwarding
from tests.models import Net, Rows, recorded_batches, seeded, trainer

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
GONE = [3, 17, 40]
pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|is not empty|Leaving 3 erased rows)")


def resumed(folder, *callbacks, without=(), **options):
    for checkpoint in (None, f"{folder}/step=3.ckpt"):
        saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=3, save_top_k=-1)
        module = seeded(Net, schedule=False)
        data = StatefulDataLoader(Rows(without=without), batch_size=10, **options)
        trainer(saving, *[make() for make in callbacks]).fit(module, data, ckpt_path=checkpoint)
    return module


def lineage():
    return LineageCallback("store", ids="ids")


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "num_workers": 1}])
def test_a_resumed_fit_takes_the_batches_that_it_takes_untracked(options):
    plain, tracked = resumed("plain", **options), resumed("tracked", lineage, **options)
    assert tracked.trained_on == plain.trained_on
    assert len(plain.trained_on) == 9
    assert weights_hash(tracked) == weights_hash(plain)
    assert recorded_batches(Store("store"))[-9:] == plain.trained_on


def test_erased_rows_leave_the_order_and_the_saved_place_of_data_that_lacks_them():
    fitted = trainer(lineage())
    fitted.fit(seeded(), StatefulDataLoader(Rows(), batch_size=10, shuffle=True))
    result = fitted.unlearn(GONE)
    twin = seeded()
    trainer().fit(twin, StatefulDataLoader(Rows(without=GONE), batch_size=10, shuffle=True))
    assert result.weights_after == weights_hash(twin)

    later, plain = (
        resumed("later", lineage, shuffle=True),
        resumed("plain", without=GONE, shuffle=True),
    )
    assert later.trained_on == plain.trained_on


def test_a_stand_in_shows_its_state_methods_to_a_static_lookup():
    data = StatefulDataLoader(Rows())
    assert inspect.getattr_static(Forwarding(data), "load_state_dict") == data.load_state_dict
    assert not hasattr(Forwarding(Rows()), "state_dict")
