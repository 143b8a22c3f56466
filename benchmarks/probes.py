"""Accuracy against deletion time: probes, beside fine-tuning and SISA on the same encoder.

    python benchmarks/probes.py [--cache DIR] [--plot docs/images/probes.png] [PART ...]

It needs transformers, timm, Fashion-MNIST, and LIGHTNING_UNLEARN_DATA for Banking77 and the spoken
digits. All of it takes about an hour on one thread.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from probes_baselines import REQUEST_SIZES, SHARDS, Figures, fine_tuning, sisa
from probes_heads import ridge_probe, trained_probe
from probes_scale import at_scale
from probes_tasks import TASKS, Task

FULL = "fine-tuning"
STAGES: dict[str, Callable[[Task], Figures]] = {
    FULL: partial(fine_tuning, epochs=3),
    "fine-tuning cut short": partial(fine_tuning, epochs=1),
    "SISA": sisa,
    "TrainedProbe": trained_probe,
    "RidgeProbe": ridge_probe,
}
TITLES = {
    FULL: "Full fine-tuning",
    "fine-tuning cut short": "Fine-tuning, one epoch",
    "SISA": f"SISA, {SHARDS} shards",
}


def cached(folder: Path | None, name: str, measure: Callable[[], Figures]) -> Figures:
    if folder is None:
        return measure()
    if not (path := folder / f"{name}.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure()))
    return json.loads(path.read_text())


def request_seconds(figures: Figures, kind: str = "cpu") -> list[float]:
    """Without the library, every request is the whole training again."""
    return [figures.get("requests", {}).get(str(size), figures)[kind] for size in REQUEST_SIZES]


def print_table(task: str, results: dict[str, Figures]) -> None:
    print(f"\n{task}: CPU seconds of a request (speed-up over full fine-tuning) [by the clock]")
    for stage, figures in results.items():
        times = zip(request_seconds(figures), request_seconds(figures, "clock"), strict=True)
        cells = [f"{cpu:.2f} ({results[FULL]['cpu'] / cpu:.1f}x) [{by:.2f}]" for cpu, by in times]
        fit = f"fit anew {figures.get('fit', figures)['cpu']:.1f}"
        size = [f"{figures['MB']:.0f} MB"] if "MB" in figures else []
        print(stage, f"{figures['accuracy']:.2f}%", *cells, fit, *size, sep=" | ", flush=True)


def plot(results: dict[str, dict[str, Figures]], path: Path) -> None:
    figure = Figure(figsize=(3.6 * len(results) + 0.6, 3.9), layout="constrained")
    panels: Any = figure.subplots(1, len(results), squeeze=False)[0]
    for axes, (task, stages) in zip(panels, results.items(), strict=True):
        for stage, figures in stages.items():
            place = list(STAGES).index(stage)
            style = {"color": f"C{[7, 5, 1, 0, 2][place]}", "marker": "Dsvo^"[place]}
            seconds = request_seconds(figures)
            axes.plot(seconds, [figures["accuracy"]] * 4, label=TITLES.get(stage, stage), **style)
        axes.set(title=task, xscale="log", xlabel="CPU seconds to erase 1 to 1,000 ids")
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.margins(0.12)
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Test accuracy (%)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"Of {[*TASKS, 'scale']}. By default all.")
    parser.add_argument(
        "--cache", type=Path, help="Keep each stage's figures here, and reuse them."
    )
    parser.add_argument("--skip", action="append", default=[], help="TASK:STAGE to leave out.")
    parser.add_argument("--plot", type=Path, help="Where to draw the plot.")
    options = parser.parse_args()
    parts = options.parts or [*TASKS, "scale"]
    if strange := set(parts) - {*TASKS, "scale"}:
        parser.error(f"There is no part {strange.pop()!r}.")
    results: dict[str, dict[str, Figures]] = {}
    for task in (task for task in TASKS if task in parts):
        results[task] = {
            stage: cached(
                options.cache, f"{task}, {stage}", lambda m=measure, t=task: m(TASKS[t]())
            )
            for stage, measure in STAGES.items()
            if f"{task}:{stage}" not in options.skip
        }
        print_table(task, results[task])
    if options.plot and results:
        plot(results, options.plot)
    for rows in (10_000, 1_000_000) if "scale" in parts else ():
        print(f"{rows:,} rows:", cached(options.cache, f"{rows} rows", partial(at_scale, rows)))


if __name__ == "__main__":
    main()
