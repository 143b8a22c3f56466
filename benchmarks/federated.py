"""A client leaves a federation: every method at its defaults, beside retraining and cheap rivals.

    python -m benchmarks.federated --split iid --work federated-benchmark
    python -m benchmarks.federated --split dirichlet --work federated-benchmark

Each stage is kept in the work folder, so a second call measures only what is new.
"""

import argparse
import json
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import lightning as L
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.fashion_mnist import fashion_mnist
from lightning_unlearn.evaluation.calibrated_attack import calibrated_auc
from lightning_unlearn.federated import (
    FedAU,
    Federation,
    FedFineTune,
    FedMemPrune,
    FedOSD,
    FedRecovery,
    NoT,
    ProjectedAscent,
    RapidRetrain,
    evaluate_federation,
    split_dirichlet,
    split_iid,
)
from lightning_unlearn.federated.recognition import recognitions, shortfall
from lightning_unlearn.methods._approximate.scorer import Scores

CLIENTS, ROWS, BATCH, LOCAL_EPOCHS, ROUNDS, SHORT_ROUNDS = 5, 3000, 60, 3, 30, 6
LEAVING = "0"
METHODS: dict[str, Any] = {
    "Fine-tuning": FedFineTune(),
    "Random reset": FedMemPrune(select="random"),
    **{
        kind.__name__: kind()
        for kind in (FedMemPrune, ProjectedAscent, RapidRetrain, FedRecovery, FedAU, FedOSD, NoT)
    },
}
COLUMNS = {
    "Top group": "gme_top_accuracy",
    "Erased": "forget_accuracy",
    "Test": "test_accuracy",
    "Unevenness": "local_fairness",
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


class WholeBatches(TensorDataset):
    """Fetches a batch in one step."""

    def __getitems__(self, rows: list[int]) -> tuple[Tensor, ...]:
        return self[torch.tensor(rows)]


class Experiment:
    """Each client has a share of the training images, of which it trains on a fifth."""

    def __init__(self, split: str, folder: Path, seed: int) -> None:
        self.folder, self.seed = folder / f"{split}-{seed}", seed
        self.folder.mkdir(parents=True, exist_ok=True)
        images, labels = fashion_mnist(train=True)[: 5 * ROWS]
        pool = TensorDataset(_centred(images), labels)
        shares = (
            split_iid(pool, CLIENTS, seed=seed)
            if split == "iid"
            else split_dirichlet(pool, CLIENTS, 0.5, labels=labels, seed=seed)
        )
        self.own, self.held_out = {}, {}
        for number, share in enumerate(shares):
            rows = list(share.indices)
            self.own[str(number)] = pool[rows[::5]]
            self.held_out[str(number)] = pool[[row for n, row in enumerate(rows) if n % 5]]
        images, labels = fashion_mnist(train=False).tensors
        self.test = _centred(images), labels
        self.original, self.fit_seconds = self.stage("original", lambda: self._fit("store"))
        self.references = [self.reference(seed + 100 * number) for number in (1, 2)]

    def federation(self, store: str, **options: Any) -> Federation:
        torch.manual_seed(self.seed)
        loaders = {
            name: DataLoader(WholeBatches(*rows), BATCH, shuffle=True, collate_fn=list)
            for name, rows in self.own.items()
        }
        return Federation(
            Classifier(),
            loaders,
            self.folder / store,
            local_epochs=LOCAL_EPOCHS,
            seed=self.seed,
            trainer_options={"accelerator": "cpu"},
            **options,
        )

    def stage(self, name: str, work: Callable[[], nn.Module]) -> tuple[nn.Module, float]:
        """A model, and the CPU time that it took."""
        weights, seconds = (self.folder / f"{name}.{kind}" for kind in ("safetensors", "json"))
        if not seconds.exists():
            started = time.process_time()
            model = work()
            spent = time.process_time() - started
            save_file(model.state_dict(), weights)
            seconds.write_text(json.dumps(spent))
        model = Classifier()
        model.load_state_dict(load_file(weights))
        return model.eval(), json.loads(seconds.read_text())

    def _fit(self, store: str, rounds: int = ROUNDS, without: str | None = None) -> nn.Module:
        shutil.rmtree(self.folder / store, ignore_errors=True)
        federation = self.federation(store, keep_updates=without is None)
        federation.clients.pop(without, None)
        federation.fit(rounds)
        return federation.model

    def retrained(self, rounds: int) -> tuple[nn.Module, float]:
        """The bits of an exact request, without the cost of keeping FedRecovery's sums."""
        return self.stage(f"retrained {rounds}", lambda: self._fit("twin", rounds, LEAVING))

    def unlearned(self, method: Any) -> tuple[nn.Module, float]:
        shutil.rmtree(self.folder / "request", ignore_errors=True)
        shutil.copytree(self.folder / "store", self.folder / "request")
        federation = self.federation("request")
        # Without the guard, a method that ruins the model shows that in place of a rollback.
        request = partial(federation.unlearn, LEAVING, method, max_utility_drop=None)
        return self.stage(str(method), lambda: request().model)

    def reference(self, seed: int) -> nn.Module:
        federation = self.federation("store")
        return self.stage(f"reference {seed}", lambda: federation.retrained(LEAVING, seed=seed))[0]

    def scores(self, model: nn.Module) -> dict[str, float]:
        """In per cent."""
        remaining = {name: rows for name, rows in self.own.items() if name != LEAVING}
        forget, unseen = self.own[LEAVING], self.held_out[LEAVING]
        metrics = evaluate_federation(
            model,
            original=self.original,
            retrained=self.references,
            forget=forget,
            clients=remaining,
            local_tests={name: self.held_out[name] for name in remaining},
            test=self.test,
            unseen=unseen,
            relearning=True,
            resamples=100,
        ).metrics
        scores = {title: metrics[name] for title, name in COLUMNS.items()}
        scores["Attack"] = calibrated_auc(model, self.references, forget, unseen)
        scores["Forgot"] = self.has_forgotten(model)
        scores["Relearnt"] = metrics["relearn_accuracy"]
        return {title: 100 * score for title, score in scores.items()}

    def has_forgotten(self, model: nn.Module) -> bool:
        """As a request judges it, when it is given the client's rows and unseen ones like them."""
        before, after = (
            recognitions(_scores(each, self.own[LEAVING]), _scores(each, self.held_out[LEAVING]))
            for each in (self.original, model)
        )
        return not shortfall(before, after)

    def rows(self, methods: dict[str, Any]) -> dict[str, dict[str, float]]:
        models = {
            "Untouched": (self.original, 0.0),
            "Retraining": self.retrained(ROUNDS),
            "Short retrain": self.retrained(SHORT_ROUNDS),
            **{name: self.unlearned(method) for name, method in methods.items()},
        }
        full = models["Retraining"][1]
        print(
            f"Seed {self.seed}: {len(self.own[LEAVING][1])} images leave; {full:.1f} s to retrain."
        )
        return {
            name: self.scores(model) | {"Time": 100 * seconds / full}
            for name, (model, seconds) in models.items()
        }


@torch.no_grad()
def _scores(model: nn.Module, rows: tuple[Tensor, ...]) -> Scores:
    outputs, labels = model(rows[0]), rows[1]
    losses = nn.functional.cross_entropy(outputs, labels, reduction="none")
    return Scores(losses.double(), (outputs.argmax(1) == labels).double(), labels)


def _centred(images: Tensor) -> Tensor:
    return (images - 0.3) / 0.35


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=("iid", "dirichlet"), required=True)
    parser.add_argument("--work", type=Path, required=True, help="a folder for the stages")
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=[1, 2, 3], help="the defaults were chosen on 0"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    runs = [Experiment(arguments.split, arguments.work, s).rows(METHODS) for s in arguments.seeds]
    titles = list(runs[0]["Untouched"])
    print(f"| | {' | '.join(titles)} | Test, by seed |\n|{'---|' * (len(titles) + 2)}")
    for name in runs[0]:
        cells = [f"{mean(run[name][title] for run in runs):.1f}" for title in titles]
        tests = sorted(run[name]["Test"] for run in runs)
        print(f"| {name} | {' | '.join(cells)} | {tests[0]:.1f} to {tests[-1]:.1f} |")


if __name__ == "__main__":
    main()
