"""Making the user's module answer with the ensemble.

The members become its only child, so that it saves, moves and exports as the ensemble. Its own
layers keep the starting weights, as the template for retraining, where nothing can read them.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import MethodType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_unlearn._learners.binding.member_values import following, unfollowed, values_for
from lightning_unlearn._learners.binding.outputs import is_being_exported
from lightning_unlearn._learners.binding.parts import Parts, can_generate, differing, give_back
from lightning_unlearn._lightning.internals import share_hyperparameters
from lightning_unlearn._runtime.internals import (
    LENT,
    layer_tables,
    remove_hooks,
    set_layers_aside,
    submodule,
)
from lightning_unlearn.errors import UnlearnError

ENSEMBLE = "shard_ensemble"
"""The ensemble's name on a bound module, and that of its description in what is saved."""
MODULE = "_answers_for"
"""The attribute in which an ensemble keeps the module that was last bound to it."""
_BINDING = "_shard_binding"
_LIBRARIES = ("builtins", "torch", "lightning", "pytorch_lightning", "lightning_fabric")
_SETTINGS = (bool, int, float, str, tuple, type(None), Tensor, np.ndarray, np.generic)


def bound_ensemble(module: Any) -> Any:
    # The first release kept it as a child, and its pickles still do.
    return getattr(module, "__dict__", {}).get(ENSEMBLE) or submodule(module, ENSEMBLE)


def bind(module: nn.Module, ensemble: Any) -> None:
    unbind(module)
    _Binding(module, ensemble)
    vars(ensemble)[MODULE] = module


def unbind(module: Any) -> None:
    if bound_ensemble(module) is None:
        return
    if _BINDING in vars(module):
        vars(module)[_BINDING].undo()
        return
    delattr(module, ENSEMBLE)
    del vars(module)["forward"]
    remove_hooks(module, (_refuse_own_layer, _ensemble_state_only))


@contextmanager
def as_template(module: Any) -> Iterator[Any]:
    """Unbind for a while. The old ensemble, which it gives, returns unless a new one was bound."""
    ensemble = bound_ensemble(module)
    unbind(module)
    try:
        yield ensemble
    finally:
        if ensemble is not None and bound_ensemble(module) is None:
            bind(module, ensemble)


def describe(ensemble: Any) -> dict[str, Any]:
    """What loading needs besides the tensors. A function is not saved."""
    aggregate = None if callable(ensemble.aggregate) else ensemble.aggregate
    return {"aggregate": aggregate, "shards": list(ensemble.shards)}


def describe_in_state(module: nn.Module, state: Any, prefix: str, notes: dict[str, Any]) -> None:
    """A ``state_dict`` hook for an ensemble, or for a module that answers with one."""
    notes[ENSEMBLE] = describe(bound_ensemble(module) or module)


class _Binding:
    """What was changed on one module. It is also that module's ``forward``."""

    def __init__(self, module: nn.Module, ensemble: Any) -> None:
        self._module, self._ensemble = module, ensemble
        self._parts = parts = Parts(ensemble)
        self._first = first = ensemble.members[0]
        untrained = parts.trained | differing(module, [first])
        layers = {path: part for path, part in module.named_modules() if path in untrained}
        children, parameters, buffers = map(dict, layer_tables(module))
        _free_device(module, first)
        self._taken = list(layers.values())
        for path, part in layers.items():
            parts.take_over(part, path)
        self._before = set_layers_aside(module)
        self._put_there: dict[str, Any] = {}
        self._lent: set[str] = set()
        layer_tables(module)[0]["members"] = ensemble.members
        for name in (*children, *parameters, *buffers):
            value = parts.attribute("", name) if hasattr(first, name) else None
            if name in buffers and name not in parts.trained:
                # As a buffer it follows the module to another device.
                module.register_buffer(name, value, persistent=False)
            else:
                self._put(name, value)
        for name in _own_methods(type(module)):
            self._put(name, _OwnMethod(module, ensemble, name))
        if can_generate(module):
            self._put("generate", ensemble.generate)
        self._put("forward", self)
        self._put("on_save_checkpoint", self._on_save_checkpoint)
        self._put("__prepare_scriptable__", ensemble.__prepare_scriptable__)
        self._put("training", first.training)
        self._put(ENSEMBLE, ensemble)
        self._put(_BINDING, self)
        self._put(LENT, self._lent)
        for member in ensemble.members:
            share_hyperparameters(member, module)
        module.register_state_dict_post_hook(describe_in_state)
        self._seen, self._seen_in_first = dict(vars(module)), dict(vars(first))

    @property
    def __wrapped__(self) -> Any:
        """Lightning and the exporters read the code and the signature of the user's ``forward``."""
        return MethodType(type(self._module).forward, self._module)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        ensemble = self._ensemble
        if is_being_exported():
            return ensemble.forward(*args, **kwargs)
        if not _is_as_seen(vars(self._module), self._seen):
            self._pass_settings_on()
        if values := values_for(ensemble):
            with unfollowed(values):
                if values.knows(args, kwargs):
                    given = zip(ensemble.members, values.arguments(args, kwargs), strict=True)
                    outputs = [member(*own, **options) for member, (own, options) in given]
                else:
                    outputs = ensemble.each_output(*args, **kwargs)
                output = values.combined(outputs, ensemble.combine)
        else:
            output = ensemble.forward(*args, **kwargs)
        if not _is_as_seen(vars(self._first), self._seen_in_first):
            self._take_notes_back()
        return output

    def __getstate__(self) -> dict[str, Any]:
        # The private attributes include the Trainer.
        seen = {"_seen": self._seen, "_seen_in_first": self._seen_in_first}
        return vars(self) | {
            key: {name: values[name] for name in _changed(values, {})}
            for key, values in seen.items()
        }

    def undo(self) -> None:
        module, attributes = self._module, vars(self._module)
        since = [dict(table) for table in layer_tables(module)[:2]]
        del since[0]["members"]
        for part in self._taken:
            give_back(part)
        # What the user has put in place of a method since is theirs.
        theirs = {
            name: attributes[name]
            for name, ours in self._put_there.items()
            if callable(ours) and attributes.get(name, ours) is not ours
        }
        for name in self._put_there:
            attributes.pop(name, None)
        attributes.update(self._before | theirs)
        # A hook such as ``setup`` may have built layers again.
        for table, added in zip(layer_tables(module), since, strict=False):
            table.update(added)
        if (parameter := next(self._first.parameters(), None)) is not None and any(
            own.device != parameter.device for own in module.parameters()
        ):
            module.to(parameter.device)

    def _put(self, name: str, value: Any) -> None:
        attributes = vars(self._module)
        if name in attributes and name not in self._put_there:
            self._before[name] = attributes[name]
        attributes[name] = self._put_there[name] = value
        self._lent.add(name)

    def _pass_settings_on(self) -> None:
        """After ``model.temperature = 2``, the members' ``forward`` must read that value."""
        now = dict(vars(self._module))
        for name in _changed(now, self._seen) - self._lent:
            if isinstance(now[name], _SETTINGS):
                for member in self._ensemble.members:
                    vars(member)[name] = now[name]
        self._seen, self._seen_in_first = now, dict(vars(self._first))

    def _take_notes_back(self) -> None:
        """What ``forward`` leaves in an attribute, such as a term of the loss, a step may read."""
        now = dict(vars(self._first))
        for name in _changed(now, self._seen_in_first):
            with suppress(UnlearnError, ValueError, AttributeError):
                self._put(name, self._parts.attribute("", name))
        self._seen, self._seen_in_first = dict(vars(self._module)), now

    def _on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        module = self._module
        # A callback that averages weights has put its copy of the template there.
        if checkpoint.pop("current_model_state", None) is not None:
            checkpoint["state_dict"] = module.state_dict()
        checkpoint[ENSEMBLE] = describe(self._ensemble)
        _OwnMethod(module, self._ensemble, "on_save_checkpoint")(checkpoint)


class _OwnMethod:
    """A method of the user's class, run so that each member's layers get that member's values."""

    def __init__(self, module: nn.Module, ensemble: Any, name: str) -> None:
        self.__self__, self._ensemble, self.__name__ = module, ensemble, name

    @property
    def __wrapped__(self) -> Any:
        return MethodType(getattr(type(self.__self__), self.__name__), self.__self__)

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__func__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with following(self._ensemble):
            return self.__wrapped__(*args, **kwargs)


def _own_methods(kind: type) -> set[str]:
    own = (each for each in kind.__mro__ if each.__module__.partition(".")[0] not in _LIBRARIES)
    names = {name for each in own for name in vars(each) if not name.startswith("__")}
    names -= set(dir(nn.Module))
    return {name for name in names if inspect.isfunction(inspect.getattr_static(kind, name))}


def _is_as_seen(attributes: dict[str, Any], seen: dict[str, Any]) -> bool:
    try:
        return attributes == seen
    except (RuntimeError, ValueError):
        # Two arrays were compared, so one has replaced the other.
        return False


def _changed(now: dict[str, Any], seen: dict[str, Any]) -> set[str]:
    public = (name for name in now if not name.startswith("_") and name != "training")
    return {name for name in public if name not in seen or now[name] is not seen[name]}


def _free_device(template: nn.Module, member: nn.Module) -> None:
    """The template no longer follows the module from one device to another."""
    shared = set(map(id, member.parameters()))
    for parameter in template.parameters():
        if parameter.requires_grad and not parameter.is_cpu and id(parameter) not in shared:
            parameter.data = parameter.data.cpu()


# Pickles of the first release name these two hooks.


def _refuse_own_layer(layer: nn.Module, inputs: Any) -> None:
    raise UnlearnError(
        f"A {type(layer).__name__} of the module was called directly, and the trained weights are "
        "in the ensemble. Call model(x), or load(store, model) first."
    )


def _ensemble_state_only(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any
) -> None:
    inner = f"{prefix}{ENSEMBLE}."
    for name in [name for name in state if name.startswith(prefix)]:
        value = state.pop(name)
        if name.startswith(inner):
            state[prefix + name.removeprefix(inner)] = value
