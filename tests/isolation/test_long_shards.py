"""Where only a part of the kept training is replayed, and a habit acts late or on few rows."""

import lightning as L
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import MultiStepLR

from tests.isolation import habits
from tests.isolation.script import Script, rows_of_stage, two_slices

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")


class Data(L.LightningDataModule):
    def __init__(self, loader, weights):
        super().__init__()
        self.loader, self.weights = loader, weights

    def train_dataloader(self):
        return self.loader


def many_steps(draft):
    draft.loading["batch_size"], draft.flags["max_epochs"] = 1, 4
    two_slices(draft)


def _weigh_the_last_epoch(draft, weights_of):
    @draft.override
    class Methods:
        def training_step(self, batch, index):
            weights = weights_of(self) if self.current_epoch == 3 else None
            return cross_entropy(self(batch[0]), batch[1], weights, reduction="sum")


def in_a_private_attribute(draft):
    draft.model._weights = draft.shares()
    _weigh_the_last_epoch(draft, lambda module: module._weights)


def on_the_datamodule(draft):
    draft.datamodule = Data(draft.loader(), draft.shares())
    _weigh_the_last_epoch(draft, lambda module: module.trainer.datamodule.weights)


def in_a_scheduler(draft):
    draft.datamodule = Data(draft.loader(), None)

    @draft.override
    class Methods:
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            factor = 10 / len(self.trainer.datamodule.loader.dataset)
            return [optimizer], [MultiStepLR(optimizer, [3], factor)]


@pytest.mark.parametrize(
    "habit",
    [in_a_private_attribute, on_the_datamodule, in_a_scheduler],
    ids=habits.name_of,
)
def test_a_value_that_acts_only_in_the_last_epoch(habit):
    script = Script("sisa", (many_steps, habit))
    script.fit()
    erased = rows_of_stage(script, 0, 1)[:1]
    result = script.recipe().unlearn(erased)
    assert (result.isolation, result.weights_after) == ("checked", script.twin(erased))


def test_a_control_with_many_steps_keeps_its_other_shards():
    script = Script("sisa", (many_steps, habits.dropout))
    script.fit()
    erased = rows_of_stage(script, 0, 1)[:1]
    result = script.rebuilt(erased)
    assert (result.isolation, result.weights_after) == ("checked", script.twin(erased))
    assert result.shards == [0]


def four_shards(draft):
    draft.sharding = {"shards": 4, "slices": 1}


def test_a_change_to_one_row_in_any_other_shard():
    script = Script("sisa", (four_shards, habits.household_weights))
    script.fit()
    shard_of = {row: shard for shard in range(4) for row in rows_of_stage(script, shard, 0)}
    erased = next(row for row in script.rows if (shard_of[row], shard_of[row ^ 1]) == (0, 1))
    result = script.rebuilt([erased])
    assert (result.isolation, result.weights_after) == ("checked", script.twin([erased]))
