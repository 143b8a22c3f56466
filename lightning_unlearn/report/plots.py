"""The report's charts, as SVG inside data URLs, so that the page loads nothing."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lightning_unlearn.report.formats import ROLES

# Okabe and Ito's colours, with line styles and hatching that also survive a grey print.
_COLOURS = {"original": "#d55e00", "unlearned": "#0072b2", "retrained": "#009e73"}
_LINES = {"original": ":", "unlearned": "-", "retrained": "--"}
_HATCHES = {"original": "..", "unlearned": "", "retrained": "//"}
_GREY = "#66707a"
_WIDTH = 8.6
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _GREY,
    "legend.frameon": False,
    "hatch.linewidth": 0.6,
    "svg.hashsalt": "report",
}


def draw(evaluation: Mapping[str, Any]) -> dict[str, str]:
    """A data URL for each chart that the evaluation has numbers for."""
    plots = {"losses": _losses, "roc": _roc, "groups": _groups, "relearning": _relearning}
    images = {}
    # The caller's own matplotlib settings, such as LaTeX text, must not reach the page.
    with mpl.rc_context():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        for name, plot in plots.items():
            if chart := evaluation["charts"].get(name):
                figure, buffer = Figure((_WIDTH, 2.7), layout="constrained"), io.BytesIO()
                plot(figure, chart, evaluation)
                figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
                encoded = base64.b64encode(buffer.getvalue()).decode()
                images[name] = f"data:image/svg+xml;base64,{encoded}"
    return images


def _losses(figure: Figure, chart: Mapping[str, Any], evaluation: Mapping[str, Any]) -> None:
    roles = [role for role in ROLES if role in chart["models"]]
    panels = figure.subplots(1, len(roles), sharex=True, sharey=True, squeeze=False)[0]
    for role, axes in zip(roles, panels, strict=True):
        shares = chart["models"][role]
        style = {"fill": True, "color": _COLOURS[role], "alpha": 0.75, "label": "forget set"}
        axes.stairs(shares["forget"], chart["edges"], **style)
        if any(shares["unseen"]):
            axes.stairs(shares["unseen"], chart["edges"], color="black", label="unseen samples")
        axes.set(title=role.capitalize(), xlabel="loss")
        if chart["logarithmic"]:
            axes.set_xscale("log")
            axes.minorticks_off()
        axes.legend(loc="upper left", handlelength=1)
    panels[0].set(ylabel="share of samples", ylim=(0, panels[0].get_ylim()[1] * 1.25))
    panels[0].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _roc(figure: Figure, charts: Mapping[str, Any], evaluation: Mapping[str, Any]) -> None:
    names = {"mia": "Loss attack", "ulira": "U-LiRA, on shadow models"}
    # The last panel enlarges the strongest attack's corner, where its accusations are safest.
    shown = [(name, False) for name in charts] + [("ulira" if "ulira" in charts else "mia", True)]
    panels = figure.subplots(1, len(shown), squeeze=False)[0]
    for (name, zoomed), axes in zip(shown, panels, strict=True):
        axes.plot([0, 1], [0, 1], color=_GREY, linewidth=0.7, label="chance")
        _lines(axes, charts[name]["false"], charts[name]["models"])
        title = names.get(name, f"{name.removeprefix('mia_').capitalize()} attack")
        axes.set_title(
            f"{title.partition(',')[0]}, enlarged" if zoomed else title, parse_math=False
        )
        highest = max(
            np.interp(0.1, charts[name]["false"], y) for y in charts[name]["models"].values()
        )
        top = 1.1 * max(highest, 0.1) if zoomed else 1.02
        axes.set(xlim=(0, 0.1 if zoomed else 1), ylim=(-0.02 * top, top), xlabel="false alarms")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[0].set_ylabel("forget samples found")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)


def _groups(figure: Figure, groups: Any, evaluation: Mapping[str, Any]) -> None:
    axes = figure.subplots()
    measured = {each["name"]: each for each in evaluation["measurements"]}
    fraction = evaluation["metric"]["fraction"]
    for place, role in enumerate(ROLES):
        cells = [measured[group["metric"]][role] for group in groups]
        bars = axes.bar(
            np.arange(len(groups)) + 0.27 * (place - 1),
            [cell["value"] if cell else 0 for cell in cells],
            0.25,
            color=_COLOURS[role],
            edgecolor="white",
            hatch=_HATCHES[role],
            label=role,
        )
        axes.bar_label(bars, fmt="{:.0%}" if fraction else "{:.3g}", fontsize=8, padding=1)
    labels = ["{}-{}%\n".format(*g["percentiles"]) + f"n = {g['samples']:,d}" for g in groups]
    axes.set_xticks(range(len(groups)), labels, parse_math=False)
    axes.set_xlabel("percentile of memorisation, most memorised first")
    _metric_axis(figure, axes, evaluation)


def _relearning(figure: Figure, chart: Mapping[str, Any], evaluation: Mapping[str, Any]) -> None:
    figure.set_figheight(2.1)
    axes = figure.subplots()
    metric = f"forget_{evaluation['metric']['name']}"
    [original] = [each["original"] for each in evaluation["measurements"] if each["name"] == metric]
    before = {"original": [original["value"]] * len(chart["steps"])} if original else {}
    _lines(axes, chart["steps"], {**before, **chart["models"]})
    axes.set_xlabel("steps of fine-tuning on other data")
    axes.set_xticks(chart["steps"])
    _metric_axis(figure, axes, evaluation)


def _lines(axes: Any, x: Any, series: Mapping[str, Any]) -> None:
    for role in ROLES:
        if role in series:
            axes.plot(
                x, series[role], _LINES[role], color=_COLOURS[role], label=role, linewidth=1.8
            )


def _metric_axis(figure: Figure, axes: Any, evaluation: Mapping[str, Any]) -> None:
    axes.set_ylabel(f"forget {evaluation['metric']['name']}", parse_math=False)
    if evaluation["metric"]["fraction"]:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside right center")
