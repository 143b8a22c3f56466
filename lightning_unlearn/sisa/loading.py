"""A store's current weights, as a model."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from torch import nn

from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.requests.sweep import MERGED, member_role, stage_role
from lightning_unlearn.sisa.binding import as_template, bind
from lightning_unlearn.sisa.ensemble import Aggregate, ShardEnsemble
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.sisa.ridge import RidgeProbe
from lightning_unlearn.store import Model, Store
from lightning_unlearn.training.copies import built_by, copy_of
from lightning_unlearn.training.randomness import isolated
from lightning_unlearn.training.stored_weights import (
    Start,
    check_architecture,
    put_weights,
    read_file,
    read_weights,
    shards_of,
)


def load(
    store: str | os.PathLike[str] | Store,
    model: nn.Module,
    name: str = "model",
    *,
    aggregate: Aggregate | None = None,
    model_factory: Callable[[], nn.Module] | None = None,
    without_tainted: bool = False,
) -> nn.Module:
    """The current weights of ``name``, in evaluation mode.

    ``model`` gives the architecture and is updated in place. After SISA the result is a
    ``ShardEnsemble``, which ``model`` then answers with too. During a request it has all of the
    old weights or all of the new.

    Args:
        aggregate: In place of the recorded one. A function is not stored, so pass it again.
        model_factory: Builds each member, for a module that cannot be copied.
        without_tainted: Leave out the shards that hold erased samples, while they retrain.
    """
    if not isinstance(model, nn.Module) or isinstance(model, ShardEnsemble):
        raise UnlearnError(
            f"model is a {type(model).__name__}. Pass a newly built module of the trained class."
        )
    opened = Store(store)
    with as_template(model):
        if hasattr(model, "configure_model"):
            model.configure_model()  # type: ignore[operator]
        while True:
            record = opened.lineage.require(name)
            files, held = record.files, len(opened.lineage.held(record, opened.erasures.all()))
            left_out = _tainted_shards(opened, record) if held and without_tainted else ()
            try:
                loaded = load_version(opened, record, model, aggregate, model_factory, left_out)
                break
            except UnlearnError:
                # Readers take no lock, so a request may have deleted these files meanwhile.
                opened.journal.refresh()
                if record.files == files:
                    raise
    if held and not without_tainted:
        warn(
            f"{record.label!r} still holds {counted(held, 'erased sample')}. Unlearn or retire it."
        )
    model.eval()
    return loaded.eval()


def load_version(
    store: Store,
    record: Model,
    module: nn.Module,
    aggregate: Aggregate | None = None,
    factory: Callable[[], Any] | None = None,
    left_out: Collection[int] = (),
) -> nn.Module:
    """Put a version's weights into an unbound ``module``, or bind its ensemble to it."""
    start = Start.of(store, record)
    if not (shards_of(record) or left_out) or record.weights is None:
        state = read_weights(store, record, start)
        check_architecture(module, state, record.label)
        put_weights(module, state)
        return module
    aggregate = aggregate or record.recipe["aggregate"]
    if aggregate is None:
        raise UnlearnError(
            f"{record.label!r} was aggregated by a function, which a store cannot hold. "
            "Pass it as aggregate=."
        )
    check_architecture(module, start.state, record.label)
    return answer_with(module, combined(store, record, module, start, aggregate, factory, left_out))


def answer_with(module: nn.Module, whole: nn.Module) -> nn.Module:
    """A solved module is itself the whole."""
    if isinstance(whole, ShardEnsemble):
        bind(module, whole)
    return whole


def combined(
    store: Store,
    record: Model,
    template: nn.Module,
    start: Start,
    aggregate: Aggregate,
    factory: Callable[[], Any] | None = None,
    left_out: Collection[int] = (),
    at_hand: Mapping[int, nn.Module] | None = None,
) -> nn.Module:
    """What a version's stored shards make together. Members ``at_hand`` need not be read."""
    if record.recipe.get(MERGED):
        roles = {s: stage_role(runs[-1].id) for s, runs in stages_by_shard(store, record).items()}
    else:
        roles = {shard: member_role(shard) for shard in shards_of(record)}
    known = at_hand or {}
    parts = (
        (shard, known[shard] if shard in known else read_file(store, record, role))
        for shard, role in roles.items()
        if shard not in left_out
    )
    return assemble(template, start, parts, aggregate, factory)


def assemble(
    template: nn.Module,
    start: Start,
    parts: Iterable[tuple[int, Any]],
    aggregate: Aggregate,
    factory: Callable[[], Any] | None = None,
) -> nn.Module:
    """An ensemble from what each shard changed, or a ``RidgeProbe`` solved from their sums.

    A part may also be a finished member. Frozen parameters are held once.
    """
    put_weights(template, start.state)
    if isinstance(template, RidgeProbe):
        template.solve(sums for _, sums in parts)
        return template
    members = {}
    for shard, changed in parts:
        if isinstance(changed, nn.Module):
            members[shard] = changed
            continue
        if factory:
            with isolated():
                member = built_by(factory, template)
            put_weights(member, start.state)
        else:
            frozen = [n for n, p in template.named_parameters() if not p.requires_grad]
            member = copy_of(template, sharing=set(frozen) - changed.keys())
        put_weights(member, changed)
        members[shard] = member
    return ShardEnsemble(members.values(), aggregate, members).eval()


def _tainted_shards(store: Store, record: Model) -> set[int]:
    lineage, erased = store.lineage, store.erasures.all()
    runs = lineage.runs(record)
    tainted = {run.shard for run in runs if len(lineage.held_by_run(run, erased))}
    inherited = len(lineage.inherited(record, erased, "approximate"))
    if record.kind != "sisa" or inherited or None in tainted or tainted >= {r.shard for r in runs}:
        raise UnlearnError(
            f"without_tainted=True leaves nothing of {record.label!r}: all of it holds erased "
            "samples. Wait for the request, or finish it with trainer.unlearn."
        )
    return {shard for shard in tainted if shard is not None}
