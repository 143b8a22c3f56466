"""What a store says about one request, as plain data for the page."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.store import Erased, Model, Run, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, union, within, without


def describe_request(store: Store, receipt: Mapping[str, Any]) -> dict[str, Any]:
    """The request as it stands now, which may be later than its receipt."""
    record = store.records.requests[receipt["request"]]
    [request] = [each for each in store.requests() if each.id == record.id]
    erased = store.erasures.of(record)
    served = [(s, store.lineage.model(s["model"])) for s in receipt["models"] if s["published"]]
    names = {model.name for model in store.records.models.values()}
    return {
        "status": request.status,
        "samples": request.samples,
        "readmitted": len(erased.samples) - len(erased.barred),
        "outstanding": request.outstanding,
        "maps": [found for pair in served if (found := _shard_map(store, *pair, erased))],
        "models": _models(store, [model for _, model in served], erased, request.outstanding),
        "leftovers": [left.path for left in store.artifacts.leftovers(erased, names)],
    }


def _shard_map(
    store: Store, service: Mapping[str, Any], model: Model, erased: Erased
) -> dict[str, Any] | None:
    after = _stages(store, model)
    before = _stages(store, store.lineage.model(model.replaces)) if model.replaces else {}
    places = after.keys() | before.keys()
    if not places:
        return None
    layout = model.recipe.get("sisa", {})
    shards = []
    for shard in range(layout.get("shards", 1 + max(shard for shard, _ in places))):
        cells, earlier = [], NO_NUMBERS
        for number in range(layout.get("slices", 1 + max(number for _, number in places))):
            old, new = before.get((shard, number)), after.get((shard, number))
            # A stage trains on every slice so far; its own slice is what it adds.
            own = without(store.lineage.members(old), earlier) if old else NO_NUMBERS
            earlier = union([earlier, own])
            state = "empty" if new is None else "retrained" if new.model == model.id else "kept"
            if state == "kept" and service["guarantee"] != "exact" and shard in service["shards"]:
                state = "adjusted"
            count = len(within(own, erased.samples))
            cells.append({"state": state, "samples": len(own), "erased": count})
        shards.append(cells)
    return {"name": service["name"], "shards": shards}


def _stages(store: Store, model: Model) -> dict[tuple[int, int], Run]:
    runs = store.lineage.runs(model)
    # The run of an approximate method has a shard, but it is no stage and has no slice.
    return {(r.shard, r.slice): r for r in runs if r.shard is not None and r.slice is not None}


def _models(
    store: Store, served: list[Model], erased: Erased, outstanding: list[str]
) -> list[dict[str, Any]]:
    """The live models, the versions that this request made and replaced, and their ancestors."""
    lineage = store.lineage
    shown = {model.id: model for model in (*lineage.live(), *served)}
    shown |= {model.replaces: lineage.model(model.replaces) for model in served if model.replaces}
    waiting = list(shown.values())
    while waiting:
        new = [parent for parent in lineage.parents(waiting.pop()) if parent.id not in shown]
        shown |= {parent.id: parent for parent in new}
        waiting += new
    return [
        {
            "id": model.id,
            "name": model.label if model.live else model.name,
            "state": model.state,
            "began": model.began,
            "weights": model.weights,
            "request": model.request,
            "replaces": model.replaces,
            "parents": model.parents,
            "held": len(lineage.held(model, erased)),
            "treated": len(lineage.held(model, erased, "exact")),
            "gap": lineage.gap(model),
            "outstanding": model.live and model.label in outstanding,
        }
        for _, model in sorted(shown.items())
    ]
