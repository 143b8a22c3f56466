"""The report in a real Chromium, served on loopback."""

import html
import json
import os
import re
import shutil
import subprocess
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from lightning_unlearn import verify
from lightning_unlearn.report import write_report
from tests.report.pages import measured_on, request

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")

MARKUP = '<img src="/fetched"><script>document.title="ran"</script>$\\x$ & {{ 7*7 }}'
# The report allows no scripts, so a page around it takes the measurements.
INSPECTOR = """<body onload="
  document.body.textContent = JSON.stringify([...document.querySelectorAll('iframe')].map(frame => {
    const page = frame.contentDocument, root = page.documentElement;
    return {
      title: page.title,
      text: page.body.innerText,
      scripts: page.scripts.length,
      drawn: [...page.images].map(image => image.naturalWidth > 0),
      overflow: root.scrollWidth - root.clientWidth,
      fold: page.getElementById('guarantee').getBoundingClientRect().bottom,
      colour: getComputedStyle(page.querySelector('#verdict h2')).color,
    };
  }))">
<iframe src="report.html" width="1100"></iframe><iframe src="report.html" width="380"></iframe>"""


@pytest.fixture
def server():
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            asked.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", asked
        running.shutdown()


def chromium(*arguments):
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        f"--user-data-dir={Path('profile').resolve()}",
    ]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    command = [CHROMIUM, *flags, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout


def test_it_draws_prints_loads_nothing_and_keeps_text_as_text(server):
    address, asked = server
    result = request(name=MARKUP, child="模型 " + "x" * 200, file="a & b's.ckpt")
    measured = measured_on(result.weights_after)
    measured["charts"] = measured["charts"] | {"roc": {MARKUP: measured["charts"]["roc"]["mia"]}}
    measured["charts"]["roc"]["mia"] = measured["charts"]["roc"][MARKUP]
    measured["notes"].append(MARKUP)
    write_report("report.html", measured, result=result, verification=verify(result))
    Path("inspector.html").write_text(INSPECTOR)

    dom = chromium("--dump-dom", f"{address}/inspector.html")
    frames = json.loads(html.unescape(re.search(r">(\[\{.*\}\])</body>", dom, re.S)[1]))
    for frame in frames:
        assert frame["title"] == "Erasure report, request 1" and frame["scripts"] == 0
        assert frame["text"].count(MARKUP) >= 3
        assert "模型" in frame["text"] and "a & b's.ckpt" in frame["text"]
        assert frame["drawn"] == [True] * 4
        assert frame["overflow"] == 0
        assert frame["colour"] == "rgb(11, 107, 74)"
    assert frames[0]["fold"] < 400

    chromium("--print-to-pdf=report.pdf", f"{address}/report.html")
    assert 3 <= len(re.findall(rb"/Type\s*/Page\b", Path("report.pdf").read_bytes())) <= 8
    assert set(asked) - {"/favicon.ico"} == {"/inspector.html", "/report.html"}
