"""Every subcommand, as a process of its own: an import that only another test made is absent."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from lightning_unlearn import Store
from lightning_unlearn.cli import app
from tests.cli.test_commands import interrupted_request, receipt_of
from tests.cli.test_mpu import CLIENT, LINES, SERVER, STEPS, save_model
from tests.isolation.script import Script
from tests.store.building import record_fit

RECEIPT = "unlearn/receipts/request-1-1.json"
# Each subcommand's arguments, and words that it must print.
ON_A_STORE = {
    "status": ([], "receipts/request-1-1.json"),
    "trace": (["007"], "trained"),
    "verify": ([RECEIPT, "--id", "007"], "covers the given 1 id"),
    "report": ([], "Report: report.html"),
    "plan": (["--name", "base", "--ids", "2", "--shards", "2"], "Sharding would not pay"),
    "request": (["--id", "007", "--ticket", "D-1"], "is recorded"),
    "certificate": (["1", "--id", "007"], "certificate.json"),
    "deadline": (["--days", "45"], "45 days"),
    "extend": (["2", "--days", "10", "--reason", "A complex case."], "Request 2"),
    "cancel": (["2"], "Request 2 is cancelled"),
    "readmit": (["007", "--reason", "consent"], "Readmitted 1 id"),
    "copy": (["unlearn", "moved"], "Copied 2 models and 2 requests"),
    "retire": (["base"], "Retired base"),
}
A_ROUND = {
    "mpu publish": ["out", *SERVER],
    "mpu unlearn": [*CLIENT[1:], *STEPS],
    "mpu apply": ["updates", *SERVER],
    "mpu export": ["new", *SERVER],
}
RECIPE = """
from tests.isolation.script import Script

churn = Script("sisa").recipe().function
"""


def process(subcommand, arguments):
    command = [sys.executable, "-m", "lightning_unlearn.cli", *subcommand.split(), *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def subcommands(command, *path):
    if not hasattr(command, "commands"):
        return {" ".join(path)}
    return set().union(*(subcommands(sub, *path, name) for name, sub in command.commands.items()))


@pytest.mark.parametrize("subcommand", ON_A_STORE)
def test_a_subcommand_on_a_store(subcommand):
    store = Store("unlearn", create=True)
    record_fit(store, "base", ["007", "12"])
    receipt_of(store)
    interrupted_request(store, ["12"])
    arguments, words = ON_A_STORE[subcommand]
    assert words in process(subcommand, arguments)


def test_a_round_of_mpu():
    save_model()
    Path("rows.jsonl").write_text(LINES, "utf-8")
    published, _, applied, exported = (
        json.loads(process(name, [*arguments, "--json"])) for name, arguments in A_ROUND.items()
    )
    assert published["copies"] == ["out/copy-1", "out/copy-2"]
    assert exported["weights"] == applied["weights_after"] != applied["weights_before"]


def test_check_imports_a_recipe_from_the_working_directory(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("train.py").write_text(RECIPE, "utf-8")
    assert process("check", ["train:churn"]).startswith("Passed: erasing")
    assert not Path("unlearn").exists()


def test_compare_imports_one_too(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("ids.csv").write_text("id\n" + "\n".join(map(str, range(20))))
    arguments = ["tests.recipe.test_comparison:blobs", "--ids-file", "ids.csv", "--json"]
    answer = json.loads(process("compare", [*arguments, "--method", "npo", "--references", "1"]))
    assert [trial["status"] for trial in answer["trials"]] == ["fitted", "done", "refused"]
    assert sorted(path.name for path in Path().iterdir()) == ["comparison.html", "ids.csv"]


def test_serve_imports_one_too(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    Path("train.py").write_text(RECIPE, "utf-8")
    Script("sisa").recipe("unlearn").fit()
    Store("unlearn").record([7])
    process("serve", ["--recipe", "train:churn"])
    assert [request.status for request in Store("unlearn").requests()] == ["done"]


def test_no_subcommand_is_left_out():
    source = Path(__file__).with_name("test_yolo.py").read_text("utf-8")
    yolo = {f"yolo {name}" for name in re.findall(r'answer_of_a_process\(\s*"([\w-]+)"', source)}
    covered = {*ON_A_STORE, *A_ROUND, "check", "compare", "serve", *yolo}
    assert subcommands(typer.main.get_command(app)) == covered
