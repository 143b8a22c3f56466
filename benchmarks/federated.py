"""A client leaves a federation of ten: FedMemPrune beside retraining and the baselines.

    python -m benchmarks.federated --split iid --work federated-benchmark
    python -m benchmarks.federated --split dirichlet --work federated-benchmark

Each stage is kept in the work folder, so a second call measures only what is new.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import lightning as L
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.fashion_mnist import fashion_mnist
from lightning_unlearn.federated import (
    Federation,
    FedFineTune,
    FedMemPrune,
    ProjectedAscent,
    evaluate_federation,
    local_fairness,
    split_dirichlet,
    split_iid,
)

CLIENTS, ROWS, BATCH, LOCAL_EPOCHS, ROUNDS = 10, 5000, 50, 4, 60
LEAVING = "0"
METHODS: dict[str, Any] = {
    "fine-tuning": FedFineTune(),
    "ascent": ProjectedAscent(),
    "ascent, no repair": ProjectedAscent(rounds=0),
    "ascent, no limit": ProjectedAscent(max_loss=1e9),
    "FedMemPrune": FedMemPrune(),
    **{
        f"{ratio}, 10 rounds": FedMemPrune(ratio=ratio, rounds=10) for ratio in (0.3, 0.5, 0.7, 0.9)
    },
    "random, 10 rounds": FedMemPrune(select="random", rounds=10),
}
COLUMNS = ("top 5%", "closed", "90-95%", "forget", "test", "MIA AUC", "held-out", "own data")

Curve = list[tuple[float, float]]
"""CPU seconds and test accuracy after each round, and at the end of the call."""


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()]
        self.net = nn.Sequential(nn.Flatten(), *layers, nn.Linear(128, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class WholeBatches(TensorDataset):
    """Fetches a batch in one step."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows)]


class Clock:
    """Scores each round's model, with the time for that left out."""

    def __init__(self, test: tuple[Tensor, Tensor]) -> None:
        self._test = test
        self.curve: Curve = []
        self.restart()

    def restart(self) -> None:
        self._zero = time.process_time()

    @torch.no_grad()
    def __call__(self, _: object, model: nn.Module) -> None:
        paused = time.process_time()
        images, labels = self._test
        accuracy = (model(images).argmax(1) == labels).double().mean().item()
        self.curve.append((paused - self._zero, accuracy))
        self._zero += time.process_time() - paused


class Experiment:
    """Each client has a share of the training images, of which it trains on a fifth."""

    def __init__(self, split: str, folder: Path) -> None:
        self.folder = folder
        images, labels = fashion_mnist(train=True)[: 5 * ROWS]
        pool = TensorDataset(_centred(images), labels)
        shares = (
            split_iid(pool, CLIENTS)
            if split == "iid"
            else split_dirichlet(pool, CLIENTS, 0.5, labels=labels)
        )
        self.own, self.held_out = {}, {}
        for number, share in enumerate(shares):
            rows = list(share.indices)
            self.own[str(number)] = pool[rows[::5]]
            self.held_out[str(number)] = pool[[row for n, row in enumerate(rows) if n % 5]]
        images, labels = fashion_mnist(train=False).tensors
        self.test = _centred(images), labels

    def federation(self, store: str) -> Federation:
        torch.manual_seed(0)
        loaders = {
            name: DataLoader(WholeBatches(*rows), BATCH, shuffle=True, collate_fn=list)
            for name, rows in self.own.items()
        }
        return Federation(
            Classifier(),
            loaders,
            self.folder / store,
            local_epochs=LOCAL_EPOCHS,
            trainer_options={"accelerator": "cpu"},
        )

    def stage(self, name: str, work: Callable[[Clock], nn.Module]) -> tuple[nn.Module, Curve]:
        weights, curve = (self.folder / f"{name}.{kind}" for kind in ("safetensors", "json"))
        if not curve.exists():
            clock = Clock(self.test)
            model = work(clock)
            clock(None, model)
            save_file(model.state_dict(), weights)
            curve.write_text(json.dumps(clock.curve))
        model = Classifier()
        model.load_state_dict(load_file(weights))
        return model.eval(), json.loads(curve.read_text())

    def fit(self, clock: Clock) -> nn.Module:
        federation = self.federation("store")
        federation.fit(ROUNDS, on_round=clock)
        return federation.model

    def unlearned(self, method: Any) -> tuple[nn.Module, Curve]:
        def request(clock: Clock) -> nn.Module:
            shutil.rmtree(self.folder / "request", ignore_errors=True)
            shutil.copytree(self.folder / "store", self.folder / "request")
            federation = self.federation("request")
            clock.restart()
            return federation.unlearn(LEAVING, method, on_round=clock).model

        return self.stage(str(method), request)

    def reference(self, seed: int) -> nn.Module:
        def retrain(_: Clock) -> nn.Module:
            return self.federation("store").retrained(LEAVING, seed=seed)

        return self.stage(f"reference {seed}", retrain)[0]


def _centred(images: Tensor) -> Tensor:
    return (images - 0.3) / 0.35


def time_to_beat(curve: Curve) -> float:
    """Print how retraining went, and return when it first had its final accuracy."""
    total, final = curve[-1]
    print(f"Retraining: {total:.1f} s, {final:.2%}.")
    firsts = [
        next((n, seconds) for n, (seconds, accuracy) in enumerate(curve, 1) if accuracy >= goal)
        for goal in (final, final - 0.005)
    ]
    for title, (number, seconds) in zip(("that", "half a point less"), firsts, strict=True):
        print(f"It first has {title} in round {number}, after {seconds:.1f} s.")
    return firsts[0][1]


def report(experiment: Experiment, methods: dict[str, Any]) -> None:
    original, _ = experiment.stage("original", experiment.fit)
    exact, curve = experiment.unlearned("retrain")
    models = {name: experiment.unlearned(method) for name, method in methods.items()}
    references = [exact, experiment.reference(1), experiment.reference(2)]
    remaining = {name: rows for name, rows in experiment.own.items() if name != LEAVING}
    reached = time_to_beat(curve)
    print(f"The client that leaves has {len(experiment.own[LEAVING][1])} images.")
    print(f"{'':20}" + "".join(f"{title:>9}" for title in (*COLUMNS, "seconds", "of that")))

    def own_data(model: nn.Module) -> float:
        return local_fairness(model, original=original, clients=remaining).deviation

    for name, (model, points) in {"untouched": (original, [(0.0, 0.0)]), **models}.items():
        evaluation = evaluate_federation(
            model,
            original=original,
            retrained=references,
            forget=experiment.own[LEAVING],
            clients=remaining,
            local_tests={name: experiment.held_out[name] for name in remaining},
            test=experiment.test,
            unseen=experiment.held_out[LEAVING],
            resamples=100,
        )
        top = [each["gme_top_accuracy"] for each in (evaluation.original, evaluation.retrained)]
        if name == "untouched":
            mean = sum(map(own_data, references)) / len(references)
            print(_row("retrained, mean of 3", evaluation.retrained, top, mean))
        seconds = points[-1][0]
        row = _row(name, evaluation.metrics, top, own_data(model))
        print(f"{row}{seconds:9.1f}{seconds / reached:9.2f}")


def _row(name: str, metrics: dict[str, float], top: list[float], own_data: float) -> str:
    figures = (
        metrics["gme_top_accuracy"],
        (top[0] - metrics["gme_top_accuracy"]) / (top[0] - top[1]),
        *(metrics[f"{kind}_accuracy"] for kind in ("gme_90_95", "forget", "test")),
        metrics["mia_auc"],
        metrics["local_fairness"],
        own_data,
    )
    return f"{name:20}" + "".join(f"{100 * figure:9.2f}" for figure in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=("iid", "dirichlet"), required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the stages")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    folder = arguments.work / arguments.split
    folder.mkdir(parents=True, exist_ok=True)
    report(Experiment(arguments.split, folder), METHODS)


if __name__ == "__main__":
    main()
