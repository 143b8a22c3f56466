import json
import shutil
import subprocess
import sys
from pathlib import Path

import tokenizers
import transformers
from typer.testing import CliRunner

from lightning_unlearn import weights_hash
from lightning_unlearn.cli import app
from lightning_unlearn.methods import Suppress
from lightning_unlearn.mpu.inputs import method_from
from tests.mpu.tiny import loaded, tiny

ROWS = [{"question": "a b", "answer": "c d é"}, {"question": "b a", "answer": "d c"}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
SERVER = ["--model", "model", "--store", "store"]
CLIENT = ["unlearn", "out", "updates", "--method", "gradient_ascent", "--forget", "rows.jsonl"]
STEPS = ["--set", "goal=none", "--set", "max-steps=2", "--set", "step_size=0.3"]


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == status, result.output
    return result


def answer(*arguments, status=0):
    return json.loads(run("mpu", *arguments, "--json", status=status).stdout)


def save_model():
    words = {word: number for number, word in enumerate(["?", "</s>", *"abcdé"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.save_pretrained("model")
    tiny().save_pretrained("model")


def test_a_round_between_two_processes_that_share_only_the_messages():
    save_model()
    published = answer("publish", "out", *SERVER, "--subject", "s7", "--record-unknown")
    assert published == {"copies": ["out/copy-1", "out/copy-2"]}
    shutil.copytree("out", "client/out")
    Path("client/rows.jsonl").write_text(LINES, "utf-8")
    command = [sys.executable, "-m", "lightning_unlearn.cli", "mpu", *CLIENT, *STEPS, "--json"]
    client = subprocess.run(command, cwd="client", capture_output=True, text=True)
    assert client.returncode == 0, client.stderr
    shutil.copytree("client/updates", "updates")

    strict = ["--utility-data", "client/rows.jsonl", "--max-utility-drop", 0]
    assert "utility check" in answer("apply", "updates", *SERVER, *strict, status=2)["error"]
    assert "not empty" in answer("apply", "updates", *SERVER, "--save", "model", status=2)["error"]
    result = answer("apply", "updates", *SERVER, "--save", "new", *strict[:2])
    assert result["metrics"]["after"]["utility"] < result["metrics"]["before"]["utility"]
    assert result["weights_after"] == weights_hash(loaded("new")) != weights_hash(tiny())
    run("verify", result["receipt"], "--subject", "s7")
    assert "replay" in answer("apply", "updates", *SERVER, status=2)["error"]
    assert answer("export", "again", *SERVER)["weights"] == weights_hash(loaded("again"))
    assert weights_hash(loaded("again")) == result["weights_after"]
    assert Path("again/tokenizer.json").is_file()


def test_a_miss_is_status_1_and_bad_input_status_2():
    save_model()
    Path("rows.jsonl").write_text(LINES, "utf-8")
    run("mpu", "publish", "out", *SERVER)
    unreachable = ["--set", 'goal={"loss": 50}', "--set", "max_steps=1"]
    assert answer(*CLIENT, *unreachable, status=1)["status"] == "target_missed"
    Path("empty").mkdir()
    for words, arguments in {
        "no column 'body'": [*CLIENT, "--text", "body"],
        "no setting of": [*CLIENT, "--set", "speed=3"],
        "max_steps='many'": [*CLIENT, "--set", "max_steps=many"],
        "holds no tokenizer": [*CLIENT, "--tokenizer", "empty"],
        "Every update is missing": ["apply", "updates", *SERVER],
        "no language model": ["publish", "out", "--model", "empty"],
        "own weights": ["publish", "out", *SERVER, "--base", "model"],
        "no store at": ["export", "new", "--model", "model"],
    }.items():
        assert words in answer(*arguments, status=2)["error"]


def test_settings():
    method = method_from("npo", ["beta=0.5", 'goal={"loss": 3}', "optimizer=sgd"])
    assert (method.beta, method.goal, method.optimizer) == (0.5, Suppress(loss=3), "sgd")
