import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lightning_unlearn.cli import app, yolo
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.conftest import ultralytics  # noqa: F401
from tests.integrations.yolo.making import dataset, digest, photo, same_tensors, train, write


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["yolo", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


def answer_of_a_process(*arguments, status=0):
    """Nothing that this process has imported can help it, and its whole output must be JSON."""
    program = "from lightning_unlearn.cli import main; main()"
    command = [sys.executable, "-c", program, "yolo", *map(str, arguments), "--json"]
    environment = {name: value for name, value in os.environ.items() if name != "YOLO_VERBOSE"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


@pytest.mark.usefixtures("ultralytics")
def test_every_subcommand_works_as_a_process():
    data, erased = dataset("d"), ["train2.jpg", "val1.jpg"]
    assert answer_of_a_process("version", data)["name"] == "v1"
    model, weights = train(YOLOProject("unlearn"), "detector", data)
    model.export(format="torchscript")
    train(None, "old", data, weights)
    assert answer_of_a_process("import", "runs/old")["models"][0]["parents"] == ["detector"]
    traced = answer_of_a_process("trace", erased[0], "--check", status=1)
    assert {each["verdict"] for each in traced["exposures"]} == {"trained"}

    result = answer_of_a_process("unlearn", *erased, "--purge")
    never = dataset("never", without=erased)
    _, fresh = train(None, "fresh", never)
    assert same_tensors(result["models"]["detector"], fresh)
    assert same_tensors(result["models"]["old"], train(None, "next", never, fresh)[1])
    assert [Path(path).name for path in result["exports"]["detector"]] == ["best.torchscript"]
    assert result["metrics"]["old"]["mAP50"]["before"] is not None
    assert not weights.exists()
    commands = {each.name or each.callback.__name__ for each in yolo.app.registered_commands}
    assert commands == {"version", "import", "trace", "unlearn"}, "Run the new subcommand above."


@pytest.mark.usefixtures("ultralytics")
def test_the_whole_job():
    train(None, "old", dataset("d"))
    assert answer("import", "runs/old", "--name", "detector")["models"][0]["version"] == "v1"
    assert "train2.jpg: detector trained" in run("trace", "train2.jpg", "--check", status=1).stdout
    write("list.csv", "\ufeffwho;file\r\nann;train2.jpg\r\n")
    request = ["unlearn", "--images-file", "list.csv", "--column", "file", "--purge"]
    assert str(Path("d/labels/train/train2.txt").resolve()) in run(*request, "--dry-run").stdout
    result = answer(*request)
    assert (result["status"], result["version"]) == ("done", "v2")
    assert Path(result["models"]["detector"]).is_file()
    assert not Path("d/images/train/train2.jpg").exists()
    run("trace", "train2.jpg", "--check")
    assert run("version").stdout.splitlines()[2].split()[-1] == "detector"


def test_versions_are_made_compared_and_checked():
    made = run("version", dataset("d"))
    assert made.stdout.startswith("v1: 6 train, 3 val")
    assert "Hashing" in made.stderr
    added = photo("d/images/val/[bold]\x1b[2J.jpg")
    second = answer("version", "d")
    assert run("version", "--compare", "v1", "v2").stdout == "added: val [bold]\\x1b[2J.jpg\n"
    assert answer("trace", added)["images"][0]["hash"] == digest(added)
    assert answer("version", "--check", "v2") == {"faults": []}
    write(second["data_yaml"], "")
    assert "data.yaml was changed" in run("version", "--check", "v2", status=1).stdout
    assert [version["name"] for version in answer("version")["versions"]] == ["v1", "v2"]


def test_subjects_are_read_from_a_list():
    YOLOProject("unlearn").version(dataset("d"), subjects={"val1.jpg": "owner", "val2.jpg": "7"})
    found = answer("trace", "--subjects-file", write("who.txt", "owner\n7\n"), "--no-header")
    assert [image["name"] for image in found["images"]] == ["val1.jpg", "val2.jpg"]


def test_bad_input_exits_with_2():
    assert "no store" in answer("trace", "a.jpg", status=2)["error"]
    assert not Path("unlearn").exists()
    run("version", dataset("d"))
    assert "no version 'v9'" in answer("version", "--check", "v9", status=2)["error"]
    assert "No version holds 'typo.jpg'" in answer("unlearn", "typo.jpg", status=2)["error"]


@pytest.mark.usefixtures("ultralytics")
def test_a_list_of_nobody_is_nothing_to_do():
    project = YOLOProject("unlearn")
    project.version(dataset("d"))
    write("list.csv", "file\r\n")
    listed = ["--images-file", "list.csv", "--column", "file"]
    assert "nothing to do" in run("unlearn", *listed).stdout
    assert answer("unlearn", *listed)["status"] == "nothing_to_do"
    assert answer("trace", *listed, "--check").keys() == answer("trace", "train2.jpg").keys()
    assert [version.name for version in project.versions()] == ["v1"]
