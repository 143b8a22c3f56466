"""The cost of one OrthoGrad direction, beside the paper's formulation and the floor.

    python benchmarks/orthograd.py

The floor is one forward and backward pass of each of the two batches, which is what NegGrad+
costs. The paper's formulation takes per-sample gradients with vmap and orthogonalises by QR.
"Checked" is ``orthograd_direction``, which compares two rows with one-at-a-time gradients on every
call; a request does that on its first step only.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from fashion_mnist import fashion_mnist
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.profiler import profile
from torchvision.models import resnet18

from lightning_unlearn.functional import orthograd_direction
from lightning_unlearn.functional.gradients import Vector, gradient, trainable
from lightning_unlearn.functional.orthograd import combined_direction
from lightning_unlearn.functional.per_sample import PerSampleGradients

Batch = tuple[Tensor, Tensor]
ALPHA = 0.5


def loss(model: nn.Module, batch: Batch) -> Tensor:
    return F.cross_entropy(model(batch[0]), batch[1])


def mlp() -> nn.Module:
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)]
    return nn.Sequential(nn.Flatten(), *layers)


def resnet_with_lora() -> nn.Module:
    model = resnet18(num_classes=10)
    layers = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    # Adapters start at zero, which would leave half of the gradients at zero.
    config = LoraConfig(r=8, target_modules=layers, init_lora_weights=False)
    return inject_adapter_in_model(config, model)


def batches(k: int, colour: bool) -> tuple[Batch, Batch]:
    images, labels = fashion_mnist(train=False)[: 2 * k]
    if colour:
        images = F.pad(images, (2, 2, 2, 2)).repeat(1, 3, 1, 1)
    return (images[:k], labels[:k]), (images[k:], labels[k:])


def flat(vector: Vector) -> Tensor:
    return torch.cat([part.flatten() for part in vector.values()])


def vmap_and_qr(model: nn.Module, forget: Batch, retain: Batch) -> Tensor:
    def loss_of_one(weights: Vector, image: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(torch.func.functional_call(model, weights, image[None]), label[None])

    ascent = flat(gradient(loss(model, forget), trainable(model)))
    weights = {name: parameter.detach() for name, parameter in trainable(model).items()}
    parts = torch.func.vmap(torch.func.grad(loss_of_one), (None, 0, 0))(weights, *retain)
    matrix = torch.cat([part.flatten(1) for part in parts.values()], 1)
    del parts
    basis = torch.linalg.qr(matrix.T).Q
    return ALPHA * matrix.mean(0) - (1 - ALPHA) * (ascent - basis @ (basis.T @ ascent))


def contenders(model: nn.Module, forget: Batch, retain: Batch) -> dict[str, Callable[[], object]]:
    per_sample = PerSampleGradients(model, loss)
    parameters = per_sample.parameters

    def step() -> Vector:
        ascent = gradient(loss(model, forget), parameters)
        return combined_direction(*per_sample(retain), ascent, ALPHA)

    paper = vmap_and_qr(model, forget, retain)
    difference = (flat(step()) - paper).norm() / paper.norm()
    size = sum(parameter.numel() for parameter in parameters.values())
    print(
        f"{size:,} trainable parameters, path {per_sample.path}, {difference:.0e} from QR's result"
    )
    return {
        "floor": lambda: [gradient(loss(model, b), parameters) for b in (forget, retain)],
        "OrthoGrad": step,
        "OrthoGrad, checked": lambda: orthograd_direction(model, loss, forget, retain, ALPHA),
        "vmap and QR": lambda: vmap_and_qr(model, forget, retain),
    }


def peak_megabytes(work: Callable[[], object]) -> float:
    """The most memory that tensors took at once, beyond what they took before."""
    with profile(profile_memory=True) as recorded:
        work()
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events)) / 1e6


def compare(works: dict[str, Callable[[], object]], rounds: int, repeats: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in works}
    # In turns, so that a change in the machine's speed falls on all alike.
    for turn in range(rounds * repeats):
        for name, work in works.items():
            if name != "vmap and QR" or turn % repeats == 0:
                start = time.process_time()
                work()
                times[name].append(time.process_time() - start)
    medians = {name: statistics.median(values) for name, values in times.items()}
    print("| | ms | floors | faster than vmap and QR | peak MB |\n|---|---|---|---|---|")
    for name, seconds in medians.items():
        print(
            f"| {name} | {seconds * 1000:,.1f} | {seconds / medians['floor']:.2f} "
            f"| {medians['vmap and QR'] / seconds:.1f}x | {peak_megabytes(works[name]):,.0f} |"
        )


def measure_mlp(k: int, rounds: int) -> None:
    print(f"MLP 784-512-256-10, k={k}")
    model = mlp().eval()
    compare(contenders(model, *batches(k, colour=False)), rounds, repeats=30)
    print("\n| k | OrthoGrad's peak MB | MB in G |\n|---|---|---|")
    size = sum(parameter.nbytes for parameter in model.parameters()) / 1e6
    for count in (32, 128, 512):
        work = partial(orthograd_direction, model, loss, *batches(count, colour=False))
        print(f"| {count} | {peak_megabytes(work):.0f} | {count * size:,.0f} |")


def measure_resnet(k: int, rounds: int) -> None:
    print(f"ResNet-18, LoRA of rank 8 on every convolution and the head, 32 px, k={k}")
    compare(contenders(resnet_with_lora().eval(), *batches(k, colour=True)), rounds, repeats=5)


def main() -> None:
    models = {"mlp": measure_mlp, "resnet": measure_resnet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--k", type=int, default=128, help="samples in each batch")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.models:
        torch.manual_seed(0)
        models[name](options.k, options.rounds)
        print()


if __name__ == "__main__":
    main()
