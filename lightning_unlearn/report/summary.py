"""An evaluation in a few lines, for a terminal or a notebook."""

import textwrap
from collections.abc import Mapping
from html import escape
from typing import Any

from lightning_unlearn.report.formats import difference, headline_metrics, number, roles


def summary_text(evaluation: Mapping[str, Any]) -> str:
    verdict, rows = evaluation["verdict"], _rows(evaluation)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    table = [
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows
    ]
    body = [*textwrap.wrap(verdict["explanation"], 96), *table]
    for note in _footnotes(evaluation):
        body += textwrap.wrap(note, 96)
    lines = [verdict["headline"], *(f"  {line}".rstrip() for line in body)]
    return "\n".join("".join(c if c.isprintable() else repr(c)[1:-1] for c in x) for x in lines)


def summary_html(evaluation: Mapping[str, Any]) -> str:
    verdict = evaluation["verdict"]
    table = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>"
        for row in _rows(evaluation)
    )
    return (
        f"<p><b>{escape(verdict['headline'])}.</b> {escape(verdict['explanation'])}</p>"
        f"<table>{table}</table><p>{escape(' '.join(_footnotes(evaluation)))}</p>"
    )


def _rows(evaluation: Mapping[str, Any]) -> list[list[str]]:
    columns = roles(evaluation)
    columns += ["gap"] if "retrained" in columns else []
    rows = [["", *columns]]
    for each in headline_metrics(evaluation):
        cells = [
            (difference if column == "gap" else number)(each[column]["value"], each)
            if each[column]
            else "-"
            for column in columns
        ]
        rows.append([each["name"], *cells])
    return rows


def _footnotes(evaluation: Mapping[str, Any]) -> list[str]:
    missing = [each["name"] for each in evaluation["measurements"] if each["missing"]]
    absent = [f"Not computed (.missing says why): {', '.join(missing)}."] if missing else []
    return [*evaluation["notes"], *absent]
