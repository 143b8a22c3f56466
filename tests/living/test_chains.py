"""A request redoes a chain of fits from the first that saw the row."""

from pathlib import Path

import lightning as L
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_unlearn import (
    LineageCallback,
    Recipe,
    Setup,
    Store,
    UnlearnError,
    verify,
    weights_hash,
)
from tests.models import Net, Rows, loader, trainer

pytestmark = pytest.mark.filterwarnings("ignore")
WEEKS = [range(24), range(24, 48), range(48, 72)]
BATCH_SIZES = [8, 6, 12]
EVERYTHING = range(72)


def net():
    return Net(schedule=False)


def week(number, gone):
    rows = Rows(WEEKS[number], without=gone, augment=True)
    return loader(rows, batch_size=BATCH_SIZES[number])


def callbacks(store):
    return [LineageCallback(store, ids="ids")] if store else []


def resumed(store, gone=(), saver=None):
    """Each week is a new process that resumes the last one's checkpoint."""
    path = None
    for number in range(3):
        L.seed_everything(number, verbose=False)
        savers = [ModelCheckpoint(f"{store}-{number}", **saver)] if saver is not None else []
        model, own = net(), trainer(*callbacks(store), *savers, max_epochs=2 * number + 2)
        own.fit(model, week(number, gone), ckpt_path=path)
        if savers:
            path = savers[0].best_model_path
        else:
            own.save_checkpoint(path := f"{store}-{number}.ckpt")
    return model, own


def same_trainer(store, gone=()):
    L.seed_everything(0, verbose=False)
    model, own = net(), trainer(*callbacks(store))
    for number in range(3):
        own.fit_loop.max_epochs = 2 * number + 2
        L.seed_everything(number, verbose=False)
        own.fit(model, week(number, gone))
    return model, own


def warm_started(store, gone=()):
    model = net()
    for number in range(3):
        L.seed_everything(number, verbose=False)
        own = trainer(*callbacks(store), max_epochs=number + 1)
        own.fit(model, week(number, gone))
    return model, own


CHAINS = {
    "saved after the fit": resumed,
    "saved at an epoch's end": lambda *given: resumed(*given, saver={}),
    "same Trainer": same_trainer,
    "warm start": warm_started,
}


def all_rows(gone=()):
    return loader(Rows(EVERYTHING, without=gone, augment=True), batch_size=BATCH_SIZES[-1])


@pytest.mark.parametrize("chain", CHAINS)
def test_each_request_equals_the_chain_without_its_rows(chain):
    _, own = CHAINS[chain]("store")
    last = own.unlearn([50])
    assert last.weights_after == weights_hash(CHAINS[chain](None, [50])[0])
    assert last.samples_retrained <= 3 * len(WEEKS[2])

    with pytest.raises(UnlearnError, match=r"rows of (segment 2 of 3|.* 'model@2') are missing"):
        own.unlearn([30])
    assert [request.status for request in Store("store").requests()] == ["done"]
    planned = own.unlearn([30], train_dataloaders=all_rows(), dry_run=True)
    middle = own.unlearn([30], train_dataloaders=all_rows())
    assert middle.weights_after == weights_hash(CHAINS[chain](None, [50, 30])[0])
    assert planned.samples_retrained == pytest.approx(middle.samples_retrained, rel=0.1)

    anew = trainer(*callbacks("store"), max_epochs=own.max_epochs)
    first = anew.unlearn([3], model=net(), train_dataloaders=all_rows([3, 30, 50]))
    assert weights_hash(first.model) == weights_hash(CHAINS[chain](None, [50, 30, 3])[0])
    assert first.samples_retrained > middle.samples_retrained > last.samples_retrained
    assert {request.status for request in Store("store").requests()} == {"done"}
    assert {exposure.verdict for exposure in Store("store").trace([3, 30, 50])} == {"clean"}
    given = {"model": net(), "train_dataloaders": all_rows([3, 30, 50]), "require": ["replay"]}
    assert verify(
        first, trainer=trainer(*callbacks("store"), max_epochs=own.max_epochs), **given
    ).ok


def test_a_fit_that_crashed_is_redone_up_to_its_checkpoint():
    class Crash(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if (trainer.current_epoch, index) == (2, 1):
                raise ZeroDivisionError

    def chain(store, gone=()):
        L.seed_everything(0, verbose=False)
        saver, data = ModelCheckpoint(f"saved-{store}"), loader(Rows(without=gone))
        with pytest.raises(ZeroDivisionError):
            trainer(*callbacks(store), saver, Crash(), max_epochs=4).fit(net(), data)
        L.seed_everything(0, verbose=False)
        model, own = net(), trainer(*callbacks(store), max_epochs=4)
        own.fit(model, data, ckpt_path=saver.best_model_path)
        return model, own

    assert chain("store")[1].unlearn([3]).weights_after == weights_hash(chain(None, [3])[0])


def test_no_checkpoint_that_saw_the_row_stays_in_the_store():
    def resume_files():
        return {file for role, file in Store("store").models()[0].files.items() if "resume" in role}

    _, own = resumed("store")
    before = resume_files()
    own.unlearn([3], train_dataloaders=all_rows())
    assert len(before) == len(resume_files()) == 2
    assert before.isdisjoint(path.stem for path in Path("store/objects").iterdir())


def test_a_recipe_builds_each_segment():
    def recipe(run):
        L.seed_everything(run.segment, verbose=False)
        ids = [*WEEKS[run.segment]]
        gone = [i for i, kept in zip(ids, run.keeps(ids), strict=True) if not kept]
        own = trainer(LineageCallback(run.store, ids="ids"), max_epochs=run.segment + 1)
        return Setup(own, net(), week(run.segment, gone))

    def chain(gone):
        weights = None
        for number in range(3):
            L.seed_everything(number, verbose=False)
            model = net()
            model.load_state_dict(weights or model.state_dict())
            trainer(max_epochs=number + 1).fit(model, week(number, gone))
            weights = model.state_dict()
        return weights_hash(model)

    own = Recipe(recipe, "store")
    for number in range(3):
        setup = own.fit(warm_start=number > 0)
    assert weights_hash(setup.model) == chain([])
    result = own.unlearn([30])
    assert (result.weights_after, result.isolation, result.outstanding) == (
        chain([30]),
        "checked",
        [],
    )
    assert own.verify(result, require=["replay"]).ok
    assert own.unlearn([3, 50]).weights_after == chain([3, 30, 50])


def test_a_resume_from_the_best_checkpoint_chooses_again():
    class Scored(Net):
        """Its best epoch is the second with 60 rows, and the first with fewer."""

        def on_train_epoch_end(self):
            best = len(self.trainer.train_dataloader.sampler) // 60
            self.log("score", float(abs(self.current_epoch - best)))

    def chain(store, gone=()):
        checkpoint = None
        for epochs in (3, 4):
            saver = ModelCheckpoint(f"saved-{store}-{epochs}", monitor="score")
            own = trainer(*callbacks(store), saver, max_epochs=epochs)
            L.seed_everything(0, verbose=False)
            own.fit(Scored(schedule=False), loader(Rows(without=gone)), ckpt_path=checkpoint)
            checkpoint = saver.best_model_path
        return own

    own = chain("store")
    result = own.unlearn([3])
    assert result.weights_after == weights_hash(chain(None, [3]).lightning_module)
    given = {"model": Scored(schedule=False), "train_dataloaders": loader(Rows(without=[3]))}
    assert verify(result, trainer=own, **given, require=["replay"]).ok
