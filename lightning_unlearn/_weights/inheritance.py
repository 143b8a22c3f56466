"""Starting weights that came from other recorded models, and renewing them after a request."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lightning_unlearn._weights.ancestry import (
    ancestry_of,
    describe_suspicion,
    parents_in,
    suspects_in,
)
from lightning_unlearn._weights.conversions import Conversion, Convertible
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import Start, is_distinctive, read_file
from lightning_unlearn._weights.taint import refuse_tainted
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.roles import START
from lightning_unlearn.store.sightings import ALTERED, POSSIBLE, REFERENCES, Source

_AFRESH = "train from a newly built module with method=Retrain(start='given')"


def reference_role(name: str) -> str:
    return f"{START}/{name}"


def describe_inheritance(state: State, sources: Mapping[str, Source]) -> dict[str, list[Any]]:
    """For each inherited tensor: its source, as ``Source.entry`` gives it."""
    inherited = {name: source.entry() for name, source in sources.items()}
    by_layer = {name.rpartition(".")[0]: s for name, s in sources.items() if s.route is None}
    for name, value in state.items():
        layer, _, leaf = name.rpartition(".")
        # A counter cannot be recognised alone; it goes with its layer, unless it was reset.
        if (
            layer in by_layer
            and name not in sources
            and isinstance(value, Tensor)
            and not is_distinctive(value)
            and value.any()
        ):
            source = by_layer[layer]
            theirs = ".".join(filter(None, (source.name.rpartition(".")[0], leaf)))
            inherited[name] = [source.model, theirs, source.final]
    return inherited


@dataclass
class Origin:
    """Where a retraining starts.

    Attributes:
        parents: The recorded models that some of the starting tensors came from.
        inherited: Those tensors, as :func:`describe_inheritance` gives them.
        renewed: Whether the start is another than the recorded training had.
    """

    start: Start
    parents: list[int]
    inherited: dict[str, list[Any]]
    renewed: bool


def given_origin(
    store: Store,
    state: State,
    erased: Erased,
    findings: Findings,
    module: nn.Module | None = None,
    what: str = "The given weights",
) -> Origin:
    """A start that the user built anew. It is refused if it holds tainted weights, or may."""
    sources = ancestry_of(store, start := Start(state), module)
    parents = sorted(parents_in(sources))
    with findings.collecting():
        refuse_tainted(store, parents, what, erased, exact=True)
    for model in map(store.lineage.model, sorted(suspects_in(sources))):
        suspicion = describe_suspicion(store, what, model.id)
        if len(store.lineage.held(model, erased, "exact")):
            findings.refuse(f"{suspicion} That model saw erased samples.", check="starting_state")
        else:
            findings.note(suspicion)
            findings.doubt(f"{what} may be an altered copy of a recorded model.")
    return Origin(start, parents, describe_inheritance(state, sources), renewed=True)


def recorded_origin(
    store: Store,
    model: Model,
    erased: Erased,
    findings: Findings,
    coming: Collection[int] = (),
    reference: str | None = None,
) -> Origin:
    """The recorded start, with the tensors of tainted parents taken from their successors.

    ``coming`` are parents that are about to be rebuilt, so that only a plan can be made yet.
    ``reference`` asks for the start of that other module of the training, such as a teacher.
    """
    lineage = store.lineage
    if reference is None:
        start, inherited = Start.of(store, model), model.recipe.get("inherited", {})
    else:
        start = Start(read_file(store, model, reference_role(reference)))
        inherited = model.recipe[REFERENCES][reference]
    origin = Origin(start, [], dict(inherited), renewed=False)
    if model.gap:
        findings.refuse(
            f"{model.label!r} cannot be retrained from its recorded start: {model.gap}. "
            f"Retire it, or {_AFRESH}."
        )
    for parent in lineage.parents(model):
        if lineage.latest(parent).id in coming:
            origin.renewed = True
        elif len(lineage.held(parent, erased, "exact")) or lineage.gap(parent):
            with findings.collecting():
                parent = _renew(origin, store, parent, model, erased, findings)
        origin.parents.append(parent.id)
    return origin


def _renew(
    origin: Origin, store: Store, old: Model, child: Model, erased: Erased, findings: Findings
) -> Model:
    lineage = store.lineage
    new = lineage.latest(old)
    about = f"{child.label!r} {_relation(child, old)} the model {new.label!r}"
    if not new.live:
        raise UnlearnError(
            f"{about}, which saw erased samples and is retired, so it cannot be rebuilt. "
            f"Instead, {_AFRESH}."
        )
    if len(lineage.held(new, erased, "exact")) or lineage.gap(new):
        raise UnlearnError(
            f"{about}, which still holds erased samples. Unlearn that parent first, exactly, "
            f"with name={new.label!r} and its own Trainer and data; or {_AFRESH}."
        )
    sources = {name: Source(*entry) for name, entry in origin.inherited.items()}
    taken = {n: s for n, s in sources.items() if s.model == old.id and s.route != POSSIBLE}
    if altered := [name for name, source in taken.items() if source.route == ALTERED]:
        raise UnlearnError(
            f"{about}, with {some(altered)} quantised or otherwise changed in a way that the store "
            f"cannot repeat. Make that copy again from the model's new weights, and {_AFRESH}."
        )
    theirs = Convertible(store, new)
    values = {n: theirs.converted(s.name, Conversion(**s.route or {})) for n, s in taken.items()}
    if lost := [name for name, value in values.items() if value is None]:
        raise UnlearnError(
            f"{about}, whose new weights have no match for {some(lost)}. Instead, {_AFRESH}."
        )
    if not all(source.final for source in taken.values()):
        findings.warn(
            f"{about} at a checkpoint. It now starts from that model's final weights, so the "
            "samples are removed, but the bits may not equal a fresh run's."
        )
    state = dict(origin.start.state)
    for name, source in taken.items():
        if name in state:
            state[name] = values[name].to(state[name].dtype)
            origin.inherited[name] = Source(new.id, source.name, True, source.route).entry()
    origin.start, origin.renewed = Start(state), True
    return new


def _relation(child: Model, parent: Model) -> str:
    def names_parent(inherited: Mapping[str, list[Any]]) -> bool:
        return any(entry[0] == parent.id for entry in inherited.values())

    references = [
        name for name, own in child.recipe.get(REFERENCES, {}).items() if names_parent(own)
    ]
    if references and not names_parent(child.recipe["inherited"]):
        return f"took its reference {some(references)} from"
    return "started from"
