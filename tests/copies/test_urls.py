"""Checkpoints at URLs, and those that are written in the background."""

import secrets
import threading
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_unlearn import LineageCallback, Store, UnlearnError, UnlearnWarning, verify
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store.urls import without_credentials
from tests.models import Net, folder_content, loader, seeded, trainer

pytestmark = pytest.mark.xdist_group("copies")
MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def folder():
    url = f"memory://{secrets.token_hex(4)}"
    yield url
    for path in MEMORY.find(url):
        MEMORY.rm_file(path)


def fitted(*callbacks, **flags):
    own = trainer(LineageCallback("store"), *callbacks, **flags)
    own.fit(seeded(), loader(batch_size=30))
    return own


def test_only_a_remote_purge_deletes_remote_files_and_only_the_recorded_bytes(folder):
    saver = ModelCheckpoint(folder, "{epoch}[1]", monitor="train_loss", save_top_k=-1)
    own, local = fitted(saver), Path("local.ckpt").resolve()
    own.save_checkpoint(local)
    intact, rewritten = (f"{folder}/epoch={epoch}[1].ckpt" for epoch in (0, 1))
    pruned = MEMORY.cat_file(rewritten)[::-1]
    MEMORY.pipe_file(rewritten, pruned)
    MEMORY.pipe_file(f"{folder}/epoch=01.ckpt", b"what a pattern would match")

    planned = own.unlearn(3, dry_run=True, purge_remote=True)
    assert planned.leftovers == [local, intact, rewritten]
    assert planned.remote == [intact, rewritten] and "purge_remote=True" in str(planned)
    result = own.unlearn(3, purge=True)
    assert (result.purged, result.leftovers) == ([local], [intact, rewritten])
    assert result.best_checkpoint.startswith(f"{folder}/request-1/")
    before = set(MEMORY.find(folder))

    with pytest.warns(UnlearnWarning, match="not the recorded ones"):
        result = own.unlearn(3, purge_remote=True)
    assert (result.purged, result.leftovers) == ([intact], [rewritten])
    assert set(MEMORY.find(folder)) == before - {MEMORY._strip_protocol(intact)}
    assert MEMORY.cat_file(rewritten) == pruned
    receipt = read_receipt(result.receipt)
    assert len(receipt["purged"]["user_files"]) == len(receipt["leftovers"]) == 1
    assert verify(result.receipt).ok

    MEMORY.rm_file(rewritten)
    assert own.unlearn(3).leftovers == [rewritten]
    assert own.unlearn(3, purge_remote=True).leftovers == own.unlearn(3).leftovers == []


def test_files_that_lightning_removed_or_a_clean_model_replaced_are_not_listed(folder):
    own = fitted(ModelCheckpoint(folder, save_last=True), max_epochs=3)
    kept, last = f"{folder}/epoch=2-step=6.ckpt", f"{folder}/last.ckpt"
    assert own.unlearn(3).leftovers == [kept, last]
    own.save_checkpoint(last)
    result = own.unlearn(3, purge_remote=True)
    assert (result.purged, result.leftovers, MEMORY.exists(last)) == ([kept], [], True)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://KEY:se/cr@et@bucket/a.ckpt", "s3://bucket/a.ckpt"),
        ("https://token@host:5000/a@b", "https://host:5000/a@b"),
        ("az://box/a.ckpt?sv=1&sig=secret", "az://box/a.ckpt"),
        ("postgresql+psycopg2://ann:secret@db:5432/runs", "postgresql+psycopg2://db:5432/runs"),
        ("abfs://box@account.dfs.core.windows.net/a", None),
        ("hf://ann/model@main/a.ckpt", None),
        ("s3://bucket/12:30@home/epoch=1?.ckpt", None),
    ],
)
def test_credentials_are_taken_out_of_a_url_and_nothing_else_is(url, shown):
    assert without_credentials(url) == (shown or url)


class Guarded(MemoryFileSystem):
    """A storage with a password in its URLs, whose errors quote it."""

    protocol, is_locked = "guarded", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("@")[2])

    def rm_file(self, path):
        if Guarded.is_locked:
            raise PermissionError("ann:hunter2 may not delete")
        super().rm_file(path)


def test_a_storage_that_refuses_leaves_the_file_listed_and_no_credential_anywhere(monkeypatch):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    own = fitted()
    own.save_checkpoint("guarded://ann:hunter2@host/a.ckpt")
    with monkeypatch.context() as patch, pytest.warns(UnlearnWarning, match="PermissionError"):
        patch.setattr(Guarded, "is_locked", True)
        result = own.unlearn(3, purge_remote=True)
    assert (result.status, result.leftovers) == ("done", ["guarded://host/a.ckpt"])
    with pytest.raises(UnlearnError, match=r"guarded://host/a\.ckpt came from") as refusal:
        own.validate(Net(), loader(), ckpt_path="guarded://ann:hunter2@host/a.ckpt")
    assert "hunter2" not in f"{result} {refusal.value} {folder_content(Path('store'))}"
    with pytest.warns(UnlearnWarning, match="may keep deleted files"):
        assert own.unlearn(3, purge_remote=True).purged == ["guarded://host/a.ckpt"]


def versions(s3, bucket):
    listed = s3.call_s3("list_object_versions", Bucket=bucket).get("Versions", ())
    return sorted(version["Key"] for version in listed)


@pytest.mark.slow
def test_a_versioned_bucket_loses_every_tainted_version_and_no_other(s3, bucket):
    s3.make_bucket_versioned(bucket)
    own = fitted(ModelCheckpoint(f"s3://{bucket}", "{epoch}", save_last=True))
    s3.pipe_file(f"{bucket}/last.ckpt.txt", b"a neighbour")
    tainted = [f"s3://{bucket}/{name}.ckpt" for name in ("epoch=0", "epoch=1", "last")]
    # Lightning has deleted the first, and the clean model replaces the last.
    assert own.unlearn(3).leftovers == tainted
    own.save_checkpoint(tainted[-1])
    clean, before = s3.cat_file(tainted[-1]), versions(s3, bucket)
    assert before.count("last.ckpt") == 3

    result = own.unlearn(3, purge_remote=True)
    assert (result.purged, result.leftovers, result.notes) == (tainted, [], [])
    retrained = [key for key in before if key.startswith("request-1/")]
    assert versions(s3, bucket) == ["last.ckpt", "last.ckpt.txt", *retrained]
    assert s3.cat_file(tainted[-1]) == clean


@pytest.mark.slow
def test_a_file_is_not_taken_for_gone_when_its_bucket_or_endpoint_is_another(
    s3, bucket, s3_endpoint, monkeypatch
):
    own, url = fitted(), f"s3://{bucket}/a.ckpt"
    own.save_checkpoint(url)
    saved = s3.cat_file(url)
    s3.rm_file(url)
    with monkeypatch.context() as patch, pytest.warns(UnlearnWarning, match="another endpoint"):
        patch.setenv("AWS_ENDPOINT_URL", s3_endpoint.replace("127.0.0.1", "localhost"))
        s3.clear_instance_cache()
        assert own.unlearn(3, purge_remote=True).leftovers == [url]
    s3.clear_instance_cache()
    s3.rmdir(bucket)
    with pytest.warns(UnlearnWarning, match="FileNotFoundError"):
        assert own.unlearn(3, purge_remote=True).leftovers == [url]
    s3.mkdir(bucket)
    s3.pipe_file(url, saved)
    assert (own.unlearn(3, purge_remote=True).purged, versions(s3, bucket)) == ([url], [])


class Held(TorchCheckpointIO):
    """Writes only once it is let go, and fails if it is told to."""

    def __init__(self):
        self.go, self.fails = threading.Event(), False

    def save_checkpoint(self, *arguments, **keywords):
        assert self.go.wait(30) and not self.fails
        super().save_checkpoint(*arguments, **keywords)


class Interrupted(Net):
    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            # Training has not waited, and a kill at this point would leave both files listed.
            self.listed = list(Store("store").artifacts.paths())
            threading.Timer(0.1, self.trainer.strategy.checkpoint_io.checkpoint_io.go.set).start()
            raise RuntimeError("out of memory")


@pytest.mark.parametrize("is_remote", [False, True])
def test_background_writes_are_recorded_even_if_the_fit_crashes(folder, is_remote):
    where = folder if is_remote else Path("saved").resolve()
    saver, model = ModelCheckpoint(where, "{epoch}", save_top_k=-1), Interrupted()
    own = trainer(
        LineageCallback("store"), saver, max_epochs=3, plugins=[AsyncCheckpointIO(Held())]
    )
    with pytest.raises(RuntimeError, match="out of memory"):
        own.fit(model, loader(batch_size=30))
    expected = [f"{where}/epoch={epoch}.ckpt" for epoch in (0, 1)]
    assert list(map(str, model.listed)) == expected
    result = fitted().unlearn(3, purge=True, purge_remote=True)
    assert list(map(str, result.purged)) == expected


@pytest.mark.skipif(not hasattr(AsyncCheckpointIO, "_ensure_setup"), reason="needs Lightning 2.5.3")
def test_a_background_write_after_the_fit_is_recorded_unless_it_fails():
    disk = Held()
    own, (saved, users) = fitted(plugins=[AsyncCheckpointIO(disk)]), map(Path, ("a.ckpt", "b.ckpt"))
    threading.Timer(0.1, disk.go.set).start()
    own.save_checkpoint(saved)
    users.write_text("a file of the user's")
    disk.fails = True
    with suppress(AssertionError):
        own.save_checkpoint(users)
    later = trainer(LineageCallback("store"))
    result = later.unlearn(3, model=Net(), train_dataloaders=loader(batch_size=30), purge=True)
    assert result.purged == [saved.resolve()]
    assert users.read_text() == "a file of the user's"


class Uploader(CSVLogger):
    def __init__(self, log_model):
        super().__init__("logs")
        self._log_model = log_model

    def after_save_checkpoint(self, checkpoint_callback):
        """As the loggers do that send each checkpoint to their service."""


@pytest.mark.parametrize("uploads", [True, False])
def test_a_logger_that_uploads_is_named_in_the_result_and_the_receipt(uploads):
    fitted(ModelCheckpoint("saved"), logger=[Uploader(uploads), CSVLogger("other")])
    later = trainer(LineageCallback("store"))
    result = later.unlearn(3, model=Net(), train_dataloaders=loader(batch_size=30))
    assert [note.split()[0] for note in result.notes] == ["Uploader"] * uploads
    assert read_receipt(result.receipt)["models"][0]["notes"] == result.notes
