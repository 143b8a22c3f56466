"""Release feb49a7, taken from git and run in a process of its own.

``python -m tests.formats.release NAME...`` has it write those projects' committed fixtures. Do
that only for a new project: a fixture that fails shows a break, and is not to be written again.
"""

import io
import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from tests.integrations.yolo.offline import keep_ultralytics_offline

COMMIT = "feb49a7"
ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).with_name(COMMIT)
MISSING = f"Needs a git clone that has the release's commit, {COMMIT}. Try git fetch --unshallow."


def is_available():
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def archive(*paths):
    command = ["git", "archive", "--format=zip", COMMIT, *paths]
    content = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    return zipfile.ZipFile(io.BytesIO(content))


def texts(*patterns):
    files = archive(*patterns)
    return {name: files.read(name).decode() for name in files.namelist() if name[-1] != "/"}


def record(group, folder, *names):
    """Have the release run a group's projects; see ``tests.formats.recorder``."""
    keep_ultralytics_offline()
    with tempfile.TemporaryDirectory() as code:
        archive("lightning_unlearn").extractall(code)
        finished = subprocess.run(
            [sys.executable, "-m", "tests.formats.recorder", group, folder, *names],
            cwd=code,
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
    assert finished.returncode == 0, finished.stdout[-6000:]


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    record("committed", FIXTURES, *sys.argv[1:])
