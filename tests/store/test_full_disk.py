"""The disk fills up at each write in turn: the error is clear, and the same call then finishes."""

import errno
import os
import shutil
import sqlite3
import stat
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lightning_unlearn import LineageCallback, Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn.cli import app
from lightning_unlearn.store.files import atomic_replacement, write_atomically
from tests.cli.test_commands import interrupted_request, receipt_of
from tests.models import Net, Rows, loader, seeded, trainer
from tests.sisa.fresh import sharded
from tests.store.building import record_fit

GONE = [3, 17, 40, 41]
SET_UPS = {
    "retrain": lambda: trainer(LineageCallback("store", ids="ids"), max_epochs=1),
    "sisa": lambda: sharded(shards=2, slices=1, flags={"max_epochs": 1}),
}
WRITES = {"os.mkdir", "os.rename", "os.chmod", "os.link", "os.symlink", "os.truncate"}


class Disk:
    """Counts writes, and is full from one of them on. Files can still be deleted after that.

    An audit hook cannot be removed, so this is for a process of its own.
    """

    def __init__(self):
        self.room = None
        sys.addaudithook(self.audit)
        fsync, connect, disk = os.fsync, sqlite3.connect, self

        class Connection(sqlite3.Connection):
            def execute(self, statement, *parameters):
                if statement == "COMMIT" and Path("store/ledger.sqlite-journal").exists():
                    full = sqlite3.OperationalError("database or disk is full")
                    full.sqlite_errorname = "SQLITE_FULL"
                    disk.write(full)
                return super().execute(statement, *parameters)

        os.fsync = lambda descriptor: self.write() or fsync(descriptor)
        sqlite3.connect = lambda *args, **options: connect(*args, factory=Connection, **options)

    def audit(self, event, arguments):
        if self.room is None or "__pycache__" in str(arguments[:1]):
            return
        if event == "open":
            writes = arguments[2] & (os.O_WRONLY | os.O_RDWR) and arguments[0] != os.devnull
        else:
            writes = event in WRITES or (event == "os.remove" and self.room >= 0)
        if writes:
            self.write()

    def write(self, error=None):
        if self.room is not None:
            self.room -= 1
            if self.room < 0:
                raise error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fills_up(self, room, action):
        """Whether ``action`` needed more than ``room`` writes."""
        self.room = room
        try:
            action()
        except UnlearnError as error:
            assert self.room < 0 and "Free some disk space" in str(error), error
        finally:
            left, self.room = self.room, None
        return left < 0


def stored_weights():
    return weights_hash(load("store", Net()))


def fill_at_each_write(method, stage, stride):
    def fit(without=()):
        SET_UPS[method]().fit(seeded(), loader(Rows(without=without)))

    def request():
        SET_UPS[method]().unlearn(GONE, model=Net(), train_dataloaders=loader())

    fit(GONE if stage == "request" else ())
    expected = stored_weights()
    shutil.rmtree("store")
    if stage == "request":
        fit()
        shutil.move("store", "fitted")
    disk, action = Disk(), {"fit": fit, "request": request}[stage]
    for room in count(step=stride):
        shutil.rmtree("store", ignore_errors=True)
        if stage == "request":
            shutil.copytree("fitted", "store")
        if not disk.fills_up(room, action):
            break
        action()
        assert stored_weights() == expected
        assert not list(Path().rglob("*.partial"))
        if stage == "request":
            [served] = Store("store").requests()
            assert served.status == "done" and verify(served.receipts[-1]).ok
    return room


@pytest.mark.parametrize("stage", ["fit", "request"])
@pytest.mark.parametrize("method", SET_UPS)
@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_a_disk_that_fills_up_at_any_write(method, stage, stride):
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        assert child.submit(fill_at_each_write, method, stage, stride).result() > 20


def fill_at_each_write_of_a_command(*arguments):
    def command():
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        if result.exit_code:
            raise UnlearnError(result.stderr)

    store = Store("whole", create=True)
    record_fit(store, "base", ["007", "2"])
    receipt_of(store)
    interrupted_request(store, ["2"])
    disk = Disk()
    for room in count():
        shutil.rmtree("store", ignore_errors=True)
        shutil.copytree("whole", "store")
        if not disk.fills_up(room, command):
            break
        assert len(Store("store").requests()) == 2
        # The store's files go after the retirement is recorded, so that may have happened.
        was_retired = Store("store").lineage.find("base") is None
        with pytest.raises(UnlearnError, match="no model") if was_retired else nullcontext():
            command()
        named = {digest for model in Store("store").models() for digest in model.files.values()}
        assert {path.stem for path in Path("store/objects").iterdir()} == named
    return room


@pytest.mark.parametrize(
    "command", ["cancel 2", "readmit 2 --reason consent", "retire base", "report -o new/r.html"]
)
def test_a_disk_that_fills_up_during_a_command(command):
    arguments = [*command.split(), "--store", "store"]
    with ProcessPoolExecutor(1, get_context("fork")) as child:
        assert child.submit(fill_at_each_write_of_a_command, *arguments).result() > 1


@pytest.mark.parametrize(("number", "works"), [(errno.EINVAL, True), (errno.EIO, False)])
def test_a_folder_that_cannot_be_synced(monkeypatch, number, works):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    if works:
        assert Store("store", create=True).models() == []
    else:
        with pytest.raises(UnlearnError, match=r"Input/output error\)\. Check the path, its disk"):
            Store("store", create=True)


def test_a_replaced_file_keeps_its_permissions_and_survives_a_failure():
    path = Path("private.txt")
    write_atomically(path, b"first", mode=0o600)
    write_atomically(path, b"second")
    with pytest.raises(KeyboardInterrupt), atomic_replacement(path) as draft:
        draft.write_bytes(b"thi")
        raise KeyboardInterrupt
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"second", 0o600)
    assert list(Path().iterdir()) == [path]
