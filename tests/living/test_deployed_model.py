"""What users deploy: the best checkpoint, and a model in evaluation mode."""

import json

import pytest
import torch
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint

from lightning_unlearn import LineageCallback, load, verify, weights_hash
from tests.models import Net, Rows, loader, seeded, trainer

pytestmark = pytest.mark.filterwarnings("ignore")


def test_the_best_epoch_is_chosen_again_and_named_in_the_receipt():
    def fitted(rows, *callbacks):
        # Any score will do whose best epoch is not the last.
        own = trainer(*callbacks, ModelCheckpoint(monitor="train_loss", mode="max"), max_epochs=6)
        own.fit(seeded(), loader(rows))
        return own

    twin = fitted(Rows(without=[7]))
    best = weights_hash(Net.load_from_checkpoint(twin.checkpoint_callback.best_model_path))
    result = fitted(Rows(), LineageCallback("store")).unlearn([7])
    assert (
        result.weights_best
        == best
        == weights_hash(Net.load_from_checkpoint(result.best_checkpoint))
    )
    assert json.loads(result.receipt.read_text())["models"][0]["weights_best"] == best
    last = weights_hash(twin.lightning_module)
    assert best != last == result.weights_after == weights_hash(load("store", Net()))
    assert verify(result).ok


@pytest.mark.parametrize("is_tracked", [True, False])
def test_the_result_evaluates_and_a_later_fit_trains(is_tracked):
    model, own = seeded(), trainer(LineageCallback("store"))
    model.net[1].eval()
    own.fit(model, loader())
    for erased in (7, 8):
        assert own.unlearn([erased]).model is model
    x = torch.randn(50, 6)
    assert not any(part.training for part in model.modules())
    assert torch.equal(model(x), load("store", Net())(x))
    trainer(*[LineageCallback("store", name="next")] * is_tracked).fit(model, loader())
    assert [part.training for part in model.net] == [True, False, True, True, True]


def test_modes_that_the_user_sets_afterwards_stand():
    model, own = seeded(), trainer(LineageCallback("store"))
    own.fit(model, loader())
    own.unlearn([7])
    model.net[4].train()
    trainer().fit(model, loader())
    assert [part.training for part in model.net] == [False, False, False, False, True]


class Tuned(Net):
    lr = 0.01

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.lr)


@pytest.mark.parametrize("place", [0, 1])
def test_the_learning_rate_is_found_again(place):
    def fitted(rows, *own):
        callbacks = [LearningRateFinder(num_training_steps=25)]
        callbacks[place:place] = own
        used = trainer(*callbacks)
        used.fit(seeded(Tuned), loader(rows))
        return used

    used = fitted(Rows(), LineageCallback("store", ids="ids"))
    assert weights_hash(used.lightning_module) == weights_hash(fitted(Rows()).lightning_module)
    result = used.unlearn([7])
    assert result.weights_after == weights_hash(fitted(Rows(without=[7])).lightning_module)
    given = {"model": Tuned(), "train_dataloaders": loader(Rows(without=[7]))}
    assert verify(result, trainer=used, **given, require=["replay"]).ok
