"""One model made from the members, which every fit and request makes again.

It is a file of the ensemble's version. So it is published, traced and deleted with the members.
"""

import time
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State, digests_of
from lightning_unlearn._weights.stored import Start, sight, weights_file
from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.sisa.distillation import distilled
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.numbers import Numbers, union

SINGLE = "single"
"""The role of its file, and its key in a model's ``recipe`` and in a result's ``details``."""
_PACE = "single-pace"
"""The role of a file with the seconds that distilling took for each sample visit."""
Way = Literal["average", "distil"]


@dataclass(frozen=True)
class Single:
    """Distilling starts from the average."""

    way: Way
    epochs: int = 1
    lr: float = 1e-3

    @classmethod
    def asked(cls, way: Any, epochs: Any, lr: Any) -> "Single | None":
        if way is not None and way not in get_args(Way):
            raise UnlearnError(f"single={way!r} is not an option. Use {some(get_args(Way))}.")
        epochs, lr = whole_number("distil_epochs", epochs, 1), positive_number("distil_lr", lr)
        return cls(way, epochs, lr) if way else None

    @classmethod
    def recorded(cls, model: Model) -> "Single | None":
        if not (settings := model.recipe.get(SINGLE)):
            return None
        return cls(settings["way"], int(settings["epochs"]), float(settings["lr"]))

    def visits(self, samples: Numbers) -> int:
        return self.epochs * len(samples) if self.way == "distil" else 0

    def state(self, shards: Shards, ensemble: Any, model: Model) -> State:
        state = averaged(ensemble)
        if self.way == "average":
            return state
        samples = trained_on(shards.store, model)
        return distilled(shards, ensemble, state, samples, self.epochs, self.lr)

    def add_to(self, model: Model, shards: Shards, ensemble: Any) -> dict[str, Any]:
        """Make and store it on the first rank, and return what a receipt says of it."""
        store, visits = shards.store, self.visits(trained_on(shards.store, model))

        def make() -> str:
            began = time.perf_counter()
            weights = save_single(store, model, self.state(shards, ensemble, model), shards.start)
            if visits:
                pace = (time.perf_counter() - began) / visits
                store.recording.add_file(model, repr(pace).encode(), _PACE)
            return weights

        return {"way": self.way, "weights": ranks_of(store).lead(make), "visits": visits}

    def after_treatment(self, store: Store, draft: Model, ensemble: Any, start: Start) -> None:
        """An approximate method has changed the members, and the old file must not outlive them."""
        if self.way == "average":
            save_single(store, draft, averaged(ensemble), start)
            return
        store.recording.set_files(draft, {SINGLE: None})
        warn(f"The distilled model of {draft.name!r} is deleted. An exact request makes it again.")


def describe_single(single: Single | None) -> dict[str, Any]:
    return {SINGLE: asdict(single)} if single else {}


def distilling_seconds(store: Store, model: Model, visits: int) -> float | None:
    """At the pace of the last time. None if that is not on record."""
    objects, digest = store.journal.objects, model.files.get(_PACE)
    if not visits:
        return 0.0
    return visits * float(objects.get(digest)) if digest and objects.intact(digest) else None


def trained_on(store: Store, model: Model) -> Numbers:
    """It reads no other rows, so that whatever taints it also taints a member."""
    return union(store.lineage.used(run) for run in store.lineage.runs(model) if run.plan)


def averaged(ensemble: Any) -> State:
    """Counters and other state that is no real number are the first member's."""
    states = [member.state_dict() for member in ensemble.members]
    state = dict(states[0])
    for name, first in state.items():
        values = [each[name] for each in states]
        is_real = isinstance(first, Tensor) and (first.is_floating_point() or first.is_complex())
        # The mean of equal numbers can differ from them, and frozen weights must stay as they are.
        if is_real and not all(first.equal(value) for value in values[1:]):
            wide = torch.promote_types(first.dtype, torch.float32)
            total = reduce(torch.add, (value.to(wide) for value in values))
            state[name] = (total / len(values)).to(first.dtype)
    return state


def save_single(store: Store, model: Model, state: State, start: Start) -> str:
    digests = digests_of(state)
    with store.journal.transaction():
        store.recording.add_file(model, weights_file(state, start, digests), SINGLE)
        return sight(store, model, state, start, digests, final=True)


def require_single(model: Model) -> None:
    if SINGLE in model.files:
        return
    cause = "It was fitted without one. Pass single= to SISACallback, and fit again"
    if Single.recorded(model):
        cause = "An approximate method changed its members. Serve that request exactly"
    raise UnlearnError(f"{model.label!r} has no single model. {cause}, or load the ensemble.")
