"""Which recorded models some starting weights came from, also after merging, casting or rounding.

The evidence is taken in order of strength: the very bits, a conversion that reproduces the bits,
sketches, and a note that was saved with the weights.
"""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from lightning_unlearn._weights.conversions import converted_sources
from lightning_unlearn._weights.quantised import quantised_corners
from lightning_unlearn._weights.resemblance import Resemblance, resemblances
from lightning_unlearn._weights.sketches import corner_of
from lightning_unlearn._weights.stored import Start
from lightning_unlearn._weights.taint import STAMP
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.sightings import ALTERED, POSSIBLE, Source


def ancestry_of(
    store: Store, start: Start, module: nn.Module | None, known: Mapping[str, Source] | None = None
) -> dict[str, Source]:
    """The source of each tensor that has one. ``start`` gains the corners of quantised layers.

    Args:
        module: What holds the weights, if it is at hand.
        known: Sources that were found before the module was converted for this training.
    """
    quantised = {} if module is None else read_quantised(start, module)
    if not store.records.sightings:
        return {}
    sources = {**(known or {}), **store.sightings.sources(start.digests)}
    # Bits that are not a model's final ones may be a saved conversion of those.
    final = {name for name, source in sources.items() if source.final}
    corners = [(name, corner_of(own)) for name, own in start.corners.items() if name not in final]
    # Quantising GPT-2 turns its layers into linear ones, whose weights are the transposes.
    corners += [(name, own.T) for name, own in quantised.items() if own is not None]
    alike, lacked = resemblances(store, corners, start.hash)
    noted = [model for model in _noted(store, module) if model.id not in lacked]
    proven, converted = _models(sources), _converted(store, start, alike)
    sources |= {name: own for name, own in converted.items() if own.final and name not in final}
    sources |= _resembling(store, [own.without(sources) for own in alike], noted, proven)
    sources = converted | sources
    unread = [name for name, corner in quantised.items() if corner is None]
    if suspect := _unexplained(store, start, sources, noted, has_unread=bool(unread)):
        name = next(iter([*unread, *(n for n in start.state if n not in sources), *start.state]))
        sources[name] = Source(suspect.id, name, False, POSSIBLE)
    return {_stored_name(name, start): source for name, source in sources.items()}


def read_quantised(start: Start, module: nn.Module) -> dict[str, Tensor | None]:
    quantised = quantised_corners(module)
    start.corners.update({name: own for name, own in quantised.items() if own is not None})
    return quantised


def parents_in(sources: Mapping[str, Source]) -> set[int]:
    return {source.model for source in sources.values() if source.route != POSSIBLE}


def suspects_in(sources: Mapping[str, Source]) -> set[int]:
    """The models that the weights may or may not come from."""
    return {source.model for source in sources.values() if source.route == POSSIBLE}


def describe_suspicion(store: Store, what: str, model: int) -> str:
    return (
        f"{what} may be an altered copy of the model {store.lineage.model(model).name!r}, and the "
        "store cannot tell. Start from unrounded weights, or from files that this library saved. "
        f"If they owe nothing to that model and their config has the key {STAMP!r}, delete it."
    )


def _converted(store: Store, start: Start, alike: list[Resemblance]) -> dict[str, Source]:
    """Those that are not ``final`` were altered, and sketches may know better from what."""
    found: dict[str, Source] = {}
    for own in sorted(alike, key=lambda own: own.distance):
        settled = {name: source for name, source in found.items() if source.final}
        if pairs := {name: c.name for name, (_, c) in own.without(settled).pairs.items()}:
            found = found | converted_sources(store, own.model, start.state, pairs) | settled
    return found


def _resembling(
    store: Store, alike: list[Resemblance], noted: list[Model], proven: set[int]
) -> dict[str, Source]:
    """``proven`` are the models of which other tensors have the very bits."""
    alike = [
        own.without(name for rival in alike if rival is not own for name in own.lost_to(rival))
        for own in alike
    ]
    claims: dict[str, list[Resemblance]] = {}
    for own in (own for own in alike if own.is_possible):
        for name in own.pairs:
            claims.setdefault(name, []).append(own)
    clear = proven | {
        own.model.id for own in alike if own.is_likely and not _has_unknown_past(store, own.model)
    }
    sources = {}
    for name, rivals in claims.items():
        named = [own for own in rivals if own.model in noted]
        if named or (len({own.model.id for own in rivals}) == 1 and rivals[0].model.id in clear):
            own = (named or rivals)[-1]
            sources[name] = Source(own.model.id, own.pairs[name][1].name, False, ALTERED)
        else:
            versions = {v.id: v for own in rivals for v in _versions(store, own.model)}
            sources[name] = Source(_gravest(store, versions.values()).id, name, False, POSSIBLE)
    return sources


def _unexplained(
    store: Store, start: Start, sources: Mapping[str, Source], noted: list[Model], has_unread: bool
) -> Model | None:
    """A model that no tensor leads to, but that a note names or an unread layer may hide."""
    live = store.lineage.live()
    suspects = [model for model in noted if model.recipe.get("start") != start.hash]
    if has_unread and all(model.recipe.get("start") != start.hash for model in live):
        suspects += [model for model in live if model.weights]
    explained = {model.name for own in _models(sources) for model in _with_ancestors(store, own)}
    suspects = [model for model in suspects if model.name not in explained]
    return _gravest(store, suspects) if suspects else None


def _has_unknown_past(store: Store, model: Model) -> bool:
    """Whether it replaced a version that has no sketches, and would look much the same."""
    sketched = {seen.model for seen in store.records.sightings if seen.sketches}
    earlier = list(_versions(store, model))[1:]
    return any(version.weights and version.id not in sketched for version in earlier)


def _versions(store: Store, model: Model) -> Iterator[Model]:
    yield model
    if model.replaces:
        yield from _versions(store, store.lineage.model(model.replaces))


def _gravest(store: Store, models: Iterable[Model]) -> Model:
    erased = store.erasures.all()
    return max(models, key=lambda model: (len(store.lineage.held(model, erased)), model.id))


def _noted(store: Store, module: nn.Module | None) -> list[Model]:
    """``from_pretrained`` keeps a note in the config, and so do the tools that quantise."""
    configs = (vars(part).get("config") for part in (() if module is None else module.modules()))
    notes = [note for config in configs if isinstance(note := getattr(config, STAMP, None), dict)]
    ours = [
        note.get("models") for note in notes if note.get("store") == store.records.identity["id"]
    ]
    numbers = [number for own in ours if isinstance(own, list) for number in own]
    return [model for model in store.records.models.values() if model.id in numbers]


def _models(sources: Mapping[str, Source]) -> set[int]:
    return {source.model for source in sources.values()}


def _with_ancestors(store: Store, number: int) -> Iterator[Model]:
    yield (model := store.lineage.model(number))
    for parent in model.parents:
        yield from _with_ancestors(store, parent)


def _stored_name(name: str, start: Start) -> str:
    """A quantised layer may keep its ``weight`` under another name."""
    layer = name.removesuffix("weight")
    return name if name in start.state else next(n for n in start.state if n.startswith(layer))
