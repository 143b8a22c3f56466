"""Loading a saved ensemble into a module of the user's class, which has no code of ours."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lightning_unlearn._learners.bound_module import ENSEMBLE, as_template, bind, bound_ensemble
from lightning_unlearn._lightning.internals import divert_module_loads
from lightning_unlearn._lightning.module_copies import copy_of, require_copyable
from lightning_unlearn._runtime.internals import state_notes, with_state_notes
from lightning_unlearn.errors import UnlearnError, counted, warn
from lightning_unlearn.sisa.ensemble import ShardEnsemble

_WAS_LOADED = "_was_loaded"
_MEMBER_KEY = re.compile(r"members\.(\d+)\.(.+)", re.DOTALL)


def recognise_saved_ensembles() -> None:
    """From now on, any LightningModule can load a checkpoint or a ``state_dict`` of an ensemble."""
    divert_module_loads(_prepare_for, _note_description)


def unsaved_aggregate(stacked: Tensor) -> NoReturn:
    raise UnlearnError(
        "This ensemble was aggregated by a function, which a checkpoint cannot hold. Set "
        "model.shard_ensemble.aggregate to that function."
    )


def warn_if_loaded(ensemble: ShardEnsemble | None) -> None:
    """For a fit, which the user may have meant to start from these weights."""
    if ensemble and vars(ensemble).get(_WAS_LOADED):
        warn(
            "The module has loaded an ensemble, but all shards start from the weights that it was "
            "built with. To go on from the store's ensemble, pass reuse='append' or 'unchanged'."
        )


def _note_description(checkpoint: dict[str, Any]) -> None:
    """Lightning drops a ``state_dict``'s notes whenever it copies one."""
    if ENSEMBLE in checkpoint:
        notes = {ENSEMBLE: checkpoint[ENSEMBLE]}
        checkpoint["state_dict"] = with_state_notes(checkpoint["state_dict"], notes)


def _prepare_for(module: nn.Module, state: Mapping[str, Any], strict: bool) -> None:
    """Give the module the members that ``state`` has, so that torch can load it as usual."""
    states, old = _member_states(state), bound_ensemble(module)
    if not states:
        if old is not None and strict:
            raise UnlearnError(
                f"These are the weights of a single model, such as one shard's, and this "
                f"{type(module).__name__} answers with an ensemble of "
                f"{counted(len(old.members), 'member')}. Load them into a newly built module."
            )
        return
    if old is None and states[0].keys().isdisjoint(module.state_dict()):
        # They are of another class, or the module has a child of its own that is named "members".
        return
    with as_template(module):
        try:
            members = _members_for(module, states, old)
        except UnlearnError as error:
            # The process that spawned a fit loads its result like this, before it reads the store.
            if strict:
                mend = "Loading a checkpoint takes none, so use load(store, model, model_factory=)."
                raise UnlearnError(f"{error} {mend}") from error
            return
        notes = state_notes(state).get(ENSEMBLE, {})
        if not notes and old is None and strict:
            warn(
                "These weights do not say how their members are combined, so it is by 'mean'. For "
                "another way, set model.shard_ensemble.aggregate."
            )
        aggregate = notes.get("aggregate", old.aggregate if old else "mean")
        if aggregate is None:
            aggregate = old.aggregate if old and callable(old.aggregate) else unsaved_aggregate
        ensemble = ShardEnsemble(members, aggregate, notes.get("shards"))
        for member, own in zip(members, states, strict=True):
            # torch reports what is missing when it loads the whole.
            nn.Module.load_state_dict(member, own, strict=False)
        vars(ensemble)[_WAS_LOADED] = True
        bind(module, ensemble.eval())


def _member_states(state: Mapping[str, Any]) -> list[dict[str, Any]]:
    states: dict[int, dict[str, Any]] = {}
    for key, value in state.items():
        if match := _MEMBER_KEY.fullmatch(key):
            states.setdefault(int(match[1]), {})[match[2]] = value
    return [states[n] for n in range(len(states))] if max(states, default=0) < len(states) else []


def _members_for(template: nn.Module, states: list[dict[str, Any]], old: Any) -> list[nn.Module]:
    """Frozen parameters are held once, unless the members differ in them."""
    frozen = {name for name, p in template.named_parameters() if not p.requires_grad}
    shared = {name for name in frozen if _is_same_in(states, name)}
    try:
        require_copyable(template)
    except UnlearnError:
        if old is None or len(old.members) != len(states) or shared != frozen:
            raise
        return list(old.members)
    with torch.inference_mode(False):
        first = copy_of(template)
        return [first, *(copy_of(first, sharing=shared) for _ in states[1:])]


def _is_same_in(states: list[dict[str, Any]], name: str) -> bool:
    values = [state[name] for state in states if name in state]
    return all(torch.equal(value, values[0]) for value in values[1:])
