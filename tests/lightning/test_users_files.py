"""Requests, replays and references leave every file of the user's as it was."""

import csv
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import save_file

from lightning_unlearn import LineageCallback, SISACallback, verify
from lightning_unlearn._runtime.file_guard import FileGuard
from lightning_unlearn.audit import retrain_references
from tests.models import Net, folder_content, loader, seeded, trainer

CALLBACKS = [LineageCallback, lambda store: SISACallback(store, shards=2, slices=2)]


class Writing(Net):
    def on_train_end(self):
        assert Path("vocabulary.txt").read_text() == "words"
        Path("out").mkdir(exist_ok=True)
        torch.save(self.state_dict(), Path(self.trainer.default_root_dir, "out", "final.pt"))
        save_file(self.state_dict(), "out/final.safetensors")
        with open("out/history.txt", "a") as file:
            file.write("done\n")
        self.logger.experiment.log_metrics({"own": 1.0}, 0)


@pytest.mark.parametrize("callback", CALLBACKS)
def test_training_again_changes_no_file(callback):
    def build():
        return trainer(callback("store"), logger=CSVLogger("logs"))

    Path("vocabulary.txt").write_text("words")
    fitted = build()
    fitted.fit(seeded(Writing), loader())
    before = folder_content(Path("out"))
    with pytest.warns(UserWarning, match="is left as it was"):
        receipt = fitted.unlearn([3]).receipt
    after = folder_content(Path("out"))
    assert before.items() < after.items()
    assert after["out/request-1/final.pt"] != before["out/final.pt"]

    replay = verify(receipt, trainer=build(), model=seeded(Writing), train_dataloaders=loader())
    assert replay["replay"].status == "passed"
    retrain_references(fitted, count=1)
    assert folder_content(Path("out")) == after


@pytest.mark.parametrize("callback", CALLBACKS)
@pytest.mark.parametrize("anew", [False, True])
def test_a_request_logs_and_saves_beside_what_is_there(callback, anew):
    def build():
        logger = CSVLogger("logs", name="churn", version="march")
        saving = ModelCheckpoint(filename="end", enable_version_counter=False)
        return trainer(callback("store"), saving, logger=logger, log_every_n_steps=1)

    fitted, folder = build(), Path("logs/churn/march")
    fitted.fit(seeded(), loader())
    (folder / "checkpoints/request-1").mkdir()
    (folder / "checkpoints/request-1/end.ckpt").write_text("of another store")
    before, serving = folder_content(folder), build() if anew else fitted
    serving.unlearn([3], model=seeded(), train_dataloaders=loader())
    assert before.items() < folder_content(folder).items()
    assert Path(serving.logger.log_dir) == folder
    assert list(folder.glob("checkpoints/request-1-2/**/end.ckpt"))
    with (folder / "request-1/metrics.csv").open() as file:
        assert any(name.endswith("/train_loss") for name in next(csv.reader(file)))


@pytest.mark.parametrize(
    "change",
    [
        lambda: Path("kept/a").unlink(),
        lambda: Path("kept/a").replace("kept/b"),
        lambda: shutil.rmtree("kept"),
        lambda: shutil.copy("kept/b", "kept/a"),
    ],
)
def test_files_return_even_after_a_failure(change):
    Path("kept").mkdir()
    for name in "ab":
        Path("kept", name).write_text(name)
    with pytest.raises(KeyError), FileGuard(print).active():
        change()
        raise KeyError
    assert folder_content(Path("kept")) == {"kept/a": b"a", "kept/b": b"b"}


def test_what_another_thread_writes_stands():
    Path("orders").write_text("old")
    with FileGuard(print).active():
        thread = threading.Thread(target=Path("orders").write_text, args=["new"])
        thread.start()
        thread.join()
    assert Path("orders").read_text() == "new"


def test_a_temporary_file_does_not_put_its_whole_folder_under_guard(tmp_path):
    neighbour = tmp_path / "another-programs"
    neighbour.write_text("old")
    with FileGuard(print).active(), tempfile.TemporaryFile(dir=tmp_path):
        elsewhere = threading.Thread(target=neighbour.write_text, args=["new"])
        elsewhere.start()
        elsewhere.join()
    assert neighbour.read_text() == "new"
