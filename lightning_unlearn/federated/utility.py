"""Whether a federation's model still works after an approximate method."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import nn

from lightning_unlearn._arguments import real_number
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import put_weights
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import Samples, as_batches
from lightning_unlearn.evaluation.models import Models
from lightning_unlearn.evaluation.readings import scorer_for
from lightning_unlearn.evaluation.score_pass import collect, empty_set, scoring
from lightning_unlearn.evaluation.side_effects import in_eval_mode, own_randomness
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.functional.batches import Batch

_BATCHES_OF_A_CLIENT = 4
_UNMEASURED = "Harm to the model was not measured. Pass held_out= to have it guarded."


@dataclass
class UtilityGuard:
    """Compares the model before and after a method.

    Harm on ``held_out`` is a miss. Without it, a few batches from each remaining client's loader
    stand in. Harm there only warns, since a model always fits its own training rows best.
    """

    held_out: Samples | None
    max_utility_drop: float | None
    loaders: Mapping[str, Iterable[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_utility_drop is not None:
            self.max_utility_drop = real_number("max_utility_drop", self.max_utility_drop, least=0)

    def check(self, departure: Departure) -> None:
        """Read ``held_out``, and refuse it before any round if it cannot be scored."""
        self._batches: list[Batch] = []
        if self.held_out is None:
            return
        if departure.new_module is None:
            raise UnlearnError("held_out= is scored with your module. Pass model= as well.")
        batches = as_batches("held_out", self.held_out)
        with own_randomness(0, [batches]):
            self._batches = list(batches)
        if not self._batches:
            raise empty_set("held_out")
        _means(departure.new_module, [departure.state], self._batches[:1])

    def allows(self, departure: Departure) -> bool:
        """Whether the method's weights may be published. The findings say what was seen."""
        findings = departure.findings
        if self._batches:
            if harm := self._harm(departure, self._batches, "held-out"):
                findings.note(
                    f"Rolled back: {harm}. Allow more, play more rounds, or use another method."
                )
            return not harm
        try:
            harm = self._harm(departure, self._clients_batches(departure), "remaining clients'")
        except Exception:
            # Nobody asked for this measurement, so a module that cannot be scored is still served.
            findings.note(_UNMEASURED)
        else:
            if harm:
                findings.warn(f"The model is harmed: {harm}. Train for more rounds with fit.")
        return True

    def _clients_batches(self, departure: Departure) -> list[Batch]:
        loaders = [self.loaders[name] for name in departure.remaining if name in self.loaders]
        with own_randomness(0, loaders):
            return list(chain.from_iterable(islice(own, _BATCHES_OF_A_CLIENT) for own in loaders))

    def _harm(self, departure: Departure, batches: list[Batch], name: str) -> str | None:
        if departure.new_module is None or not batches:
            raise UnlearnError(_UNMEASURED)
        states = [departure.original, departure.state, departure.start]
        metric, (was, became, untrained) = _means(departure.new_module, states, batches)
        departure.details["utility"] = {"metric": metric, "before": was, "after": became}
        learnt = max(untrained - was, abs(was)) or 1.0
        drop = was - became if metric == "accuracy" else (became - was) / learnt
        if self.max_utility_drop is None or drop <= self.max_utility_drop:
            return None
        return (
            f"the {name} {metric} went from {was:.3g} to {became:.3g}, beyond "
            f"max_utility_drop={self.max_utility_drop}"
        )


def _means(
    new_module: Callable[[], nn.Module], states: list[State], batches: list[Batch]
) -> tuple[str, list[float]]:
    """The accuracy under each of the weights, or the loss for a model without one."""
    module, means = new_module(), []
    with own_randomness(0), in_eval_mode([module]), torch.no_grad():
        put_weights(module, states[0])
        with scoring("the model", "held_out="):
            scorer = scorer_for(None, None, module, batches[:1], None)
        for state in states:
            put_weights(module, state)
            scores = collect("held_out", batches, Models.of(module, None, None, None), scorer)
            has_accuracy = scores.metric is not None and scores.metric.name == "accuracy"
            values = scores.headline if has_accuracy else scores.loss
            means.append(float(np.average(values[0], weights=scores.weight)))
    return "accuracy" if has_accuracy else "loss", means
