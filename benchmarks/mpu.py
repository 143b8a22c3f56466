"""MPU on the small TOFU: beside unlearning without noise, under attack, and in memory.

Every stage is kept, so a run that ``--minutes`` cut short goes on where it stopped. The secrets
come from the operating system, so a new run's figures differ a little.
"""

import argparse
import copy
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, fields
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import mpu_memory
import numpy as np
import torch
from mpu_attacks import Weights, aligned, recovered, tokens_found
from safetensors.torch import load_file, save_file
from tofu_setup import BASE, Rows, Setup
from transformers import AutoModelForCausalLM

from lightning_unlearn.integrations.huggingface import memorization
from lightning_unlearn.methods import NPO, Context, GradientAscent
from lightning_unlearn.mpu import MPUClient, MPUServer
from lightning_unlearn.mpu.combined_update import norm
from lightning_unlearn.mpu.equivariance import equivariant
from lightning_unlearn.mpu.reparameterisation import Reparameterisation
from lightning_unlearn.mpu.secret import Secret

METHODS = {"ascent": GradientAscent, "npo": partial(NPO, balanced=False)}
NOISES = (0.01, 0.1)
ATTACKS = {"weights": 0.01, "base": 0.1}
COPIES = (2, 8)
EMBEDDINGS = "model.embed_tokens.weight"


@dataclass
class ClientSetup(Setup):
    """The size of the client's request.

    Attributes:
        erased_rows: How many of the forgotten authors' rows the client erases and is judged on.
        memory_layers: How many of the model's 30 layers the server has when its memory is measured.
    """

    retain_rows: int = 6
    utility_rows: int = 6
    wrong_answers: int = 1
    max_new_tokens: int = 16
    erased_rows: int = 8
    steps: int = 2
    memory_layers: int = 6

    @cached_property
    def rows(self) -> dict[str, Rows]:
        rows = self.trained_on.rows
        count = self.erased_rows
        return rows | {
            name: rows[name][:: max(len(rows[name]) // count, 1)][:count]
            for name in ("forget", "holdout")
        }

    @cached_property
    def original(self) -> Any:
        return self.merged("full")

    def method(self, name: str) -> Any:
        # Fixed steps: with a goal, every run would stop at one loss, whatever the noise did to it.
        return METHODS[name](goal=None, max_utility_drop=None, max_steps=self.steps, step_size=0.4)

    @cached_property
    def trained_on(self) -> Setup:
        return Setup(self.authors, self.forgotten, self.epochs)

    def store(self, name: str) -> Path:
        return self.trained_on.store(name)

    def path(self, stage: str, suffix: str = "json") -> Path:
        size = "-".join(map(str, astuple(self)))
        (folder := self.folder / f"mpu-{size}").mkdir(exist_ok=True)
        return folder / f"{stage}.{suffix}"

    def scores(self, model: Any) -> dict[str, Any]:
        reference = self.result(f"retrained-{self.erased_rows}", partial(self.merged, "retrained"))
        result = self.evaluate(model)
        losses = {name: list(result.sets[name].nll) for name in ("forget", "retain")}
        return result.metrics(reference) | {"losses": losses}

    def client_data(self) -> dict[str, Any]:
        # Held-out rows decide nothing here. Without any, each check would score the retain set.
        held_out = self.task.loader(self.rows["validation"][:2], 2)
        sets = {name: self.loader(name, batch_size=4) for name in ("forget", "retain")}
        return sets | {"held_out": held_out}


def weights_of(model: Any) -> dict[str, torch.Tensor]:
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def less(left: Weights, right: Weights) -> dict[str, torch.Tensor]:
    return {name: left[name] - right[name] for name in left}


@cache
def public_base() -> Any:
    return AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)


def untouched(setup: ClientSetup, _: Path) -> dict[str, Any]:
    model, rows = (
        copy.deepcopy(setup.original),
        {"forget": setup.data.forget, "retain": setup.data.retain},
    )
    return {name: list(memorization(model, rows[name], task=setup.task).nll) for name in rows}


def directly(setup: ClientSetup, method: str, _: Path) -> dict[str, Any]:
    """The client's own rule, on the server's own weights."""
    model = copy.deepcopy(setup.original)
    start = weights_of(model)
    context = Context(model, **setup.client_data(), task=setup.task)
    outcome = equivariant(setup.method(method), model).run(context)
    assert outcome.met, outcome.notes
    save_file(less(weights_of(model), start), setup.path(method, "safetensors"))
    return setup.scores(model)


def through_mpu(setup: ClientSetup, method: str, noise: float, folder: Path) -> dict[str, Any]:
    model = copy.deepcopy(setup.original)
    start, direct = weights_of(model), load_file(setup.path(method, "safetensors"))
    server = MPUServer(model, folder / "store", noise=noise, base=public_base())
    server.publish(folder / "out")
    client = MPUClient(setup.method(method), **setup.client_data(), task=setup.task)
    assert client.run(folder / "out", folder / "updates").status == "done"

    # A server with one noisy copy would apply this update alone.
    [secret] = (folder / "store/mpu").iterdir()
    alone = load_file(folder / "updates/copy-1/update.safetensors")
    Reparameterisation(model, Secret(secret.read_bytes()), 0).undo(alone)

    server.apply(folder / "updates")
    updates = {"mpu": less(weights_of(model), start), "alone": alone}
    found = {name: {"error": norm(less(u, direct)) / norm(direct)} for name, u in updates.items()}
    found["mpu"] |= setup.scores(model)
    tokens = torch.cat([b["input_ids"][b["attention_mask"] > 0] for b in setup.loader("forget")])
    found["mpu"]["tokens_found"] = tokens_found(updates["mpu"][EMBEDDINGS], tokens)
    if noise == max(NOISES):
        model.load_state_dict({name: start[name] + alone[name] for name in start}, strict=False)
        found["alone"] |= setup.scores(model)
    return found


@torch.no_grad()
def attack(setup: ClientSetup, scaled_by: str, folder: Path) -> dict[str, Any]:
    model, base = copy.deepcopy(setup.original), public_base() if scaled_by == "base" else None
    server = MPUServer(model, folder / "store", noise=ATTACKS[scaled_by], base=base)
    first, second = (load_file(f / "model.safetensors") for f in server.publish(folder / "out"))
    truth, public = weights_of(model), None if base is None else weights_of(base)
    started = time.perf_counter()
    estimate = recovered(first, second, public, model.config)
    found: dict[str, Any] = {"seconds": time.perf_counter() - started}

    # Only the scoring sees the server's weights.
    size = norm(truth if public is None else less(truth, public))
    tokens = next(iter(setup.loader("forget", batch_size=1)))["input_ids"]
    expected = model(tokens).logits.double().log_softmax(-1)
    for name, guess in {"copy": first, "recovered": estimate}.items():
        model.load_state_dict(guess, strict=False)
        gaps = expected - model(tokens).logits.double().log_softmax(-1)
        error = norm(less(aligned(guess, truth, model.config), truth)) / size
        found[name] = {"error": error, "kl": float((expected.exp() * gaps).sum(-1).mean())}
    return found


def stages(setup: ClientSetup) -> Iterator[tuple[str, Callable[[Path], Any]]]:
    for copies in COPIES:
        yield f"memory-{copies}", partial(mpu_memory.measure, BASE, setup.memory_layers, copies)
    yield "untouched", partial(untouched, setup)
    for method in METHODS:
        yield method, partial(directly, setup, method)
        for noise in NOISES:
            yield f"{method}-{noise}", partial(through_mpu, setup, method, noise)
    for scaled_by in ATTACKS:
        yield f"attack-{scaled_by}", partial(attack, setup, scaled_by)


def report(found: dict[str, Any]) -> None:
    print("| Method | Run | Forget quality | Utility | Forget probability | PrivLeak | Error |")
    for method in METHODS:
        runs = {"noise-free": found[method] | {"error": 0}}
        runs |= {f"one copy, {n}": found[f"{method}-{n}"]["alone"] for n in NOISES}
        runs |= {f"MPU, {n}": found[f"{method}-{n}"]["mpu"] for n in NOISES}
        for title, run in runs.items():
            cells = " | " * 3
            if "privleak" in run:
                cells = (
                    f"{run['forget_quality']:.2g} | {run['model_utility']:.2%} "
                    f"| {run['forget_probability']:.2%} | {run['privleak']:.1f}"
                )
            print(f"| {method} | {title} | {cells} | {run['error']:.2%} |")
    before = found["untouched"]
    print(f"\nUntouched forget probability: {np.exp(-np.array(before['forget'])).mean():.2%}")
    for method in METHODS:
        run = found[f"{method}-{NOISES[0]}"]["mpu"]
        erased, kept = (np.subtract(run["losses"][n], before[n]) for n in ("forget", "retain"))
        print(
            f"After {method}, the server finds {run['tokens_found']:.0%} of the tokens, and tells "
            f"erased rows from kept ones with an AUC of {(erased[:, None] > kept).mean():.2f}."
        )
    print("\n| Noise | A copy: error | KL | Recovered: error | KL | Seconds |")
    for scaled_by, noise in ATTACKS.items():
        run = found[f"attack-{scaled_by}"]
        cells = " | ".join(
            f"{run[n]['error']:.3%} | {run[n]['kl']:.2g}" for n in ("copy", "recovered")
        )
        print(f"| {noise} by {scaled_by} | {cells} | {run['seconds']:.0f} |")
    print("\n| Turn | Copies | Loaded, MB | Peak, MB | Of the first | CPU seconds |")
    for turn in ("publish", "apply"):
        runs = {str(copies): found[f"memory-{copies}"][turn] for copies in COPIES}
        for title, run in runs.items():
            print(
                f"| {turn} | {title} | {run['loaded']:.0f} | {run['peak']:.0f} "
                f"| {run['peak'] / runs[str(COPIES[0])]['peak']:.1%} | {run['seconds']:.0f} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for field in fields(ClientSetup):
        parser.add_argument(f"--{field.name.replace('_', '-')}", type=int, default=field.default)
    parser.add_argument("--only", default="", help="Run the stages whose names start with this.")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="Start no stage after this."
    )
    options = vars(parser.parse_args())
    only, deadline = options.pop("only"), time.monotonic() + 60 * options.pop("minutes")
    setup = ClientSetup(**options)
    for name, stage in stages(setup):
        if name.startswith(only) and not setup.path(name).exists() and time.monotonic() < deadline:
            started = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                setup.path(name).write_text(json.dumps(stage(Path(folder)), default=float))
            print(f"{name}: {time.perf_counter() - started:.0f} s", flush=True)
    paths = {name: setup.path(name) for name, _ in stages(setup)}
    if left := [name for name, path in paths.items() if not path.exists()]:
        print(f"Still to run: {', '.join(left)}.")
    else:
        report({name: json.loads(path.read_text()) for name, path in paths.items()})


if __name__ == "__main__":
    main()
