"""How often the verdict flags an honest retraining, and how often it catches a bad model.

    python benchmarks/verdict.py

Each round draws 2,000 training and 2,000 test images from Fashion-MNIST, and trains an original and
four models without the forget set. Each of the four is then judged against one, two and three of
the others. The learning rate is constant in every other round, which makes seeds differ more.
"""

import argparse
import copy
from collections import Counter, defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from fashion_mnist import fashion_mnist
from torch import Tensor, nn

from lightning_unlearn import evaluate
from lightning_unlearn.evaluation import Relearning

CASES = ("100 mislabelled", "300 random", "20 random", "one class", "regression, 300 random")
TRAINING, BATCH, EPOCHS = 2000, 250, 50
Pair = tuple[Tensor, Tensor]


def draw(case: str, images: Tensor, labels: Tensor, seed: int) -> dict[str, Pair]:
    torch.manual_seed(seed)
    rows = torch.randperm(len(images))[: 2 * TRAINING]
    x, y = images[rows], labels[rows]
    forget = torch.arange(TRAINING) < (20 if case == "20 random" else 300)
    if case == "100 mislabelled":
        forget = torch.arange(TRAINING) < 100
        y[:100] = (y[:100] + torch.randint(1, 10, (100,))) % 10
    elif case == "one class":
        forget = y[:TRAINING] == seed % 10
    elif case.startswith("regression"):
        # The brightness of the lower half of an image, from its upper half.
        x, y = x[:, :98], x[:, 98:].mean(1, keepdim=True)
    seen_x, seen_y = x[:TRAINING], y[:TRAINING]
    return {
        "forget": (seen_x[forget], seen_y[forget]),
        "retain": (seen_x[~forget], seen_y[~forget]),
        "test": (x[TRAINING:], y[TRAINING:]),
    }


def loss_for(y: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    return F.mse_loss if y.is_floating_point() else F.cross_entropy


def train(x: Tensor, y: Tensor, seed: int, *, decay: bool) -> nn.Module:
    torch.manual_seed(seed)
    outputs = 1 if y.is_floating_point() else 10
    model = nn.Sequential(nn.Linear(x.shape[1], 128), nn.ReLU(), nn.Linear(128, outputs))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    for epoch in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = 0.01 * (1 - decay * epoch / EPOCHS)
        for rows in torch.randperm(len(x)).tensor_split(TRAINING // BATCH):
            optimizer.zero_grad()
            loss_for(y)(model(x[rows]), y[rows]).backward()
            optimizer.step()
    return model


def ascend(model: nn.Module, x: Tensor, y: Tensor) -> nn.Module:
    model = copy.deepcopy(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(50):
        optimizer.zero_grad()
        (-loss_for(y)(model(x), y)).backward()
        optimizer.step()
    return model


def one_round(sets: dict[str, Pair], seed: int, tally: dict[str, Counter[str]]) -> None:
    everything = [torch.cat(parts) for parts in zip(sets["forget"], sets["retain"], strict=True)]
    original = train(*everything, 10 * seed, decay=seed % 2 == 0)
    honest = [train(*sets["retain"], 10 * seed + n, decay=seed % 2 == 0) for n in range(1, 5)]
    sets = sets | {"retain": tuple(part[:256] for part in sets["retain"])}

    def outcome(model: nn.Module, references: list[nn.Module], relearn: bool = False) -> str:
        attack = relearn and Relearning(steps=20)
        arguments = {"original": original, "retrained": references, "relearning": attack}
        return evaluate(model, **sets, **arguments, resamples=200).verdict.outcome

    for place, model in enumerate(honest):
        others = honest[place + 1 :] + honest[:place]
        for count in (1, 2, 3):
            tally[f"honest {count}"][outcome(model, others[:count], relearn=count == 3)] += 1
    tally["untouched"][outcome(original, honest[:3])] += 1
    tally["ascent"][outcome(ascend(original, *sets["forget"]), honest[:3])] += 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=14)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    images, labels = fashion_mnist(train=True).tensors
    images = (F.avg_pool2d(images, 2).flatten(1) - 0.3) * 3
    print(
        "| Forget set | Honest, flagged: 1 reference | 2 | 3 | Honest, cleared "
        "| Untouched, under-forgotten | Untouched, cleared | Ascent, over-forgotten |"
    )
    print("|---" * 8 + "|")
    for case in arguments.cases:
        tally: dict[str, Counter[str]] = defaultdict(Counter)
        for seed in range(arguments.rounds):
            one_round(draw(case, images, labels, seed), seed, tally)
        cells = [(f"honest {count}", "under_forgotten", "over_forgotten") for count in (1, 2, 3)]
        cells += [
            ("honest 3", "indistinguishable"),
            ("untouched", "under_forgotten"),
            ("untouched", "indistinguishable"),
            ("ascent", "over_forgotten"),
        ]
        counts = [
            f"{sum(tally[who][outcome] for outcome in outcomes)}/{tally[who].total()}"
            for who, *outcomes in cells
        ]
        print(f"| {' | '.join([case, *counts])} |", flush=True)


if __name__ == "__main__":
    main()
