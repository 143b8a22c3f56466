"""Kills, full disks, rival requests and readers: the store stays whole, and the weights right."""

import hashlib
import resource
import shutil
import signal
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_unlearn import LineageCallback, Store, UnlearnError, load, weights_hash
from lightning_unlearn.sisa import contents as loading
from lightning_unlearn.store.remote import leases
from tests.models import Net, Rows, loader, seeded, trainer
from tests.requests.kills import assert_survives_kills, exit_code, started
from tests.sisa.fresh import fresh_hash, ids_in, sharded

GONE = [3, 17, 40, 41]
SET_UPS = {
    "sisa": lambda *callbacks: sharded(*callbacks),
    "retrain": lambda *callbacks: trainer(LineageCallback("store", ids="ids"), *callbacks),
}


def request(make=sharded, ids=GONE, **options):
    data = loader(Rows(augment=True))
    return make().unlearn(ids, model=Net(), train_dataloaders=data, **options)


def contents(*folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return {hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


@pytest.mark.parametrize("method", SET_UPS)
def test_a_request_killed_at_any_step_is_finished_by_the_same_call(method):
    def outcome(result):
        assert result.status == "done" and weights_hash(result.model) == result.weights_after
        files = contents("store/objects", "saved")
        assert len(fitted - files) >= 2
        return result.weights_after, files

    SET_UPS[method](ModelCheckpoint("saved")).fit(seeded(), loader(Rows(augment=True)))
    fitted = contents("store/objects", "saved")
    assert assert_survives_kills(lambda: request(SET_UPS[method], purge=True), outcome) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_request_killed_in_a_bucket_ends_with_the_bits_of_a_folder(remote, stride):
    def make(*callbacks):
        return sharded(*callbacks, store=remote.url)

    def outcome(result):
        assert result.weights_after == weights_hash(result.model) == in_a_folder.weights_after
        versions = (data for kept in remote.contents("objects/").values() for data in kept)
        assert {hashlib.sha256(data).hexdigest() for data in versions} == contents("store/objects")
        assert not contents("saved") & tainted

    remote.patch.setattr(leases, "SECONDS", 0.5)
    sharded(ModelCheckpoint("saved")).fit(seeded(), loader(Rows(augment=True)))
    gone = ids_in(Store("store").copy_to(remote.url), 1, 1)[:1]
    in_a_folder = request(ids=gone)
    tainted = {hashlib.sha256(path.read_bytes()).hexdigest() for path in in_a_folder.leftovers}
    call = partial(request, make, gone, purge=True)
    assert tainted and assert_survives_kills(call, outcome, stride=stride, remote=remote) >= 2


def test_two_requests_at_once_both_take_effect():
    sharded().fit(seeded(), loader(Rows(augment=True)))
    rivals = [started(request, sharded, ids) for ids in (GONE, [4, 18, 50])]
    assert [exit_code(rival) for rival in rivals] == [0, 0]
    assert weights_hash(load("store", Net())) == fresh_hash([*GONE, 4, 18, 50])
    assert [each.status for each in Store("store").requests()] == ["done", "done"]


@pytest.mark.filterwarnings("ignore:.*still holds")
def test_a_reader_gets_whole_old_or_whole_new_weights(monkeypatch):
    sharded().fit(seeded(), loader(Rows(augment=True)))
    gone = [ids_in(Store("store"), shard)[0] for shard in range(2)]
    old, read_file, reads = weights_hash(load("store", Net())), loading.read_file, count()

    def overtaken(*arguments):
        """A whole request runs after the reader has the first member, and before the second."""
        if next(reads) == 1:
            assert exit_code(started(request, sharded, gone)) == 0
        return read_file(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(loading, "read_file", overtaken)
        new = weights_hash(load("store", Net()))
    assert old != new == fresh_hash(gone)

    rival, seen = started(request), set()
    while rival.is_alive():
        seen.add(weights_hash(load("store", Net())))
        time.sleep(0.02)
    assert new in seen <= {new, fresh_hash(gone + GONE)}


def test_a_reader_can_do_without_the_members_that_are_retraining():
    class Reader(Callback):
        def on_train_start(self, *_):
            served.append(load("store", Net(), without_tainted=True))

    served = []
    sharded(shards=3).fit(seeded(), loader(Rows(augment=True)))
    before = [weights_hash(member) for member in load("store", Net()).members]
    with pytest.warns(match="callbacks is"):
        request(lambda: sharded(Reader(), shards=3), ids_in(Store("store"), 1, 1)[:1])
    assert served[0].shards == [0, 2]
    assert [weights_hash(member) for member in served[0].members] == before[::2]
    assert load("store", Net(), without_tainted=True).shards == [0, 1, 2]


def on_a_full_disk(limit, action):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(UnlearnError, match="Free some disk space"):
        action()


class Wide(Net):
    """Its files outgrow the ledger."""

    def __init__(self):
        super().__init__()
        self.net[4] = torch.nn.Sequential(torch.nn.Linear(8, 9000), torch.nn.Linear(9000, 3))


@pytest.mark.parametrize("limit", [0, 300_000])
@pytest.mark.parametrize("method", SET_UPS)
def test_a_full_disk_loses_nothing(method, limit):
    def call():
        return SET_UPS[method]().unlearn(GONE, model=Wide(), train_dataloaders=loader())

    SET_UPS[method]().fit(seeded(Wide), loader())
    before = contents("store/objects")
    assert exit_code(started(on_a_full_disk, limit, call)) == 0
    assert contents("store/objects") == before
    assert [each.status for each in Store("store").requests()] == ["pending"] * bool(limit)
    after = call().weights_after
    shutil.rmtree("store")
    SET_UPS[method]().fit(fresh := seeded(Wide), loader(Rows(without=GONE)))
    assert after == weights_hash(fresh)


def test_a_fit_that_cannot_store_its_weights_has_still_recorded_its_batches():
    class FillDisk(Callback):
        def on_train_end(self, *_):
            shutil.rmtree("store/objects")
            Path("store/objects").touch()

    with pytest.raises(UnlearnError, match="could not be written"):
        SET_UPS["retrain"](FillDisk()).fit(seeded(), loader())
    assert {exposure.verdict for exposure in Store("store").trace(range(60))} == {"trained"}


def test_a_last_batch_of_one_row_is_explained_and_the_mend_works():
    own = SET_UPS["retrain"]()
    own.fit(seeded(), loader())
    with pytest.raises(UnlearnError, match="batch of one"):
        own.unlearn(GONE[:3])
    mended = own.unlearn(GONE[:3], train_dataloaders=loader(drop_last=True), waive=["settings"])
    assert mended.status == "done"
