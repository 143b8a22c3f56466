"""The page on a whole store: its requests, their deadlines, and its models."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.backlog import Backlog
from lightning_unlearn.store.pages import render, write_page


def write_overview(path: str | os.PathLike[str], store: str | os.PathLike[str] | Store) -> Path:
    """Write one page on all of a store's requests and models.

    Args:
        path: Where to write it.
        store: The store, or its folder.

    Returns:
        The path of the page.

    Raises:
        UnlearnError: If there is no such store, or ``path`` is another kind of file.
    """
    opened = Store(store)
    backlog = Backlog(opened)
    requests = [*backlog.waiting, *(r for r in reversed(backlog.requests) if not r.waits)]
    models = list(_models(opened, backlog))
    retired = sum(model.state == "retired" for model in opened.records.models.values())
    page = render(
        "lightning_unlearn.report",
        "overview.html",
        path=opened.location,
        period=opened.queue.period,
        requests=requests,
        closed={record.id: record.closed for record in opened.records.requests.values()},
        models=models,
        deleted=retired - sum(model["state"] == "retired" for model in models),
    )
    return write_page(path, page)


def _models(store: Store, backlog: Backlog) -> Iterator[dict[str, Any]]:
    """The live models and their ancestors, each followed by those that were built from it."""
    lineage = store.lineage
    versions, children = defaultdict(list), defaultdict(list)
    for version in store.records.models.values():
        versions[lineage.latest(version).id].append(version)
    loads = {load.model.id: load for load in backlog.loads}
    for model in backlog.family(lineage.live()):
        parents = backlog.parents(model)
        children[parents[0].id if parents else None].append(model)

    def rows(model: Model, depth: int) -> Iterator[dict[str, Any]]:
        load = loads.get(model.id)
        yield {
            "name": model.label,
            "state": model.state,
            "depth": depth,
            "parents": [parent.label for parent in backlog.parents(model)],
            "began": versions[model.id][0].began,
            "changes": [v.published for v in versions[model.id] if v.request and v.published],
            "waiting": len(load.requests) if load else 0,
            "cost": load and load.cost,
            "gap": lineage.gap(model),
        }
        for child in children[model.id]:
            yield from rows(child, depth + 1)

    for root in children[None]:
        yield from rows(root, 0)
