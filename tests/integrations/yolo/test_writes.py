"""A full disk is a clear error that loses nothing, and a replaced file reaches the disk first."""

import builtins
import errno
import io
import os
import shutil
import sys
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from lightning_unlearn import UnlearnError
from lightning_unlearn.integrations.yolo._datasets import copier, layout
from tests.integrations.yolo.making import dataset, digest, holders, train, verdicts, write

ERASED = "train2.jpg"


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def disk_with_room_for(files):
    """After so many new files, folders and links, every further one fails."""
    made = count()

    def limited(function, creates):
        def call(*arguments, **keywords):
            if creates(*arguments, **keywords) and next(made) >= files:
                no_space()
            return function(*arguments, **keywords)

        return call

    def writes(_, mode="r", *arguments, **keywords):
        return mode[0] in "wxa"

    with pytest.MonkeyPatch.context() as patch:
        for module, name, creates in (
            (builtins, "open", writes),
            (io, "open", writes),
            (
                os,
                "open",
                lambda path, flags, *a, **k: flags & os.O_CREAT and not os.path.exists(path),
            ),
            (os, "mkdir", lambda path, *a, **k: not os.path.exists(path)),
            (os, "link", lambda *a, **k: True),
            (os, "symlink", lambda *a, **k: True),
        ):
            patch.setattr(module, name, limited(getattr(module, name), creates))
        yield


def repeated_with_more_room(step):
    """Every attempt but the last finds the disk full, one write later than the one before."""
    for room in range(100):
        try:
            with disk_with_room_for(room):
                result = step()
        except UnlearnError as error:
            if "No space left" not in str(error):
                raise
        else:
            assert room > 2
            return result
    raise AssertionError("The step never succeeded.")


@pytest.mark.parametrize("packed", [False, True])
def test_a_full_disk_is_explained_at_each_write_of_a_version(packed, project, monkeypatch):
    if packed:
        for module in (copier, layout):
            monkeypatch.setattr(module, "LARGE_SPLIT", 1)
    data, erased = dataset("d", train=3, val=1), digest(Path("d/images/train", ERASED))
    first = repeated_with_more_room(lambda: project.version(data))
    assert repeated_with_more_room(lambda: first.data_yaml).is_file()
    second = repeated_with_more_room(lambda: first.without([erased]))
    assert second.splits == {"train": 2, "val": 1}
    assert [version.check() for version in project.versions()] == [[], []]


def test_a_disk_that_fills_during_a_retraining_leaves_the_request_pending(project, ultralytics):
    train(project, "m", dataset("d"))
    with pytest.raises(UnlearnError, match=r"m-v2 could not be written.*Free some disk space"):
        project.unlearn(ERASED, callbacks={"on_train_epoch_end": no_space})
    assert project.store.requests()[0].status == "pending"
    assert os.listdir("runs") == ["m"]
    with pytest.raises(FileNotFoundError):
        project.unlearn(ERASED, callbacks={"on_train_start": lambda _: os.stat("my own mistake")})
    assert project.unlearn(ERASED).status == "done"
    assert verdicts(project, ERASED) == {"m": "clean"}


def test_without_ultralytics_a_request_is_planned_but_not_begun(project, ultralytics, monkeypatch):
    train(project, "m", dataset("d"))
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    assert project.unlearn(ERASED, dry_run=True).models == {"m": None}
    with pytest.raises(UnlearnError, match="'yolo' extra"):
        project.unlearn(ERASED)
    assert (project.store.requests(), len(project.versions())) == ([], 1)


def test_a_users_list_and_the_parts_are_synced_before_they_replace_a_file(project, monkeypatch):
    dataset("d")
    listed = write("d/train.txt", "./images/train/train1.jpg\n./images/train/train2.jpg\n")
    listed.chmod(0o640)
    mode, synced, fsync = listed.stat().st_mode, set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.add(os.fstat(file).st_ino), fsync(file)))
    project.version(write("d/data.yaml", "train: train.txt\nval: images/val\nnc: 2"))
    project.unlearn(ERASED, purge=True)
    assert (listed.read_text(), listed.stat().st_mode) == ("./images/train/train1.jpg\n", mode)
    parts = list(Path("store/yolo/parts").glob("*.json"))
    assert parts
    assert {path.stat().st_ino for path in (listed, *parts)} <= synced


def test_a_purge_reaches_a_half_written_part(project):
    project.version(dataset("d"))
    [part] = [path for path in holders(b"train2.jpg", "store") if path.suffix == ".json"]
    shutil.copy(part, f"{part}.0123abcd.partial")
    project.unlearn(ERASED, purge=True)
    assert holders(b"train2.") == []
