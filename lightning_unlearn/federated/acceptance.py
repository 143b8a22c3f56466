"""Whether an approximate method's weights may be published: the model forgot, and still works."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

from torch import Tensor

from lightning_unlearn._arguments import real_number
from lightning_unlearn._weights.stored import put_weights
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import Samples, as_batches
from lightning_unlearn.evaluation.score_pass import empty_set, scoring
from lightning_unlearn.evaluation.side_effects import own_randomness
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.recognition import Recognition, recognitions, shortfall
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Monitor

_UNMEASURED = "Harm to the model was not measured. Pass held_out= to have it guarded."
_NO_GOAL = (
    "Nothing shows that the model forgot. Pass forget= and held_out= to have that measured too."
)
_RUIN = 3
"""A model is ruined if its mean has lost this many times ``max_utility_drop``."""

Metrics = dict[str, dict[str, float]]


@dataclass
class Acceptance:
    """Compares the model before and after a method, by the guard of every approximate method.

    Harm on ``held_out`` is a miss. Without it, batches from the remaining clients' loaders stand
    in. A model always fits its own training rows best, so there only ruin is a miss.
    """

    forget: Samples | None
    held_out: Samples | None
    max_utility_drop: float | None
    loaders: Mapping[str, Iterable[Any]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.max_utility_drop is not None:
            self.max_utility_drop = real_number("max_utility_drop", self.max_utility_drop, least=0)

    def check(self, departure: Departure) -> None:
        """Read the given samples, and refuse them before any round if they cannot be scored."""
        given = {"forget": self.forget, "held_out": self.held_out}
        self._sets = {name: _read(name, data) for name, data in given.items() if data is not None}
        if self.forget is None:
            departure.findings.note(_NO_GOAL)
        elif self.held_out is None:
            raise UnlearnError(
                "forget= is compared with rows that no client trained on. Pass held_out= as well."
            )
        if self._sets:
            if departure.new_module is None:
                raise UnlearnError("held_out= is scored with your module. Pass model= as well.")
            names = " or ".join(f"{name}=" for name in self._sets)
            with scoring("the model", names), self._watching(departure):
                pass

    def allows(self, departure: Departure, metrics: Metrics, *, expects_harm: bool) -> bool:
        """Whether the method's weights may be published. It fills in ``metrics``.

        Args:
            expects_harm: The caller cut the repair short, so ruin only warns as well.
        """
        if not all(value.isfinite().all() for value in _once_finite(departure)):
            fault: str | None = "a weight was no longer finite"
        elif self._sets:
            fault, _ = self._measure(departure, metrics)
        else:
            fault = self._ruin(departure, metrics, expects_harm=expects_harm)
        if fault:
            metrics["attempted"] = metrics.pop("after", {})
            departure.findings.note(f"Rolled back: {fault}.")
        return not fault

    def _ruin(self, departure: Departure, metrics: Metrics, *, expects_harm: bool) -> str | None:
        try:
            harm, drop = self._measure(departure, metrics)
        except Exception:
            # Nobody asked for this measurement, so a module that cannot be scored is still served.
            departure.findings.note(_UNMEASURED)
            return None
        if harm and not (expects_harm or drop <= _RUIN * (self.max_utility_drop or 0)):
            return harm
        if harm:
            departure.findings.warn(f"The model is harmed: {harm}.")
        return None

    def _measure(self, departure: Departure, metrics: Metrics) -> tuple[str | None, float]:
        """What is wrong with the new weights, and how much worse their mean is."""
        with self._watching(departure) as (context, monitor):
            before = self._recognitions(monitor)
            put_weights(context.model, departure.state)
            last, after = monitor.check(1), self._recognitions(monitor)
            drop = monitor.last_drop()
        for moment, check, seen in (("before", monitor.first, before), ("after", last, after)):
            metrics[moment] = {
                name: value
                for name, value in check.metrics.items()
                if self.forget is not None or not name.startswith("forget")
            } | {f"{name}_auc": each.auc for name, each in seen.items()}
        return last.fault or shortfall(before, after), drop

    def _recognitions(self, monitor: Monitor) -> dict[str, Recognition]:
        if self.forget is None:
            return {}
        return recognitions(*map(monitor.scorer.score, (monitor.forget, monitor.watched)))

    @contextmanager
    def _watching(self, departure: Departure) -> Iterator[tuple[Context, Monitor]]:
        """A copy of the module with the weights from before the method, and its first measures."""
        if departure.new_module is None:
            raise UnlearnError(_UNMEASURED)
        put_weights(module := departure.new_module(), departure.original)
        loaders = [self.loaders[name] for name in departure.remaining if name in self.loaders]
        held_out, retain = self._sets.get("held_out"), _InTurn(loaders) if loaders else None
        with own_randomness(0, loaders):
            # Those of their classes that no remaining client has are leaving, and show no harm.
            leaving = self._sets.get("forget") or held_out or [next(iter(_InTurn(loaders)))]
            is_whole = len(loaders) == len(departure.remaining)
            context = Context(module, leaving, retain, held_out, retains_all=is_whole)
            with context.attempt(0, changes=module.parameters()):
                mend = "Allow more, play more rounds"
                yield context, Monitor(context, None, self.max_utility_drop, mend)


@dataclass
class _InTurn:
    """One batch from each loader after another, so that the first few stand for all clients."""

    loaders: list[Iterable[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        batches = chain.from_iterable(zip_longest(*self.loaders))
        return (batch for batch in batches if batch is not None)


def _once_finite(departure: Departure) -> Iterator[Tensor]:
    """A buffer such as a mask may have been infinite all along."""
    pairs = ((value, departure.original[name]) for name, value in departure.state.items())
    return (now for now, was in pairs if isinstance(now, Tensor) and was.isfinite().all())


def _read(name: str, data: Samples) -> list[Batch]:
    source = as_batches(name, data)
    with own_randomness(0, [source]):
        if not (batches := list(source)):
            raise empty_set(name)
    return batches
