"""Every example and every Python block of the docs runs, and every link leads somewhere."""

import re
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICKSTART = ROOT / "examples/quickstart.py"
DOWNLOADS = ("<!-- large_model -->", "# Needs a downloaded model.")
STARTS_PROCESSES = "<!-- own_process -->"


def code_of(path):
    text = path.read_text()
    if path.suffix == ".py":
        return text
    return "\n".join(re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))


def case(path):
    large = any(marker in path.read_text() for marker in DOWNLOADS)
    return pytest.param(path, id=path.name, marks=[pytest.mark.large_model] * large)


@pytest.fixture(autouse=True)
def _no_arguments_or_litter(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize(
    "path",
    [
        case(path)
        for path in (*PAGES, *sorted(ROOT.glob("examples/*.py")))
        if code_of(path) and path != QUICKSTART
    ],
)
def test_it_runs(path, tmp_path):
    script = path
    if path.suffix == ".md":
        script = tmp_path / "page.py"
        script.write_text(code_of(path))
    if STARTS_PROCESSES in path.read_text():
        subprocess.run([sys.executable, script], check=True)
    else:
        runpy.run_path(str(script), run_name="__main__")


def test_the_quickstart_retrains_a_fifth_and_stays_accurate():
    names = runpy.run_path(str(QUICKSTART))
    result = names["result"]
    assert (result.status, result.guarantee, names["seen"].verdict) == ("done", "exact", "clean")
    assert result.samples_retrained <= 0.22 * result.samples_full
    assert names["accuracy"](result.model) >= 0.95


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
