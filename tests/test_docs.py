"""Every program in the docs and examples runs by itself, links lead somewhere, the site builds."""

import multiprocessing
import os
import re
import runpy
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
QUICKSTART = ROOT / "examples/quickstart.py"
# It has a test of its own, which runs it.
TEAM_YEAR = ROOT / "examples/team_year.py"
DOWNLOADS = ("<!-- large_model -->", "# Needs a downloaded model.")
STARTS_PROCESSES = "<!-- own_process -->"
NEW_PROGRAM = "<!-- new_program -->"
SLOW_IMPORTS = ["lightning", "matplotlib.figure", "pytest", "sklearn.datasets", "torch._dynamo"]


def programs_of(path):
    """A page's Python blocks run in order, as one program up to each ``NEW_PROGRAM`` mark."""
    text = path.read_text("utf-8")
    if path.suffix == ".py":
        return [text]
    parts = (
        "\n".join(re.findall(r"^```python\n(.*?)^```", part, re.DOTALL | re.MULTILINE))
        for part in text.split(NEW_PROGRAM)
    )
    return [program for program in parts if program]


def cases():
    for path in (*PAGES, *sorted(set(ROOT.glob("examples/*.py")) - {QUICKSTART, TEAM_YEAR})):
        large = any(marker in path.read_text("utf-8") for marker in DOWNLOADS)
        for number, program in enumerate(programs_of(path), 1):
            marks = [pytest.mark.slow, *[pytest.mark.large_model] * large]
            marks += [pytest.mark.exhaustive] * (large and path.suffix == ".py")
            yield pytest.param(path, program, id=f"{path.name}-{number}", marks=marks)


def run_here(script, log):
    with open(log, "w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    sys.argv, tempfile.tempdir = [script], os.getcwd()
    runpy.run_path(script, run_name="__main__")


def run_alone(script):
    """Run it in a fork of a process that has only imported other libraries, and never ours."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(SLOW_IMPORTS)
    log = Path("program.log").resolve()
    process = context.Process(target=run_here, args=(str(script), log))
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0, log.read_text("utf-8")[-4000:]


def saved(program):
    script = Path("program.py").resolve()
    script.write_text(program, "utf-8")
    return script


@pytest.mark.parametrize(("path", "program"), list(cases()))
def test_it_runs_by_itself(path, program):
    script = path if path.suffix == ".py" else saved(program)
    if STARTS_PROCESSES in path.read_text("utf-8"):
        subprocess.run([sys.executable, script], check=True)
    else:
        run_alone(script)


@pytest.mark.slow
def test_a_program_cannot_lean_on_an_earlier_one():
    # Building a callback gives every Trainer in that process the method.
    uses_it = "import lightning\nlightning.Trainer.unlearn\n"
    run_alone(saved("from lightning_unlearn import LineageCallback\nLineageCallback()\n" + uses_it))
    with pytest.raises(AssertionError, match="has no attribute 'unlearn'"):
        run_alone(saved(uses_it))


def test_the_quickstart_retrains_a_fifth_and_stays_accurate(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["example"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    names = runpy.run_path(str(QUICKSTART))
    result = names["result"]
    assert (result.status, result.guarantee, names["seen"].verdict) == ("done", "exact", "clean")
    assert result.samples_retrained <= 0.22 * result.samples_full
    assert names["accuracy"](result.model) >= 0.95


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@pytest.mark.slow
def test_the_site_builds_with_every_exported_name_and_loads_nothing_from_outside(tmp_path):
    pytest.importorskip("mkdocstrings")
    from tests.formats.public_api import MODULES, WITHOUT_A_LIST

    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path / "site"]
    built = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    html = "".join(page.read_text("utf-8") for page in tmp_path.glob("site/**/*.html"))
    anchors = set(re.findall(r'<h\d id="([^"]+)"', html))
    exported = {module: import_module(module).__all__ for module in MODULES} | WITHOUT_A_LIST
    paths = {f"{module}.{name}" for module, names in exported.items() for name in names}
    assert paths - anchors == set()
    assert re.findall(r'<(?:link|script|img)[^>]*(?:href|src)="(?:https?:)?//[^"]*', html) == []
