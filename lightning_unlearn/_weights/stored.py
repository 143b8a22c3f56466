"""Weights in the store. What training left as it started is stored once, in the starting file."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_unlearn._runtime.ranks import Ranks, ranks_of
from lightning_unlearn._weights.hashes import State, combine_digests, digests_of, state_dict_of
from lightning_unlearn._weights.lora import adapters_of
from lightning_unlearn._weights.sketches import changes_of, corners_of, pack_changes
from lightning_unlearn._weights.split.files import gathered_file, mapped_state, maps_files
from lightning_unlearn._weights.split.modules import is_split, put_split_weights
from lightning_unlearn._weights.split.tensors import SplitTensor, split_names, unsplit_part
from lightning_unlearn._weights.state_files import from_bytes, to_bytes
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import START, WEIGHTS, member_role

T = TypeVar("T")


def state_of(module: nn.Module) -> State:
    """The ``state_dict``, less any tensors that have no values yet."""
    return {name: value for name, value in state_dict_of(module).items() if _has_values(value)}


def _has_values(value: Any) -> bool:
    tensor = value.local if isinstance(value, SplitTensor) else value
    return not (nn.parameter.is_lazy(tensor) or getattr(tensor, "is_meta", False))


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


def first_ranks_copy(ranks: Ranks, state: State) -> State:
    """The first rank's state on every rank, with each one's own parts of what is split."""
    unsplit = ranks.lead(lambda: copied(unsplit_part(state)))
    return copied({name: state[name] for name in split_names(state)}) | unsplit


def read_file(store: Store, model: Model, role: str) -> Any:
    if role not in model.files:
        raise UnlearnError(
            f"The store no longer has the {role!r} file of {model.label!r}: the fit did not "
            "finish, or the file held erased samples. Unlearn, fit or retire that model."
        )
    if maps_files(store):
        return mapped_state(store, model.files[role])
    return from_bytes(store.journal.objects.get(model.files[role]))


def prepared_file(state: State) -> Callable[[], bytes]:
    """Every rank prepares it, since split weights are gathered now. The first then asks for it."""
    if not split_names(state):
        return partial(to_bytes, state)
    gathered = gathered_file(state)
    return lambda: gathered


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
    return to_bytes(_differences(state, start, digests))


def _differences(state: State, start: Start, digests: Mapping[str, str] | None) -> State:
    return start.changed(state, digests) | dict.fromkeys(
        sorted(start.digests.keys() - state.keys())
    )


def save_weights(store: Store, model: Model, state: State, start: Start) -> str:
    """Store ``state`` as a single model's weights, and return its hash."""
    return _saver(model, state, start)(store)


def prepared_weights(model: Model, state: State, start: Start) -> Callable[[Store], str]:
    """:func:`save_weights` in two steps, of which every rank takes the first."""
    if split_names(state):
        return _saver(model, state, start)
    return partial(save_weights, model=model, state=state, start=start)


def _saver(model: Model, state: State, start: Start) -> Callable[[Store], str]:
    digests = digests_of(state)
    file = prepared_file(_differences(state, start, digests))
    weights, record = _sighting(state, start, digests, adapters_of(model))

    def save(store: Store) -> str:
        with store.journal.transaction():
            store.recording.add_file(model, file(), WEIGHTS)
            record(store, model)
        return weights

    return save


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
    weights, record = _sighting(state, start, digests, adapters_of(model) if final else None)
    ranks_of(store).record(record, store, model)
    return weights


def _sighting(
    state: State, start: Start, digests: Mapping[str, str], adapters: Mapping[str, Any] | None
) -> tuple[str, Callable[[Store, Model], None]]:
    """The weights hash, and what records it. Only final weights come with their ``adapters``."""
    changed, final = start.changed(state, digests), adapters is not None
    marks = {name: digests[name] for name, value in changed.items() if is_distinctive(value)}
    weights, sketches = combine_digests(digests), None
    if adapters is not None:
        corners = corners_of({name: state[name] for name in split_names(state)})
        changes = changes_of(start.corners, state | corners, changed, adapters)
        sketches = pack_changes(changes) if changes else None
    return weights, partial(
        _add_sighting, weights=weights, marks=marks, final=final, sketches=sketches
    )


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
    value = value.gather() if isinstance(value, SplitTensor) else value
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
    own = state_dict_of(module)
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
            ("it has no memory, on the meta device, for", _on_meta(own)),
        )
        if names
    ]
    if problems:
        raise UnlearnError(
            f"This {type(module).__name__} is not the architecture of {label!r}: "
            f"{'; '.join(problems)}. Pass a newly built module with the recorded arguments."
        )


def _on_meta(state: State) -> list[str]:
    return [
        n for n, value in state.items() if not (nn.parameter.is_lazy(value) or _has_values(value))
    ]


def put_weights(module: nn.Module, state: Mapping[str, Any]) -> None:
    """Copy values and dtypes into the module's own tensors, which keeps tied weights tied."""
    if is_split(module):
        put_split_weights(module, state)
        return
    for name, tensor in module.state_dict(keep_vars=True).items():
        value = state.get(name)
        if (
            isinstance(value, Tensor)
            and not nn.parameter.is_lazy(tensor)
            and tensor.dtype != value.dtype
        ):
            tensor.data = tensor.data.to(value.dtype)
    module.load_state_dict(state, strict=False)
