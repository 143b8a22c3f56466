"""The pages in a real Chromium, served on loopback."""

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

from lightning_unlearn import Store, verify
from lightning_unlearn.report import write_overview, write_report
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
      fold: page.querySelector('.card').getBoundingClientRect().bottom,
      colour: getComputedStyle(page.querySelector('#verdict h2') || page.querySelector('h2')).color,
    };
  }))">"""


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


def inspected(address, *pages):
    """Each page on a wide screen, and then on a narrow one."""
    frames = [
        f'<iframe src="{p}" width="{width}"></iframe>' for p in pages for width in (1100, 380)
    ]
    Path("inspector.html").write_text(INSPECTOR + "".join(frames))
    dom = chromium("--dump-dom", f"{address}/inspector.html")
    return json.loads(html.unescape(re.search(r">(\[\{.*\}\])</body>", dom, re.S)[1]))


def printed_pages(address, page):
    chromium("--print-to-pdf=printed.pdf", f"{address}/{page}")
    return len(re.findall(rb"/Type\s*/Page\b", Path("printed.pdf").read_bytes()))


@pytest.mark.slow
def test_it_draws_prints_loads_nothing_and_keeps_text_as_text(server):
    address, asked = server
    result = request(name=MARKUP, child="模型 " + "x" * 200, file="a & b's.ckpt")
    measured = measured_on(result.weights_after)
    measured["charts"] = measured["charts"] | {"roc": {MARKUP: measured["charts"]["roc"]["mia"]}}
    measured["charts"]["roc"]["mia"] = measured["charts"]["roc"][MARKUP]
    measured["notes"].append(MARKUP)
    write_report("report.html", measured, result=result, verification=verify(result))
    frames = inspected(address, "report.html")
    for frame in frames:
        assert frame["title"] == "Erasure report, request 1" and frame["scripts"] == 0
        assert frame["text"].count(MARKUP) >= 3
        assert "模型" in frame["text"] and "a & b's.ckpt" in frame["text"]
        assert frame["text"].index("Not yet") < frame["text"].index("Indistinguishable")
        assert frame["drawn"] == [True] * 4
        assert frame["overflow"] == 0
        assert frame["colour"] == "rgb(11, 107, 74)"
    assert frames[0]["fold"] < 400

    assert 3 <= printed_pages(address, "report.html") <= 8
    assert set(asked) - {"/favicon.ico"} == {"/inspector.html", "/report.html"}


@pytest.mark.slow
def test_the_overview_and_a_certificate_keep_tickets_as_text(server):
    address, asked = server
    request(child="模型 " + "x" * 40)
    store = Store("unlearn")
    late = store.record(["row-1"], received="2024-01-31", ticket=MARKUP)
    store.extend(late, days=1, reason=MARKUP)
    write_overview("all.html", store)
    store.certificate(late, "certificate.html", id="row-1")

    frames = inspected(address, "all.html", "certificate.html")
    for frame in frames:
        assert MARKUP in frame["text"] and "1 March 2024" in frame["text"]
        assert (frame["scripts"], frame["drawn"], frame["overflow"]) == (0, [], 0)
    assert [frame["title"] for frame in frames[::2]] == [
        "Erasure requests",
        "Certificate, request 2",
    ]
    assert "overdue" in frames[0]["text"] and "↳ 模型" in frames[0]["text"]
    assert "Not yet" in frames[2]["text"] and frames[2]["colour"] == "rgb(176, 42, 30)"
    assert max(frame["fold"] for frame in frames[::2]) < 450
    assert printed_pages(address, "certificate.html") == 1
    assert set(asked) <= {"/favicon.ico", "/inspector.html", "/all.html", "/certificate.html"}
