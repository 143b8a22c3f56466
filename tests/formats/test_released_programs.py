"""The documented programs and the examples of release feb49a7 run, unedited, on today's code."""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from lightning_unlearn import Store
from tests.formats import release
from tests.integrations.flower.deployment import Deployment

if not release.is_available():
    pytest.skip(release.MISSING, allow_module_level=True)

pytestmark = pytest.mark.slow

DOWNLOADS = ("<!-- large_model -->", "# Needs a downloaded model.")
STARTS_PROCESSES = "<!-- own_process -->"
TEXTS = release.texts("README.md", "docs/*.md", ":(glob)examples/*.py")


def code_of(name):
    if name.endswith(".py"):
        return TEXTS[name]
    return "\n".join(re.findall(r"^```python\n(.*?)^```", TEXTS[name], re.DOTALL | re.MULTILINE))


def case(name):
    large = any(marker in TEXTS[name] for marker in DOWNLOADS)
    is_long = large or STARTS_PROCESSES in TEXTS[name] or "yolo" in name
    marks = [pytest.mark.large_model] * large + [pytest.mark.exhaustive] * is_long
    return pytest.param(name, marks=marks)


@pytest.mark.parametrize("name", [case(name) for name in TEXTS if code_of(name)])
def test_it_runs(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    script = Path("program.py").resolve()
    script.write_text(code_of(name), "utf-8")
    if STARTS_PROCESSES in TEXTS[name]:
        monkeypatch.setenv("PYTHONPATH", str(release.ROOT))
        subprocess.run([sys.executable, script], check=True)
    else:
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.exhaustive
def test_the_flower_app_trains_and_lets_a_client_leave(tmp_path):
    release.archive("examples/flower").extractall(tmp_path)
    app, deployment = tmp_path / "examples/flower", Deployment(tmp_path)
    try:
        deployment.start(nodes=2)
        deployment.run(app, "clients=2")
        deployment.run(app, "clients=2 leaving=1")
    finally:
        deployment.stop()
    verdicts = [each.verdict for each in Store("unlearn").trace(subjects=[0, 1])]
    assert verdicts == ["trained", "clean"], deployment.logs()
