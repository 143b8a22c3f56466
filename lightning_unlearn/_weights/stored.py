"""Weights in the store. What training left as it started is stored once, in the starting file."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State, combine_digests, digests_of
from lightning_unlearn._weights.lora import adapters_of
from lightning_unlearn._weights.sketches import changes_of, corners_of, pack_changes
from lightning_unlearn._weights.state_files import from_bytes, to_bytes
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import START, WEIGHTS, member_role

T = TypeVar("T")


def state_of(module: nn.Module) -> State:
    """The ``state_dict``, less any lazy parameters that have no values yet."""
    state = module.state_dict()
    return {name: value for name, value in state.items() if not nn.parameter.is_lazy(value)}


def copied(state: State) -> State:
    """A copy on the CPU that later training leaves alone. Tied tensors stay one."""
    copies: dict[tuple[Any, ...], Any] = {}

    def copy(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return deepcopy(value)
        if value.layout != torch.strided:
            return value.detach().to("cpu", copy=True)
        view = (value.data_ptr(), value.dtype, value.shape, value.stride())
        if view not in copies:
            copies[view] = value.detach().to("cpu", copy=True)
        return copies[view]

    return {name: copy(value) for name, value in state.items()}


def read_file(store: Store, model: Model, role: str) -> Any:
    if role not in model.files:
        raise UnlearnError(
            f"The store no longer has the {role!r} file of {model.label!r}: the fit did not "
            "finish, or the file held erased samples. Unlearn, fit or retire that model."
        )
    return from_bytes(store.journal.objects.get(model.files[role]))


@dataclass
class Start:
    """The weights that a model's training began from."""

    state: State = field(default_factory=dict)

    @classmethod
    def of(cls, store: Store, model: Model) -> "Start":
        return cls(read_file(store, model, START) if "start" in model.recipe else {})

    @cached_property
    def digests(self) -> dict[str, str]:
        return digests_of(self.state)

    @cached_property
    def corners(self) -> dict[str, Tensor]:
        return corners_of(self.state)

    @property
    def hash(self) -> str:
        return combine_digests(self.digests)

    def forget_values(self) -> None:
        """Free the memory. Digests and corners are all that comparing needs."""
        self.digests, self.corners, self.state = self.digests, self.corners, {}

    def changed(self, state: Mapping[str, Any], digests: Mapping[str, str] | None = None) -> State:
        digests = digests or digests_of(state)
        return {name: state[name] for name in state if digests[name] != self.digests.get(name)}


def weights_file(state: State, start: Start, digests: Mapping[str, str] | None = None) -> bytes:
    absent = dict.fromkeys(sorted(start.digests.keys() - state.keys()))
    return to_bytes(start.changed(state, digests) | absent)


def save_weights(store: Store, model: Model, state: State, start: Start) -> str:
    """Store ``state`` as a single model's weights, and return its hash."""
    digests = digests_of(state)
    with store.journal.transaction():
        store.recording.add_file(model, weights_file(state, start, digests), WEIGHTS)
        return sight(store, model, state, start, digests, final=True)


def read_weights(store: Store, model: Model, start: Start, role: str = WEIGHTS) -> State:
    merged = start.state | read_file(store, model, role)
    return {name: value for name, value in merged.items() if value is not None}


def shards_of(model: Model) -> list[int]:
    """The shards that have a member, in the ensemble's order."""
    prefix = f"{WEIGHTS}/"
    return sorted(int(role.removeprefix(prefix)) for role in model.files if role.startswith(prefix))


def as_ensemble(members: list[dict[str, T]]) -> dict[str, T]:
    """Members' entries under the names that they have in a ``ShardEnsemble``."""
    return {
        f"members.{place}.{name}": value
        for place, member in enumerate(members)
        for name, value in member.items()
    }


def published_state(store: Store, model: Model) -> State:
    start = Start.of(store, model)
    if shards := shards_of(model):
        return as_ensemble([read_weights(store, model, start, member_role(s)) for s in shards])
    return read_weights(store, model, start)


def member_states(store: Store, model: Model) -> Iterator[tuple[Start, State, set[str]]]:
    """The start, the weights and the changed names of a model or its members, if it has files."""
    roles = [member_role(shard) for shard in shards_of(model)] or [WEIGHTS]
    if model.weights and {START, *roles} <= model.files.keys():
        start = Start.of(store, model)
        for role in roles:
            changed = read_file(store, model, role)
            state = {k: v for k, v in (start.state | changed).items() if v is not None}
            yield start, state, changed.keys() & state.keys()


def sight(
    store: Store,
    model: Model,
    state: State,
    start: Start,
    digests: Mapping[str, str] | None = None,
    *,
    final: bool,
) -> str:
    """Make the tensors that training changed recognisable, and return the weights hash."""
    digests = digests or digests_of(state)
    changed = start.changed(state, digests)
    marks = {name: digests[name] for name, value in changed.items() if is_distinctive(value)}
    weights = combine_digests(digests)
    changes = changes_of(start.corners, state, changed, adapters_of(model)) if final else []
    sketches = pack_changes(changes) if changes else None
    ranks_of(store).record(_add_sighting, store, model, weights, marks, final, sketches)
    return weights


def _add_sighting(
    store: Store,
    model: Model,
    weights: str,
    marks: dict[str, str],
    final: bool,
    sketches: bytes | None,
) -> None:
    store.sightings.add(model, weights, marks, final=final, sketches=sketches)


def is_distinctive(value: Any) -> bool:
    """Counters and constant tensors turn up in unrelated models too."""
    if not isinstance(value, Tensor) or not value.numel() or value.layout != torch.strided:
        return False
    if value.is_complex():
        return True
    if not value.is_floating_point():
        return False
    flat = value.detach().reshape(-1)
    if len(flat) == 1:
        return not float(flat).is_integer()
    return bool(flat[0] != flat[-1]) or bool((flat != flat[0]).any())


def check_architecture(module: nn.Module, state: Mapping[str, Any], label: str) -> None:
    own = module.state_dict()
    lazy = {name for name, value in own.items() if nn.parameter.is_lazy(value)}
    shapes = {
        name: {getattr(side[name], "shape", None) for side in (own, state)}
        for name in own.keys() & state.keys() - lazy
    }
    # An empty tensor stands for one that takes its size when it is loaded.
    reshaped = [name for name, both in shapes.items() if len(both - {(0,)}) > 1]
    problems = [
        f"{cause} {some(sorted(names))}"
        for cause, names in (
            ("it lacks", state.keys() - own.keys()),
            ("it also has", own.keys() - state.keys() - lazy),
            ("it has other shapes for", reshaped),
        )
        if names
    ]
    if problems:
        raise UnlearnError(
            f"This {type(module).__name__} is not the architecture of {label!r}: "
            f"{'; '.join(problems)}. Pass a newly built module with the recorded arguments."
        )


def put_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Copy values and dtypes into the module's own tensors, which keeps tied weights tied."""
    for name, tensor in module.state_dict(keep_vars=True).items():
        value = state.get(name)
        if (
            isinstance(value, Tensor)
            and not nn.parameter.is_lazy(tensor)
            and tensor.dtype != value.dtype
        ):
            tensor.data = tensor.data.to(value.dtype)
    module.load_state_dict(state, strict=False)
