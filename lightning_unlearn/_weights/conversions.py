"""Merging and casting a recorded model's weights as the user did, to the bit.

A conversion that gives a child's start from the parent's weights proves where the start came from,
and gives the twin's start from the parent's next weights.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lightning_unlearn._weights.hashes import State, digest_of
from lightning_unlearn._weights.lora import (
    BASE,
    adapted_layers,
    adapters_of,
    merged_name,
    merged_names,
    products_for,
)
from lightning_unlearn._weights.sketches import corner_of, is_plain
from lightning_unlearn._weights.stored import is_distinctive, member_states, published_state
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.sightings import ALTERED, Source

_HALVES = ("bfloat16", "float16")
_RELATED_COSINE = 0.5
# After this many tensors that no conversion explains, only the likeliest one is tried.
_SEARCHES = 3


@dataclass(frozen=True)
class Conversion:
    """Each precision is a dtype's name, or None where the tensor kept its own.

    Attributes:
        base: The precision in which the base was merged, and ``adapter`` that of the adapter.
        rounds_first: The product was rounded before it was added, as by ``safe_merge=True``.
        saved: The precision that the result passed through.
    """

    merged: bool = False
    base: str | None = None
    adapter: str | None = None
    rounds_first: bool = False
    saved: str | None = None

    def described(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value}


_CASTS = [Conversion(saved=saved) for saved in (None, *_HALVES)]
_MERGES = [
    Conversion(True, base, adapter, rounds_first, saved)
    for adapter, base, rounds_first, saved in product(
        (None, *_HALVES), (None, *_HALVES, "float32"), (False, True), (None, *_HALVES)
    )
]


class Convertible:
    """A model's published weights, under their own names and those that a merge gives them."""

    def __init__(self, store: Store, model: Model) -> None:
        self.state, self._adapters = published_state(store, model), adapters_of(model)
        self.merged = merged_names(self.state, self._adapters)

    def converted(self, name: str, conversion: Conversion) -> Any:
        """None if the result has no such tensor, or the merge cannot be worked out."""
        own = self.merged.get(name, "") if conversion.merged else name
        value: Any = self.state.get(own)
        if not is_plain(value):
            return value
        if conversion.merged:
            if (products := products_for(own, self.state, self._adapters)) is None:
                return None
            value = _cast(value, conversion.base)
            for added in (own.value(_dtype(conversion.adapter)) for own in products):
                added = added.to(value.dtype) if conversion.rounds_first else added
                value = (value + added).to(value.dtype)
        return _cast(value, conversion.saved)


def converted_sources(
    store: Store, model: Model, given: State, pairs: Mapping[str, str]
) -> dict[str, Source]:
    """The ``given`` tensors that were converted from ``model``, if those in ``pairs`` were.

    ``pairs`` has some given names with their names in the model. They show how the rest are named,
    among them those that are too small for a sketch and must be renewed all the same.
    """
    if not (members := list(member_states(store, model))):
        return {}
    parent = Convertible(store, model)
    sources: dict[str, Source] = {}
    is_ensemble = members[0][1].keys() != parent.state.keys()
    inherited = model.recipe.get("inherited", {}).keys()
    for place, (_, state, changed) in enumerate(members):
        prefix, shaped = f"members.{place}." * is_ensemble, changed | (inherited & state.keys())
        layers = adapted_layers(state, shaped)
        bases = {name for name in state if BASE in name and name.partition(BASE)[0] in layers}
        theirs = {name: prefix + own for name, own in pairs.items()}
        own = {prefix + name for name in shaped}
        sources |= _Search(parent, model, given, own, _CASTS).run(theirs)
        if layers:
            own |= {prefix + name for name in bases if not name.endswith(".bias")}
            own = {name for name, before in parent.merged.items() if before in own}
            theirs = {name: merged_name(their) for name, their in theirs.items()}
            sources = _Search(parent, model, given, own, _MERGES).run(theirs) | sources
    return sources


@dataclass
class _Search:
    """``shaped`` are the parent's tensors that training reached, named as ``conversions`` do."""

    parent: Convertible
    model: Model
    given: State
    shaped: set[str]
    conversions: list[Conversion]
    searches: int = _SEARCHES

    def run(self, pairs: Mapping[str, str]) -> dict[str, Source]:
        sources: dict[str, Source] = {}
        tried: set[tuple[str, str]] = set()
        # A new adapter may since have been put around the given layers.
        plain = {name.replace(BASE, "."): name for name in self.given}
        usable = [name for name in pairs if is_plain(self.given.get(name))]
        for anchor in sorted(usable, key=lambda name: self.given[name].numel()):
            counterparts = dict(self._counterparts(anchor, pairs[anchor], plain, tried))
            if anchor in counterparts and self._conversion(anchor, counterparts[anchor]):
                for name, theirs in counterparts.items():
                    if source := self._source(name, theirs):
                        sources[name] = source
        return self._renamed(sources) | sources if sources else {}

    def _counterparts(
        self, anchor: str, theirs: str, plain: Mapping[str, str], tried: set[tuple[str, str]]
    ) -> Iterator[tuple[str, str]]:
        prefixes = _prefixes(anchor.replace(BASE, "."), theirs.replace(BASE, "."))
        if prefixes not in tried and (theirs in self.shaped or self.conversions[0].merged):
            tried.add(prefixes)
            for name in self.shaped:
                if (bare := name.replace(BASE, ".")).startswith(prefixes[1]) and (
                    ours := plain.get(prefixes[0] + bare.removeprefix(prefixes[1]))
                ):
                    yield ours, name

    def _conversion(self, name: str, theirs: str) -> Conversion | None:
        value = self.given[name]
        for conversion in self.conversions[: None if self.searches > 0 else 1]:
            made = self.parent.converted(theirs, conversion)
            if not isinstance(made, Tensor) or made.shape != getattr(value, "shape", None):
                return None
            if digest_of(made.to(value.dtype)) == digest_of(value):
                # One conversion usually explains them all.
                self.conversions = [conversion, *(c for c in self.conversions if c != conversion)]
                return conversion
        self.searches -= 1
        return None

    def _source(self, name: str, theirs: str) -> Source | None:
        made = self.parent.converted(theirs, self.conversions[0])
        if not isinstance(made, Tensor) or not isinstance(value := self.given[name], Tensor):
            return Source(self.model.id, theirs, False, ALTERED) if made is None else None
        if is_plain(made) and is_plain(value) and not _are_related(made, value):
            return None
        if conversion := self._conversion(name, theirs):
            return Source(self.model.id, theirs, True, conversion.described())
        return Source(self.model.id, theirs, False, ALTERED) if is_plain(made) else None

    def _renamed(self, sources: Mapping[str, Source]) -> dict[str, Source]:
        """Those whose names follow no pattern are known by their bits."""
        left = self.shaped - {source.name for source in sources.values()}
        conversion, found = self.conversions[0], {}
        for theirs in sorted(left):
            if is_plain(made := self.parent.converted(theirs, conversion)):
                for name in self.given.keys() - sources.keys():
                    value = self.given[name]
                    is_alike = is_plain(value) and value.shape == made.shape
                    if is_alike and value.equal(made.to(value)) and is_distinctive(value):
                        found[name] = Source(self.model.id, theirs, True, conversion.described())
        return found


def _prefixes(ours: str, theirs: str) -> tuple[str, str]:
    """What is left of two names without their common ending."""
    one, other = ours.split("."), theirs.split(".")
    while one and other and one[-1] == other[-1]:
        del one[-1], other[-1]
    return "".join(f"{part}." for part in one), "".join(f"{part}." for part in other)


def _are_related(one: Tensor, other: Tensor) -> bool:
    """Where they overlap, as after new tokens were added. A head that was drawn anew is not."""
    one, other = (corner_of(torch.atleast_1d(tensor)) for tensor in (one, other))
    rows, columns = map(min, one.shape, other.shape)
    one, other = (tensor[:rows, :columns].double().flatten() for tensor in (one, other))
    return one.equal(other) or bool(one @ other > _RELATED_COSINE * one.norm() * other.norm())


def _cast(tensor: Tensor, dtype: str | None) -> Tensor:
    return tensor.to(_dtype(dtype) or tensor.dtype)


def _dtype(name: str | None) -> torch.dtype | None:
    return getattr(torch, name) if name in (*_HALVES, "float32") else None
