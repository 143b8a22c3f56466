"""References repeat the recorded training with other seeds, and leave no trace."""

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lightning_unlearn import LineageCallback, SISACallback, UnlearnError, weights_hash
from lightning_unlearn.audit import retrain_references
from lightning_unlearn.audit.rehearsal import independent_seeds
from tests.models import Net, Rows, folder_content, loader, seeded, trainer

ROWS, GONE = range(24), [3, 4, 20]


def fitted(callback, *others, rows=None, model=None, **flags):
    tracked = trainer(callback, *others, **flags)
    tracked.fit(model or seeded(), loader(rows or Rows(ROWS, augment=True)))
    return tracked


def by_hand(seed, start=0):
    """Plain Lightning, on data that lacks the rows."""
    model, plain = Net(start), trainer()
    L.seed_everything(seed, verbose=False)
    plain.fit(model, loader(Rows(ROWS, without=GONE, augment=True)))
    return weights_hash(model)


def test_each_equals_a_plain_fit_with_its_seed_and_nothing_else_changes(tmp_path):
    rows = Rows(ROWS, augment=True)
    tracked = fitted(LineageCallback("store"), ModelCheckpoint(), rows=rows, logger=CSVLogger("."))
    result = tracked.unlearn(GONE[:2])
    rows.forbidden = set(GONE)

    def state():
        return folder_content(tmp_path), weights_hash(result.model), torch.get_rng_state().tolist()

    before = state()
    references = retrain_references(tracked, GONE[2], count=2, seed=5)
    assert state() == before
    assert [weights_hash(each) for each in references] == [*map(by_hand, independent_seeds(5, 2))]
    assert not any(each.training for each in references)


def test_in_a_new_process_by_subject_and_with_new_starting_weights():
    def callback(ids):
        owners = ["ann" if number in GONE else f"user {number}" for number in ids]
        return LineageCallback("store", ids="ids", subjects=owners)

    fitted(callback(ROWS))
    rows = Rows(ROWS, without=GONE, augment=True)
    [reference] = retrain_references(
        trainer(callback(rows.ids)),
        subjects="ann",
        count=1,
        start=lambda: Net(7),
        model=Net(1),
        train_dataloaders=loader(rows),
    )
    assert weights_hash(reference) == by_hand(*independent_seeds(0, 1), start=7)


def test_after_sisa_each_is_an_ensemble_without_the_rows(tmp_path):
    rows, model = Rows(range(40)), seeded()
    tracked = fitted(SISACallback("store", shards=2, slices=2), rows=rows, model=model)
    result = tracked.unlearn(GONE)
    rows.forbidden, before = set(GONE), folder_content(tmp_path)
    references = retrain_references(tracked, count=2)
    assert folder_content(tmp_path) == before
    assert weights_hash(model) == result.weights_after
    members = [member for each in (result.model, *references) for member in each.members]
    assert len(set(map(weights_hash, members))) == 6
    steps = [int(member.net[1].num_batches_tracked) for member in members]
    assert steps == steps[:2] * 3


def test_training_without_chance_gives_one_reference_and_says_so():
    model = seeded()
    model.net[3].p = 0
    tracked = trainer(LineageCallback("store"))
    tracked.fit(model, loader(Rows(ROWS), shuffle=False))
    with pytest.warns(UserWarning, match="only one reference"):
        assert len(retrain_references(tracked, GONE)) == 1


def test_bad_input():
    tracked = fitted(LineageCallback("store"))
    for arguments, message in [
        ({"ids": ()}, "Nothing is erased"),
        ({"ids": [99]}, "99"),
        ({"count": 0}, "count=0"),
        ({"seed": -1}, "seed=-1"),
        ({"start": Net()}, "start= is a Net"),
        ({"train_dataloaders": loader(Rows(ROWS), batch_size=5)}, "batch_size"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            retrain_references(tracked, **{"ids": GONE} | arguments)
    other = trainer(LineageCallback("store"), max_epochs=9)
    with pytest.raises(UnlearnError, match="max_epochs"):
        retrain_references(other, GONE, model=Net(), train_dataloaders=loader(Rows(ROWS)))
    with pytest.raises(UnlearnError, match="store"):
        retrain_references(trainer(), GONE, model=Net())
