import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lightning_unlearn.cli import app
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.integrations.yolo.conftest import ultralytics  # noqa: F401
from tests.integrations.yolo.making import dataset, digest, photo, train, write


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["yolo", *map(str, arguments)])
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(run(*arguments, "--json", status=status).stdout)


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
