"""The request that applies a client's updates to the server's model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from lightning_unlearn._weights.stored import Start, save_weights, state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import Vector, evaluating
from lightning_unlearn.mpu.combined_update import combine, norm
from lightning_unlearn.mpu.copies import probe
from lightning_unlearn.mpu.messages import MessagePart
from lightning_unlearn.mpu.rounds import CopyRounds
from lightning_unlearn.mpu.versions import catch_up
from lightning_unlearn.requests import LifeCycle, ModelUpdate, Service, Work
from lightning_unlearn.store import Leftover, Model

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_UNSEEN = (
    "The client chose the data and the method, and sent only weight changes. The server did "
    "not check what they remove."
)
_UNNAMED = "The request names no ids or subjects, so a later fit does not leave those rows out."
_ZERO = "The updates are zero, as when a client's goal is met at the start. No weight changed."
_WIDENED = "The model is now float32: in 16 bits, most of a small update rounds away."


@dataclass(frozen=True)
class ServedModel:
    """The server's model, and its terms for an update. ``MPUServer`` describes those.

    Attributes:
        module: What the user gave, and the store records.
        language_model: That module, or the part of it that is copied.
    """

    name: str
    module: nn.Module
    language_model: "PreTrainedModel"
    learning_rate: float
    max_update_norm: float | None
    utility: Callable[[Any], float] | None
    max_utility_drop: float


class UpdateRequest(Work):
    """It continues the request that the round's ``publish`` recorded."""

    def __init__(self, served: ServedModel, rounds: CopyRounds, parts: list[MessagePart]) -> None:
        self._served, self._rounds, self._parts = served, rounds, parts

    @contextmanager
    def planned(self, cycle: LifeCycle) -> Iterator[Sequence[ModelUpdate]]:
        update = _CombinedUpdate(self._served, self._rounds, self._parts, cycle)
        with update.in_memory() if update.needed else nullcontext():
            yield [update]
        self._rounds.forget_spent_secrets()

    def leftovers(self, cycle: LifeCycle) -> list[Leftover]:
        """The files that the model was loaded from are listed too, and never purged."""
        source = self._served.language_model.name_or_path or ""
        patterns = ("model*.safetensors", "pytorch_model*.bin") if source else ()
        paths = [path for pattern in patterns for path in sorted(Path(source).glob(pattern))]
        return [*self._rounds.leftovers(), *(Leftover(path.resolve(), None) for path in paths)]


class _CombinedUpdate(ModelUpdate):
    """Not needed if an earlier call published it, and crashed before the receipt."""

    model: Model

    def __init__(
        self, served: ServedModel, rounds: CopyRounds, parts: list[MessagePart], cycle: LifeCycle
    ) -> None:
        self._served, self._rounds, self._parts, self._cycle = served, rounds, parts, cycle
        store, self._round = cycle.store, rounds.answered_by(parts)
        catch_up(store, served.name, served.module)
        self.model = store.lineage.latest(store.lineage.model(self._round.model))
        cycle.request = store.records.requests[self._round.request]
        cycle.own = store.erasures.of(cycle.request)
        self.needed = self._round.updates is None
        if not self.needed:
            facts = cycle.request.services[-1]
            facts = facts | {"weights_before": facts["weights_after"]}
            self.service = Service(**{k: facts[k] for k in facts.keys() - {"model", "published"}})

    @contextmanager
    def in_memory(self) -> Iterator[None]:
        """Update the module and check it. After an error, its old weights are back."""
        served = self._served
        secret = self._rounds.secret(self._round)
        change = combine(served.language_model, self._parts, secret, served.max_update_norm)
        self.service, before = self._described(change), _score(served)
        with _added(change, served):
            self._check(before)
            yield

    def run(self, request: int) -> Model:
        store, old = self._cycle.store, self.model
        held = store.lineage.held(old, self._cycle.own)
        draft = store.recording.begin_treated(old, request, held)
        state = state_of(self._served.module)
        self.service.weights_after = save_weights(store, draft, state, Start.of(store, old))
        return draft

    def on_publish(self, draft: Model) -> None:
        self._rounds.close(self._parts)

    def _described(self, change: Vector) -> Service:
        served, round = self._served, self._round
        weights = dict(served.language_model.named_parameters())
        update_norm = norm(change) / norm(weights)
        terms = {"learning_rate": served.learning_rate, "max_update_norm": served.max_update_norm}
        notes = [_UNSEEN]
        if not self._cycle.own.bars_anything:
            notes.append(_UNNAMED)
        if any(weight.dtype.itemsize < 4 for weight in weights.values()):
            notes.append(_WIDENED)
        if not update_norm:
            notes.append(_ZERO)
        return Service(
            self.model.label,
            "mpu",
            "approximate",
            round.settings | terms,
            weights_before=self.model.weights,
            notes=notes,
            details={
                "round": round.id,
                "copies": round.copies,
                "updates": [part.digest for part in self._parts],
                "update_norm": update_norm,
            },
        )

    def _check(self, before: float | None) -> None:
        start = f"The updates in {self._parts[0].folder.parent} are refused:"
        model, most = self._served.language_model, self._served.max_utility_drop
        is_finite = all(parameter.isfinite().all() for parameter in model.parameters())
        if not (is_finite and probe(model).isfinite().all()):
            raise UnlearnError(
                f"{start} with them the model's outputs are not finite. Have the client take "
                "smaller steps."
            )
        after = _score(self._served)
        if before is None or after is None:
            return
        if not (math.isfinite(before + after) and before - after <= most):
            raise UnlearnError(
                f"{start} they fail the utility check. The score went from {before:.4g} to "
                f"{after:.4g}, and max_utility_drop is {most:g}. Have the client keep more retain "
                "data or use another method, or allow a larger drop."
            )
        self.service.settings["max_utility_drop"] = most
        self.service.metrics = {"before": {"utility": before}, "after": {"utility": after}}


@contextmanager
def _added(change: Vector, served: ServedModel) -> Iterator[None]:
    """The new weights take over the memory of ``change``, so the old ones can be kept."""
    parameters = dict(served.language_model.named_parameters())
    old = {name: parameter.data for name, parameter in parameters.items()}
    try:
        is_zero, moved = not norm(change), False
        for name, parameter in parameters.items():
            new = change.pop(name).to(parameter.device).mul_(served.learning_rate)
            parameter.data = new.add_(old[name])
            moved = moved or bool((new != old[name]).any())
        if not (moved or is_zero):
            raise UnlearnError(
                "The updates are refused: they are so small that they round away. Have the "
                "client take larger steps, or raise learning_rate=."
            )
        yield
    except BaseException:
        for name, parameter in parameters.items():
            parameter.data = old[name]
        raise


def _score(served: ServedModel) -> float | None:
    if served.utility is None:
        return None
    with evaluating(served.module), torch.no_grad():
        score = served.utility(served.module)
    try:
        if isinstance(score, bool) or getattr(score, "dtype", None) in (bool, torch.bool):
            raise TypeError
        return float(score)
    except (TypeError, ValueError):
        raise UnlearnError(
            f"utility= returned {score!r}. Return one number, higher for a better model."
        ) from None
