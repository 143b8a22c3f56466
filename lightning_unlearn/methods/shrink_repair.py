"""Shrink and repair, after the warm start of Ash and Adams (arXiv 1910.08475)."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch
from torch import nn

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.functional.gradients import keeping_modes
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor
from lightning_unlearn.methods._approximate.search import Descent, PreciseWeights
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.methods.neggrad_plus import NegGradPlus

_WARM_UP = 0.1
_LEAST_SIZE = 1e-3
_FINISHING_STEPS = 200
_LOGGED_EVERY = 20


@dataclass
class ShrinkRepair(GuidedMethod):
    """Shrinks the weights, and trains briefly on the samples to keep.

    What many samples taught comes back quickly, and what only the erased ones taught does not. So
    it comes nearest to retraining, on any kind of model that was trained from scratch. It wants all
    the retained data.

    If the goal is not yet met after that, steps of NegGrad+ finish the work. If the model was
    harmed, it starts over and shrinks half as much. If ``min_steps`` lengthened those repairs, they
    may have overfitted, so a last try has only ``epochs``.

    Attributes:
        keep: The factor for the weights and biases of every layer but the normalisations.
        epochs: The passes over the retain set.
        min_steps: The fewest steps, which a small retain set needs.
        rate: Adam's highest learning rate, as a share of each tensor's root mean square.
    """

    name = "shrink_repair"
    divides_rows = True

    keep: float = 0.2
    epochs: float = 4.0
    min_steps: int = 200
    rate: float = 0.06

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("keep", 1e-3, 1)
        self.expect("epochs", 0)
        self.expect("min_steps", 1, whole=True)
        self.expect("rate", 1e-30)

    def check(self, context: Context) -> None:
        """Also raise if it would shrink pretrained weights, which no retain set could restore."""
        for part in context.model.modules():
            if vars(part).get("name_or_path") and self.keep < 1 and _is_mostly_trainable(part):
                raise UnlearnError(
                    f"ShrinkRepair would shrink the pretrained {type(part).__name__}, and the "
                    "retained data cannot teach it all that it knew. Use another method."
                )
        super().check(context)

    def most_samples(self, context: Context) -> int:
        """Of all tries, each with all its finishing steps."""
        rows = count_rows(next(context.retain.read(1)))
        return rows * sum(steps + 2 * _FINISHING_STEPS for *_, steps in self._tries(context))

    def shortfall(self, context: Context) -> str:
        """What to say when it did no harm, and still ended short of the goal."""
        return "The goal was not met after the repair. Lower keep, or use another method."

    def search(self, context: Context, monitor: Monitor) -> Assessment:
        """Shrink, repair and finish. Returns the check of the result."""
        details = context.outcome.details
        for keep, rate, steps in self._tries(context):
            context.start_over()
            _shrink_and_repair(context, keep, rate, steps)
            details.update(steps=0, keep=keep)
            # The model is now less sure of everything, so the old held-out losses are no guide.
            last = monitor.check(steps, anew=True)
            if not (last.met or last.fault or monitor.goal is None):
                finish = NegGradPlus().directions(context, monitor)
                descent = Descent(context, monitor, finish, uses_retain=True)
                last = descent.run(_FINISHING_STEPS, None, start=last, taken=steps)
            details["steps"] = max(details["steps"], steps)
            if not last.fault:
                break
        return last

    def _tries(self, context: Context) -> list[tuple[float, float, int]]:
        """The ``keep``, ``rate`` and steps of each."""
        batches = context.retain.size() / count_rows(next(context.retain.read(1)))
        brief = math.ceil(self.epochs * batches)
        steps = max(brief, self.min_steps)
        tries = [(self.keep, self.rate, steps), ((1 + self.keep) / 2, self.rate / 3, steps)]
        return tries + [(self.keep, self.rate, brief)] * (0 < brief < steps)


def _shrink_and_repair(context: Context, keep: float, rate: float, steps: int) -> None:
    parameters = context.parameters
    weights = PreciseWeights(parameters)
    values = weights.values
    sizes = [max(float(value.square().mean().sqrt()), _LEAST_SIZE) for value in values.values()]
    groups = [{"params": [v], "lr": rate * s} for v, s in zip(values.values(), sizes, strict=True)]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-10, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / _WARM_UP, (steps - step) / (1 - _WARM_UP)) / steps
    )
    shrunken = _in_layers_with_a_matrix(context.model)
    weights.set({n: values[n] * (keep if p in shrunken else 1) for n, p in parameters.items()})
    latest: deque[torch.Tensor] = deque(maxlen=1)

    def noted_loss(batch: Batch) -> torch.Tensor:
        loss = context.loss(batch)
        latest.append(loss.detach())
        return loss

    with _training(context.model):
        for step, batch in enumerate(islice(context.retain.endless(), steps), 1):
            for name, part in context.gradient_of(noted_loss, batch).items():
                values[name].grad = torch.empty_like(values[name]).copy_(part)
            optimizer.step()
            schedule.step()
            weights.set(values)
            if step % _LOGGED_EVERY == 0:
                context.log({"retain_loss": float(latest[0])}, step)


def _is_mostly_trainable(model: nn.Module) -> bool:
    return sum(p.numel() * (1 if p.requires_grad else -1) for p in model.parameters()) > 0


def _in_layers_with_a_matrix(model: nn.Module) -> set[nn.Parameter]:
    layers = (list(layer.parameters(recurse=False)) for layer in model.modules())
    return {p for own in layers if any(each.ndim > 1 for each in own) for p in own}


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """Batch statistics must follow the shrunken weights. A frozen part stays as it is."""
    with keeping_modes(model), ExitStack() as stack:
        model.train()
        for part in model.modules():
            flags = [parameter.requires_grad for parameter in part.parameters()]
            if flags and not any(flags):
                part.eval()
            elif isinstance(part, nn.SyncBatchNorm):
                # The other ranks take no part, so it must not wait for them.
                stack.enter_context(patched(part, forward=partial(nn.BatchNorm2d.forward, part)))
        yield
