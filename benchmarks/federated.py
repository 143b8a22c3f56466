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
from torch.utils.data import DataLoader, Subset, TensorDataset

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
    "FedMemPrune 0.3": FedMemPrune(ratio=0.3),
    "FedMemPrune 0.7": FedMemPrune(ratio=0.7),
    "FedMemPrune 0.9": FedMemPrune(ratio=0.9),
}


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


class Experiment:
    """Each client has a share of the training images, of which it trains on a fifth."""

    def __init__(self, split: str, folder: Path) -> None:
        self.folder = folder
        images, labels = fashion_mnist(train=True).tensors
        pool = TensorDataset(_centred(images[: 5 * ROWS]), labels[: 5 * ROWS])
        shares = (
            split_iid(pool, CLIENTS)
            if split == "iid"
            else split_dirichlet(pool, CLIENTS, 0.5, labels=labels[: 5 * ROWS])
        )
        self.loaders, self.held_out = {}, {}
        for number, share in enumerate(shares):
            own = list(share.indices)
            self.loaders[str(number)] = DataLoader(Subset(pool, own[::5]), BATCH, shuffle=True)
            self.held_out[str(number)] = pool[[row for n, row in enumerate(own) if n % 5]]
        images, labels = fashion_mnist(train=False).tensors
        self.test = _centred(images), labels

    def federation(self, store: str) -> Federation:
        torch.manual_seed(0)
        options = {"accelerator": "cpu"}
        return Federation(
            Classifier(),
            self.loaders,
            self.folder / store,
            local_epochs=LOCAL_EPOCHS,
            trainer_options=options,
        )

    def stage(self, name: str, work: Callable[["Clock"], nn.Module]) -> tuple[nn.Module, Any]:
        """A model, and its seconds and test accuracy after each round."""
        weights, curve = (self.folder / f"{name}.{kind}" for kind in ("safetensors", "json"))
        if not curve.exists():
            clock = Clock(self.test)
            model = work(clock)
            clock(None, model)
            save_file(model.state_dict(), weights)
            curve.write_text(json.dumps(clock.points))
        model = Classifier()
        model.load_state_dict(load_file(weights))
        return model.eval(), json.loads(curve.read_text())

    def fit(self, clock: "Clock") -> nn.Module:
        federation = self.federation("store")
        federation.fit(ROUNDS, on_round=clock)
        return federation.model

    def unlearned(self, name: str, method: Any) -> tuple[nn.Module, Any]:
        def request(clock: Clock) -> nn.Module:
            shutil.rmtree(self.folder / "request", ignore_errors=True)
            shutil.copytree(self.folder / "store", self.folder / "request")
            federation = self.federation("request")
            clock.restart()
            return federation.unlearn(LEAVING, method, on_round=clock).model

        return self.stage(name if method is None else repr(method), request)

    def reference(self, seed: int) -> nn.Module:
        federation = self.federation("store")
        return self.stage(f"reference {seed}", lambda _: federation.retrained(LEAVING, seed=seed))[0]


class Clock:
    """Scores each round's model, with the time for that left out."""

    def __init__(self, test: tuple[Tensor, Tensor]) -> None:
        self._test = test
        self.points: list[tuple[float, float]] = []
        self.restart()

    def restart(self) -> None:
        self._zero = time.perf_counter()

    @torch.no_grad()
    def __call__(self, _: object, model: nn.Module) -> None:
        paused = time.perf_counter()
        images, labels = self._test
        accuracy = (model(images).argmax(1) == labels).double().mean().item()
        self.points.append((paused - self._zero, accuracy))
        self._zero += time.perf_counter() - paused


def _centred(images: Tensor) -> Tensor:
    return (images - 0.3) / 0.35


def report(experiment: Experiment, methods: dict[str, Any]) -> None:
    original, _ = experiment.stage("original", experiment.fit)
    exact, curve = experiment.unlearned("retraining", None)
    references = [exact, experiment.reference(1), experiment.reference(2)]
    final = curve[-1][1]
    rounds, reached = next((n, t) for n, (t, accuracy) in enumerate(curve, 1) if accuracy >= final)
    near = next((n, t) for n, (t, accuracy) in enumerate(curve, 1) if accuracy >= final - 0.005)
    print(f"Retraining: {curve[-1][0]:.1f} s. It first has its final accuracy, {final:.2%},")
    print(f"in round {rounds}, after {reached:.1f} s; 0.5 less in round {near[0]}, {near[1]:.1f} s.")
    remaining = {name: each for name, each in experiment.loaders.items() if name != LEAVING}
    columns = ("top 5%", "closed", "90-95%", "forget", "test", "MIA AUC", "held-out", "own data")
    print(f"{'':20}" + "".join(f"{title:>9}" for title in (*columns, "seconds", "of that")))
    models = {"untouched": (original, [(0.0, 0.0)])}
    models |= {name: experiment.unlearned(name, method) for name, method in methods.items()}
    for name, (model, points) in models.items():
        evaluation = evaluate_federation(
            model,
            original=original,
            retrained=references,
            forget=experiment.loaders[LEAVING].dataset,
            clients=remaining,
            local_tests={name: experiment.held_out[name] for name in remaining},
            test=experiment.test,
            unseen=experiment.held_out[LEAVING],
            resamples=100,
        )
        top = [each["gme_top_accuracy"] for each in (evaluation.original, evaluation.retrained)]
        if name == "untouched":
            print(f"(The client has {evaluation.samples['forget']} images.)")
            own = [local_fairness(r, original=original, clients=remaining) for r in references]
            mean = sum(each.deviation for each in own) / len(own)
            print(_row("retrained, mean of 3", evaluation.retrained, top, mean))
        own_data = local_fairness(model, original=original, clients=remaining).deviation
        seconds = points[-1][0]
        print(f"{_row(name, evaluation.metrics, top, own_data)}{seconds:9.1f}{seconds / reached:9.2f}")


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
