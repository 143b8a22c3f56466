import json
import shutil
import sys
from pathlib import Path

import lightning as L
import pytest
import yaml

from lightning_unlearn import Store, load, weights_hash
from lightning_unlearn.integrations.lightning_cli import UnlearnCLI
from tests.audit import operators


class Net(operators.Net):
    configure_optimizers = L.LightningModule.configure_optimizers


class Rows(L.LightningDataModule):
    def __init__(self, without: tuple[int, ...] = (), flipped: tuple[int, ...] = ()):
        super().__init__()
        self.without, self.flipped = without, flipped

    def train_dataloader(self):
        loader = operators.loader(self.without, self.flipped)
        loader.dataset.photo = [f"{row:03}" for row in loader.dataset.tensors[2].tolist()]
        return loader


CALLBACKS = {
    "sisa": {
        "class_path": "lightning_unlearn.SISACallback",
        "init_args": {"shards": 2, "slices": 2},
    },
    "retrain": {"class_path": "lightning_unlearn.LineageCallback", "init_args": {}},
}
SAVED = "lightning_logs/version_0/config.yaml"


def run(*arguments, status=0):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["train.py", *arguments])
        if not status:
            return UnlearnCLI(Net, Rows)
        with pytest.raises(SystemExit) as end:
            UnlearnCLI(Net, Rows)
    assert end.value.code == status
    return None


def fit(method, *arguments):
    callback = CALLBACKS[method] | {"init_args": CALLBACKS[method]["init_args"] | {"ids": "photo"}}
    trainer = operators.QUIET | {"max_epochs": 2, "callbacks": [callback]}
    trainer["logger"] = {"class_path": "CSVLogger", "init_args": {"save_dir": "."}}
    Path("fit.yaml").write_text(yaml.safe_dump({"seed_everything": 3, "trainer": trainer}))
    optimizer = ["--optimizer=Adam", "--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.5"]
    return run("fit", "--config=fit.yaml", *optimizer, *arguments)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fit("sisa")
    return folder


@pytest.fixture
def project(original):
    shutil.copytree(original, ".", dirs_exist_ok=True)


def answer(capsys):
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("method", CALLBACKS)
def test_the_saved_config_drives_an_exact_request_and_its_replay(method, capsys):
    fit(method)
    Path("march.csv").write_bytes("March\r\nwho;id\r\nAnn;007\r\n".encode("utf-16"))
    request = ["--ids-file=march.csv", "--column=id", "--ids", "010", "--data.without=[7,10]"]
    capsys.readouterr()
    run("unlearn", "--config", SAVED, *request, "--json")
    result = answer(capsys)
    assert (result["status"], result["method"], result["samples_erased"]) == ("done", method, 2)
    assert list(Path().rglob("config.yaml")) == [Path(SAVED)]

    fit(method, "--data.without=[7,10]", "--trainer.default_root_dir=fresh")
    assert result["weights_after"] == weights_hash(load("fresh/unlearn", Net()))
    assert result["weights_after"] != Store("unlearn").models()[0].recipe["start"]

    check = ["verify", "--config", SAVED, "--receipt", result["receipt"], "--data.without=[7,10]"]
    required = ["--require", "start", "replay"]
    verification = run(
        *check, "--public_key=unlearn/signing-key.pub", "--ids=007", *required
    ).result
    assert verification["coverage"].status == "passed"
    assert verification.summary() == "Passed every check"
    drawn = run(*check, "--stages=1", "--replay_seed=1").result
    assert drawn.catch_probability == (0.25 if method == "sisa" else 1)
    capsys.readouterr()
    run(*check, "--optimizer.lr=0.5", "--json", status=1)
    assert answer(capsys)["summary"] == "Failed: replay"


def test_a_dry_run_with_ids_in_lightnings_own_notation(project, capsys):
    options = ["--ids=[007, '010']", "--method=retrain", "--method_args.start=recorded"]
    result = run("unlearn", "--config", SAVED, *options, "--dry_run=true").result
    assert (result.status, result.samples_erased, result.shards) == ("planned", 2, [0, 1])
    assert "Planned" in capsys.readouterr().out
    assert Store("unlearn").requests() == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ids=7"], "Did you mean '007' for '7'"),
        ([], "No id or subject"),
        (["--ids=007", "--method=retrain", "--method_args.lr=1"], "has no setting 'lr'"),
        (["--ids=007", "--trainer.callbacks=[]"], "no LineageCallback or SISACallback"),
    ],
)
def test_bad_input_exits_with_2(project, capsys, arguments, message):
    run("unlearn", "--config", SAVED, *arguments, "--json", status=2)
    assert message in answer(capsys)["error"]
    assert Store("unlearn").requests() == []
