"""Recording the files that a save writes, and making the weights in them recognisable."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._weights.ancestry import ancestry_of
from lightning_unlearn._weights.hashes import State, digest_of
from lightning_unlearn._weights.stored import Start, sight, state_of
from lightning_unlearn._weights.taint import STAMP, sources_of
from lightning_unlearn.integrations.huggingface.model_cards import card_files
from lightning_unlearn.integrations.huggingface.models import library
from lightning_unlearn.methods._approximate.pretrained import weight_files
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.artifacts import describe_file
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.roles import START
from lightning_unlearn.store.sightings import ALTERED, POSSIBLE

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)


@dataclass
class Origins:
    """The recorded models whose training shaped some weights.

    Only sketches show those that are ``likely``, so their files are listed and never purged.
    """

    proven: list[Model]
    likely: list[Model] = field(default_factory=list)


def origins_of(store: Store, model: nn.Module) -> Origins:
    store.journal.refresh()
    sources = ancestry_of(store, Start(state_of(model)), model).values()
    proven = {own.model for own in sources if own.route not in (ALTERED, POSSIBLE)}
    likely = {own.model for own in sources if own.route == ALTERED} - proven
    return Origins(*([store.lineage.model(n) for n in sorted(own)] for own in (proven, likely)))


@contextmanager
def recorded_save(
    store: Store | None, origins: Origins, model: nn.Module, folder: Path
) -> Iterator[None]:
    """Record what the block writes of ``model`` to ``folder``, and no file that it leaves alone."""
    if store is None:
        yield
        return
    idle = _idle_adapters(model)
    before = _versions(model, folder)
    try:
        with _noting(store, [*origins.proven, *origins.likely], model):
            yield
    finally:
        # A save that failed may have written some of the weights.
        for path, version in _versions(model, folder).items():
            if version != before.get(path):
                adapter = "default" if path.parent == folder else path.parent.name
                is_idle = adapter in idle and path.name.startswith("adapter_model")
                record_file(store, _of_adapter(store, model, adapter) if is_idle else origins, path)


def record_file(store: Store, origins: Origins, path: Path) -> None:
    location = describe_file(path) if origins.proven or origins.likely else {}
    for origin in origins.proven:
        store.artifacts.add_location(location, origin.id)
    for origin in origins.likely:
        store.artifacts.add_location(location | {"certain": False}, origin.id)


def sight_as_loaded(store: Store, origins: Origins, saved: nn.Module) -> None:
    """Merging, and loading in another precision, make new tensors that a fit must recognise."""
    state = state_of(saved)
    # A tensor goes to the first model that claims it, so children come before their parents.
    for origin in reversed(origins.proven):
        holder = store.lineage.latest(origin)
        if "start" in holder.recipe and START not in holder.files:
            continue
        start = Start.of(store, holder).state
        for dtype in _PRECISIONS:
            digests, untrained = _digests_in(state, dtype), set(_digests_in(start, dtype).values())
            # What is known already keeps its record, which says whether it is final.
            known = store.sightings.sources(digests)
            unchanged = Start()
            unchanged.digests = {
                name: own for name, own in digests.items() if own in untrained or name in known
            }
            sight(store, origin, state, unchanged, digests, final=False)


@contextmanager
def _noting(store: Store, origins: Collection[Model], model: nn.Module) -> Iterator[None]:
    """Have ``config.json`` name the origins. It outlasts whatever is done to the weights."""
    note = {"store": store.records.identity["id"], "models": sorted(own.id for own in origins)}
    kind = library("transformers").PreTrainedModel
    outermost = next((part for part in model.modules() if isinstance(part, kind)), None)
    with ExitStack() as stack:
        if origins and outermost is not None:
            stack.enter_context(patched(outermost.config, **{STAMP: note}))
        yield


def _versions(model: nn.Module, folder: Path) -> dict[Path, tuple[int, str]]:
    """The time tells a save of the same bytes, and the digest one within a tick of the clock."""
    files = card_files(model, folder)
    for home in {folder, *_subfolders(model, folder)}:
        files += weight_files(home, adapter=False) + weight_files(home, adapter=True)
    return {path: (path.stat().st_mtime_ns, file_digest(path)) for path in files}


def _subfolders(model: nn.Module, folder: Path) -> Iterator[Path]:
    """Others are not searched, since another training may be writing there."""
    # PEFT gives each adapter with a name of its own a folder of its own.
    yield from (folder / name for name in _adapters(model))
    # So does sentence-transformers for each of its modules, and a router for each of those in it.
    for place, part in enumerate(model if isinstance(model, nn.Sequential) else ()):
        yield (home := folder / f"{place}_{type(part).__name__}")
        yield from (path for path in home.rglob("*") if path.is_dir())
        for route, parts in getattr(part, "sub_modules", {}).items():
            yield from (folder / f"{route}_{n}_{type(own).__name__}" for n, own in enumerate(parts))


def _adapters(model: nn.Module) -> set[str]:
    return {name for part in model.modules() for name in vars(part).get("peft_config", ())}


def _idle_adapters(model: nn.Module) -> set[str]:
    """They are saved along, such as DPO's reference, and have origins of their own."""
    kind = library("peft").tuners.tuners_utils.BaseTunerLayer
    layers = [part for part in model.modules() if isinstance(part, kind)]
    active = {name for layer in layers for name in layer.active_adapters}
    return _adapters(model) - active if layers else set()


def _of_adapter(store: Store, model: nn.Module, adapter: str) -> Origins:
    state = {name: value for name, value in state_of(model).items() if adapter in name.split(".")}
    numbers = {source.model for source in sources_of(store, state).values()}
    return Origins([store.lineage.model(number) for number in sorted(numbers)])


def _digests_in(state: State, dtype: torch.dtype) -> dict[str, str]:
    floats = (
        n for n, value in state.items() if torch.is_tensor(value) and value.is_floating_point()
    )
    return {name: digest_of(state[name].to(dtype)) for name in floats}
