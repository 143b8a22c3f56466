"""Deletion speed and accuracy on Fashion-MNIST: python benchmarks/sisa.py [PART ...].

mlp, cnn   SISA with 5 and 20 shards, for 1 to 1,000 ids, beside a plain retrain, a retrain that is
           cut short to the same accuracy, and the formula's limit.
own-mlp    The same at 20 shards, on a Dataset that is read row by row.
checked-mlp, checked-cnn
           A checked request beside an assumed one and one read of the kept rows, at 20 shards.
accuracy   Ways to keep the CNN's accuracy at a tenth of the time.
risk       One shard and 20 slices, with 5% of the rows marked as likely deletions.
ridge      A ridge head on a pretrained ResNet-18. Needs timm.
processes  Two processes beside one. Needs two idle cores.
plot       Accuracy against speed-up, from the rows that the other parts saved.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import sisa_accuracy
import sisa_isolation
import sisa_ridge
from matplotlib.figure import Figure
from sharded_models import (
    CNN,
    MLP,
    ROWS,
    Row,
    accuracy,
    loader,
    megabytes,
    new_folder,
    outputs,
    plain_retrain,
    timed,
    trainer,
)
from sisa_speed import MOST_SHARDS, sharded, speed

from lightning_unlearn import SISACallback, weights_hash


def risk(rounds: int) -> Iterator[Row]:
    marked = np.random.default_rng(0).random(ROWS) < 0.05
    store, model = new_folder(), CNN()
    own = trainer(SISACallback(store, shards=1, slices=20, erasure_risk=marked * 1.0), epochs=20)
    own.fit(model, loader())
    baseline, single = plain_retrain(CNN, epochs=20)
    requests = [timed(own.unlearn, sample)[0] for sample in np.flatnonzero(marked)[:rounds]]
    name = "CNN, 20 epochs"
    yield Row(name, "one model", 1, accuracy(outputs(single)), {"seconds": baseline})
    speed_up, details = baseline / median(requests), {"MB": megabytes(store)}
    yield Row(name, "a marked row, 20 slices", speed_up, accuracy(outputs(model)), details)


def processes(rounds: int) -> Iterator[Row]:
    """The whole ``fit`` call, starting the ranks included."""
    speed_ups, hashes = [], set()
    for _ in range(rounds):
        seconds = []
        for flags in ({}, {"strategy": "ddp_fork", "devices": 2}):
            model = MLP()
            seconds.append(timed(sharded(new_folder(), 20, **flags).fit, model, loader())[0])
            hashes.add(weights_hash(model))
        speed_ups.append(seconds[0] / seconds[1])
    details = {"rounds": speed_ups, "distinct weights": len(hashes)}
    yield Row("MLP's fit", "two processes", median(speed_ups), accuracy(outputs(model)), details)


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    for model in dict.fromkeys(row.model for row in rows if row.model != "MLP's fit"):
        own = [row for row in rows if row.model == model and row.details.get("ids", 1) == 1]
        axes.scatter([row.speed_up for row in own], [row.accuracy for row in own], label=model)
        for row in own:
            if row.speed_up > 1:
                side = -1 if row.speed_up < 8 else 1
                axes.annotate(
                    row.setting,
                    (row.speed_up, row.accuracy),
                    (6 * side, -2),
                    textcoords="offset points",
                    ha="left" if side > 0 else "right",
                    fontsize=7,
                )
    axes.set(xscale="log", xlabel="Deletion speed-up over retraining", ylabel="Test accuracy, %")
    axes.set_xticks([1, 3, 10, 30, 100, 300], ["1x", "3x", "10x", "30x", "100x", "300x"])
    axes.legend()
    figure.savefig(path, dpi=110)


def parts(sizes: list[int]) -> dict[str, Callable[[int], Iterator[Row]]]:
    own = {"dataset": sisa_isolation.OwnDataset, "shards": [MOST_SHARDS]}
    return {
        "mlp": partial(speed, MLP, sizes=sizes),
        "cnn": partial(speed, CNN, sizes=sizes),
        "own-mlp": partial(speed, MLP, sizes=sizes, **own),  # type: ignore[arg-type]
        "checked-mlp": partial(sisa_isolation.checking, MLP),
        "checked-cnn": partial(sisa_isolation.checking, CNN),
        "accuracy": sisa_accuracy.candidates,
        "risk": risk,
        "ridge": sisa_ridge.pretrained,
        "processes": processes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=[*parts([]), "plot"], metavar="PART")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ids", type=int, nargs="+", default=[1, 10, 100, 1000])
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    arguments = parser.parse_args()
    if strange := set(arguments.parts) - {*parts([]), "plot"}:
        parser.error(f"there is no part {', '.join(strange)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        if part == "plot":
            saved = sorted(arguments.out.glob("sisa-*.json"))
            rows = [Row(**row) for path in saved for row in json.loads(path.read_text())]
            plot(rows, arguments.out / "sisa.png")
            continue
        rows = []
        for row in parts(arguments.ids)[part](arguments.rounds):
            print(row, flush=True)
            rows.append(row)
        saved_rows = json.dumps([vars(row) for row in rows], default=np.ndarray.tolist)
        # The plot takes the files named sisa-*, and these parts do not change the accuracy.
        name = part if part.startswith(("checked", "own")) else f"sisa-{part}"
        (arguments.out / f"{name}.json").write_text(saved_rows)


if __name__ == "__main__":
    main()
