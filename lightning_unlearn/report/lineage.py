"""What a store says about one request, as plain data for the page."""

from collections.abc import Mapping
from typing import Any

from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, union, within, without
from lightning_unlearn.store.records import RequestRecord


def describe_request(store: Store, record: RequestRecord) -> dict[str, Any]:
    """The request as it stands now, over all of its receipts."""
    [request], erased = store.queue.describe([record]), store.erasures.of(record)
    services = record.services[: record.receipted]
    changed = {service["name"] for service in services if service["published"]}
    # Of a model that it never had to change, the last word is enough.
    idle = {service["name"]: service for service in services if service["name"] not in changed}
    published = [service for service in services if service["published"]]
    served = [(service, store.lineage.model(service["model"])) for service in published]
    names = {model.name for model in store.records.models.values()}
    return {
        **request.to_dict(),
        "request": record.id,
        "closed": record.closed,
        "subjects": len(store.registry.tokens_in(record.subjects)),
        "answer": store.answers.about(record, erased),
        "readmitted": len(erased.samples) - len(erased.barred),
        "services": [*published, *idle.values()],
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
    shards = []
    for shard in range(1 + max(shard for shard, _ in places)):
        cells, earlier = [], NO_NUMBERS
        for number in range(1 + max(number for _, number in places)):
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


def _stages(store: Store, model: Model) -> dict[tuple[int, int], RunRecord]:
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
