"""Starting weights that came from other recorded models, and renewing them after a request."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from lightning_unlearn.errors import some
from lightning_unlearn.functional.weights import State
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.sightings import Source
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.stored_weights import Start, is_distinctive, published_state

_AFRESH = "train from a newly built module with method=Retrain(start='given')"


def describe_inheritance(state: State, sources: Mapping[str, Source]) -> dict[str, list[Any]]:
    """For each inherited tensor: its model, its name there, and whether that was final."""
    inherited = {name: [s.model, s.name, s.final] for name, s in sources.items()}
    by_layer = {name.rpartition(".")[0]: source for name, source in sources.items()}
    for name, value in state.items():
        layer, _, leaf = name.rpartition(".")
        # A counter cannot be recognised alone; it goes with its layer, unless it was reset.
        if (
            layer in by_layer
            and isinstance(value, Tensor)
            and not is_distinctive(value)
            and value.any()
        ):
            source = by_layer[layer]
            theirs = ".".join(filter(None, (source.name.rpartition(".")[0], leaf)))
            inherited[name] = [source.model, theirs, source.final]
    return inherited


class Heritage:
    """The start of a retraining: the recorded one, with tainted parents' tensors renewed."""

    def __init__(self, store: Store, model: Model, erased: Erased, findings: Findings) -> None:
        lineage = store.lineage
        self.start = Start.of(store, model)
        self.inherited = dict(model.recipe["inherited"])
        self.parents: list[int] = []
        self.renewed = False
        if model.gap:
            findings.refuse(
                f"{model.label!r} cannot be retrained from its recorded start: {model.gap}. "
                f"Retire it, or {_AFRESH}."
            )
        for parent in lineage.parents(model):
            if len(lineage.held(parent, erased, "exact")) or lineage.gap(parent):
                parent = self._renew(store, parent, model, erased, findings)
            self.parents.append(parent.id)

    def _renew(
        self, store: Store, old: Model, child: Model, erased: Erased, findings: Findings
    ) -> Model:
        lineage = store.lineage
        new = lineage.latest(old)
        about = f"{child.label!r} started from the model {new.label!r}"
        if not new.live:
            findings.refuse(
                f"{about}, which saw erased samples and is retired, so it cannot be rebuilt. "
                f"Instead, {_AFRESH}."
            )
            return old
        if len(lineage.held(new, erased, "exact")) or lineage.gap(new):
            findings.refuse(
                f"{about}, which still holds erased samples. Unlearn that parent first, exactly, "
                f"with name={new.label!r} and its own Trainer and data; or {_AFRESH}."
            )
            return old
        theirs = published_state(store, new)
        taken = {name: entry for name, entry in self.inherited.items() if entry[0] == old.id}
        if lost := [name for name, entry in taken.items() if entry[1] not in theirs]:
            findings.refuse(
                f"{about}, whose new weights have no match for {some(lost)}. Instead, {_AFRESH}."
            )
            return old
        if not all(final for _, _, final in taken.values()):
            findings.warn(
                f"{about} at a checkpoint. It now starts from that model's final weights, so the "
                "samples are removed, but the bits may not equal a fresh run's."
            )
        state = dict(self.start.state)
        for name, (_, their_name, _) in taken.items():
            if name in state:
                state[name] = theirs[their_name].to(state[name].dtype)
                self.inherited[name] = [new.id, their_name, True]
        self.start, self.renewed = Start(state), True
        return new
