"""A fit keeps the stages that an interrupted one finished, or that new rows leave alone."""

import os
import signal
from multiprocessing import get_context

import pytest
from lightning import Callback

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, weights_hash
from lightning_unlearn.requests import open_request
from tests.models import Net, Rows, loader, seeded
from tests.sisa.fresh import fresh_hash, ids_in, sharded


class Stages(Callback):
    """Counts on the class, since each stage gets the callback as it was at the start."""

    begun, fatal = 0, None

    def on_train_start(self, *_):
        Stages.begun += 1
        if Stages.begun == Stages.fatal:
            os.kill(os.getpid(), signal.SIGKILL)


def fit(model=None, rows=None, fatal=None, **options):
    """The model, and how many stages were trained for it."""
    Stages.begun, Stages.fatal, model = 0, fatal, model or seeded()
    sharded(Stages(), shards=3, **options).fit(model, loader(rows or Rows(augment=True)))
    return model, Stages.begun


def killed_in_the_fourth_stage():
    process = get_context("fork").Process(target=fit, kwargs={"fatal": 4})
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL


def test_the_same_script_resumes_after_the_last_finished_stage():
    killed_in_the_fourth_stage()
    with pytest.warns(UnlearnWarning, match="Resuming .* after 3 stages"):
        model, trained = fit()
    assert (trained, weights_hash(model)) == (3, fresh_hash([], shards=3))
    assert [model.state for model in Store("store").models()] == ["current"]
    assert fit()[1] == 6


class Edited(Net):
    def loss(self, batch):
        return 2 * super().loss(batch)


class Relabelled(Rows):
    def __getitem__(self, index):
        x, label, number = super().__getitem__(index)
        return x, (label + 1) % 3, number


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"model": Net(seed=1)}, "the starting weights"),
        (lambda: {"model": Edited()}, "the module's code"),
        (lambda: {"rows": Relabelled(augment=True)}, "the rows"),
        (lambda: {"flags": {"gradient_clip_val": 0.1}}, "the Trainer's settings"),
    ],
)
def test_a_changed_script_starts_again(changes, cause):
    killed_in_the_fourth_stage()
    with pytest.warns(UnlearnWarning, match=f"not resumed.*{cause}"):
        assert fit(**changes())[1] == 6


def test_an_erasure_between_the_crash_and_the_resume_is_honoured():
    killed_in_the_fourth_stage()
    gone = ids_in(Store("store"), 0, 1)[:2]
    with open_request(Store("store"), gone) as cycle:
        cycle.finish()
    with pytest.warns(UnlearnWarning):
        model, trained = fit(rows=Rows(augment=True, forbidden=gone))
    assert (trained, weights_hash(model)) == (4, fresh_hash(gone, shards=3))
    assert Store("store").requests()[0].status == "done"


def test_new_rows_train_only_their_shards_and_can_be_erased_like_the_rest():
    fit()
    grown = Rows(range(61), augment=True)
    model, trained = fit(Net(seed=9), grown, reuse="unchanged")
    [new] = [seen for seen in Store("store").trace([60]) if seen.model == "model"]
    assert trained == 2 - new.slice
    assert weights_hash(model) == fresh_hash(None, data=[loader(grown)], shards=3)

    remaining = loader(Rows(range(61), without=[5, 60], augment=True))
    result = sharded(Stages(), shards=3).unlearn([5, 60], model=Net(), train_dataloaders=remaining)
    assert result.weights_after == fresh_hash(None, data=[remaining], shards=3)
    assert result.outstanding == ["model@1"]


def test_new_rows_are_refused_with_other_settings():
    fit()
    with pytest.raises(UnlearnError, match=r"cannot build on 'model'.*the sharding"):
        fit(rows=Rows(range(61), augment=True), reuse="unchanged", seed=1)
    with pytest.raises(UnlearnError, match="reuse=True is not an option"):
        fit(reuse=True)
